"""The lowest layer: errors, the merge rule, the passes over activations, and private PyTorch names."""
