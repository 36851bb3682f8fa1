"""The public functions, one module per command. They validate their arguments and call the layers below."""
