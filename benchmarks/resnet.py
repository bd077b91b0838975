"""ResNet-50 at batch 64 and 224², under each budget."""

import copy
import tempfile

import torch
import torchvision

import wholebatch as wb
from budgets import EXACT_SIZES, Contender, cells, race, results
from steps import stepper
from timing import isolated


def contender(name, model, x, method="unsplit", **settings):
    model = copy.deepcopy(model)
    return Contender(name, model, stepper(model, x, method, **settings), explained=method == "Exact")


def under_budgets(shape, device, folder, divisors):
    """The model, the batch, and the unsplit step followed by the others, each measured on its first step."""
    model, x = torchvision.models.resnet50().to(device), torch.randn(shape, device=device)
    wb.Exact(copy.deepcopy(model), 1)(x[:2]).sum().backward()  # PyTorch imports its meta kernels on first use
    contenders = [contender("unsplit", model, x)]
    budgets = {"it fits": {"memory": "auto"}} | {f"`memory=1/{n}`": {"memory": 1 / n} for n in divisors}
    budgets["`memory=1/20`, a directory"] = {"memory": 1 / 20, "spill": folder}
    contenders += [contender(name, model, x, "Exact", microbatch=None, **given) for name, given in budgets.items()]
    return model, x, [one.measure(device) for one in contenders]


def measure(device):
    with tempfile.TemporaryDirectory() as folder:
        *_, contenders = under_budgets((64, 3, 224, 224), device, folder, (2, 4, 8))
        race(contenders, device, rounds=3)
    return results([cells(one, contenders[0]) for one in contenders])


def report(device):
    return isolated(measure, device, environment=EXACT_SIZES)
