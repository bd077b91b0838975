"""Runs recorded operators on real micro-batches."""
