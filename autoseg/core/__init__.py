"""Geometry, segmentations, datasets, errors and file primitives. It imports no other autoseg package."""
