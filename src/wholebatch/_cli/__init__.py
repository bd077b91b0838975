"""The `wholebatch` command."""
