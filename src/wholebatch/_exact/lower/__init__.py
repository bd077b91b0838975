"""Turns each sweep of a plan into straight-line code, once, and fuses its pointwise operators."""
