"""Sliding-window inference with a screening pass."""
