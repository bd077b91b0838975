"""Every private PyTorch name that wholebatch relies on. The tests in tests/torch_names pin them."""
