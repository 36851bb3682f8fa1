"""Heuristic rules that derive plan values from the fingerprint."""
