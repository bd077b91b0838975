"""The converted layer: its forward, its pending state and its collectives."""
