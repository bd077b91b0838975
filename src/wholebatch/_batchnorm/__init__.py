"""The converted layer, what it remembers, and the operations on a model's layers."""
