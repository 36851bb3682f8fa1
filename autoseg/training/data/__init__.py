"""Patch sampling, and loading of the sampled voxels onto the device."""
