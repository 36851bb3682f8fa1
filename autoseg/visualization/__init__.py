"""Segmentation overlays, report charts and training curves, all rendered by matplotlib."""
