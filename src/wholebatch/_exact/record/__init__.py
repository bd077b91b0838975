"""Records a step as the model's Python and autograd run it, on stand-ins that hold no memory."""
