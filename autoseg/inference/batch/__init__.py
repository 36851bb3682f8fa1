"""Batch prediction into an output directory."""
