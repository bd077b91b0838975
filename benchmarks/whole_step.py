"""A whole step under `accumulate`, against the same loop on stock BatchNorm."""

import copy
import statistics

import torch
import torchvision

from steps import stepper
from timing import interleaved, speed, table, with_spread


def report(device):
    rows, x = [], torch.randn(8, 3, 224, 224, device=device)
    for name in ("resnet50", "mobilenet_v3_large"):
        model = torchvision.models.get_model(name).to(device)
        times = interleaved(
            {method: stepper(copy.deepcopy(model), x, method) for method in ("plain accumulation", "accumulate")},
            device,
            rounds=9,
        )
        stock = f"{statistics.median(times['plain accumulation']):.2f}"
        rows.append([name, stock, with_spread(speed(times, "accumulate", "plain accumulation"))])
    return table(["model", "stock, seconds", "`accumulate`"], rows)
