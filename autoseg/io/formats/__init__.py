"""One module per image format. `io.images` selects among them by file extension."""
