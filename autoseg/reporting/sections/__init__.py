"""The content of the report's sections, which the templates render."""
