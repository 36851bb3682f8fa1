"""Spatial and intensity augmentation: parameters are drawn on the host and applied on the device."""
