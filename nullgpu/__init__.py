"""A CUDA device that computes nothing, to measure what a step costs the host and the allocator without a GPU.

Start Python with `nullgpu/run`. `device` reads its counters, `log` hears each launch, `prices` says what work a launch
stands for, `clock` projects that work onto a real card, and `measure` does all of that for a training step.
"""

from nullgpu.device import counters, counting, set_capacity, set_workspace

__all__ = ["counters", "counting", "set_capacity", "set_workspace"]
