"""Records a step as the model's Python and autograd run it, on lazy tensors that hold no memory."""
