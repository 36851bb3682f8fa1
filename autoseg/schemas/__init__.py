"""Schemas of the stored formats, and their migrations."""
