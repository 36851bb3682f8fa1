"""Paths, locks and staleness checks in the work directory."""
