"""Case pairing, segmentation metrics and their statistics."""
