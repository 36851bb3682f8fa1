"""Benchmark steps that run in subprocesses. The timed steps print their measurements as JSON."""
