"""Resampling of images, probability maps and masks between grids, in world space."""
