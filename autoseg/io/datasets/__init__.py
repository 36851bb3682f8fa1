"""Discovering cases, channels and labels in a directory tree."""
