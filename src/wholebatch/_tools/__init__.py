"""Tools that run beside training."""
