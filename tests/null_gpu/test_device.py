"""The null device counts what small programs are known to do, and refuses what a GPU would."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nullgpu
from nullgpu.measure import MIB, Peaks

pytestmark = pytest.mark.null_gpu


def test_each_kernel_is_a_launch_and_a_view_is_none():
    x = torch.empty(1000, device="cuda")
    with nullgpu.counting() as counts:
        (x + 1).view(10, 100).t().relu_()
    assert (counts["launches"], counts["waits"]) == (2, 0)


def test_launches_on_autograds_thread_count():
    x = torch.empty(1000, device="cuda", requires_grad=True)
    y, gradient = x.relu(), torch.empty_like(x)
    with nullgpu.counting() as counts:
        y.backward(gradient)
    assert counts["launches"] == 1


@pytest.mark.parametrize(
    "program",
    [lambda x: x.sum().item(), torch.Tensor.cpu, torch.nonzero, lambda x: torch.cuda.synchronize()],
    ids=["item", "cpu", "nonzero", "synchronize"],
)
def test_a_wait_is_counted(program):
    x = torch.empty(1000, device="cuda")
    with nullgpu.counting() as counts:
        program(x)
    assert counts["waits"] == 1


def test_copies_are_counted_in_bytes():
    pinned = torch.empty(1000, pin_memory=True)
    with nullgpu.counting() as counts:
        x = pinned.to("cuda", non_blocking=True)
        pinned[:250].copy_(x[:500].clone()[:250], non_blocking=True)
    assert [counts[name] for name in ("to_device", "on_device", "to_host", "waits")] == [4000, 2000, 1000, 0]


def test_reserved_memory_is_the_real_allocators():
    """A freed block of 100 MiB cannot serve 200, so the allocator holds both."""
    peaks = Peaks(nn.Identity())
    with nullgpu.counting() as counts:
        for size in (100, 200, 200):
            torch.empty(size * MIB, dtype=torch.uint8, device="cuda")
    assert (peaks.allocated, peaks.reserved, counts["mallocs"]) == (200 * MIB, 300 * MIB, 2)


def test_peaks_leave_out_one_set_of_gradients():
    model = nn.Linear(4096, 4096, bias=False, device="cuda")
    peaks = Peaks(model)
    model.weight.grad = torch.empty_like(model.weight)
    assert peaks.reserved == 0
    torch.empty_like(model.weight)
    assert peaks.reserved == 64 * MIB


def test_a_full_device_refuses():
    free, total = torch.cuda.mem_get_info()
    nullgpu.set_capacity(total - free + 100 * MIB)
    try:
        torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(102 * MIB, dtype=torch.uint8, device="cuda")
    finally:
        nullgpu.set_capacity(total)


@pytest.mark.parametrize(("workspace", "side"), [(0, 13), (64 * MIB, 17)])  # cuDNN plans each shape once
def test_a_convolution_takes_its_workspace(workspace, side):
    x, weight = torch.empty(1, 5, side, side, device="cuda"), torch.empty(7, 5, 3, 3, device="cuda")
    peaks = Peaks(nn.Identity())
    nullgpu.set_workspace(workspace)
    try:
        F.conv2d(x, weight)
    finally:
        nullgpu.set_workspace(0)
    assert workspace <= peaks.allocated < workspace + MIB


@pytest.mark.parametrize(
    ("kernel", "layout", "copies"),
    [(3, torch.contiguous_format, 2), (3, torch.channels_last, 0), (1, torch.contiguous_format, 0)],
)
def test_an_h100s_workspace_is_a_channels_last_copy_of_what_is_not(kernel, layout, copies):
    x = torch.empty(8, 16, 128, 256, device="cuda").contiguous(memory_format=layout)
    weight = torch.empty(16, 16, kernel, kernel, device="cuda").contiguous(memory_format=layout)
    peaks = Peaks(nn.Identity())
    nullgpu.set_workspace("h100")
    try:
        F.conv2d(x, weight, padding="same")
    finally:
        nullgpu.set_workspace(0)
    assert peaks.allocated // x.nbytes == 1 + copies


def test_a_kernel_that_pytorch_compiles_at_run_time_is_a_launch():
    x = torch.empty(1000, device="cuda")
    with nullgpu.counting() as counts:
        x.erfinv_()
    assert counts["launches"] == 1


def test_a_segment_gets_the_lowest_free_addresses():
    """The allocator chooses between equal blocks by address, so only then does a program do the same in every run."""
    segments = [torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda") for _ in range(4)]
    addresses = [x.data_ptr() for x in segments]
    assert addresses == sorted(addresses)
    del segments[1], segments[1]
    torch.cuda.empty_cache()
    assert torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda").data_ptr() == addresses[1]
