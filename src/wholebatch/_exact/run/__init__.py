"""Runs lowered sweeps on one step's tensors, and keeps count of the memory that they take."""
