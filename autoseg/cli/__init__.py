"""The command-line interface, one module per command: options, text and JSON output, and the exit code."""
