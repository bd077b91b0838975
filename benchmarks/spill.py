"""`microbatch` alone, which spills everything: to host memory and to a directory, with a core to spare and without."""

import statistics
import tempfile

import torch
import torchvision

from steps import stepper
from timing import interleaved, speed, table, with_spread


def report(device):
    model, x = torchvision.models.resnet50().to(device), torch.randn(16, 3, 224, 224, device=device)
    cores, rows = torch.get_num_threads(), []
    with tempfile.TemporaryDirectory() as folder:
        runs = {"unsplit": stepper(model, x, "unsplit"), "host memory": stepper(model, x, "Exact")}
        runs["a directory"] = stepper(model, x, "Exact", spill=folder)
        for threads in (max(cores - 1, 1), cores):
            torch.set_num_threads(threads)
            times = interleaved(runs, device, rounds=3)
            speeds = (with_spread(speed(times, name, "unsplit")) for name in list(runs)[1:])
            rows.append([f"{threads} of {cores}", f"{statistics.median(times['unsplit']):.1f}", *speeds])
    return table(["cores that compute", "unsplit, seconds", *list(runs)[1:]], rows)
