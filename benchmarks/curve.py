"""Time against memory for ResNet-50 at batch 32 and 160², beside the other ways of saving memory."""

import copy
import tempfile

import torch
import torch._functorch.config
from matplotlib.figure import Figure

from budgets import EXACT_SIZES, Contender, cells, race, relative_speed, results
from page import DOCS
from resnet import contender, under_budgets
from steps import stepper
from timing import isolated


def partitioned(model, x, share):
    """Without Inductor, so that it differs from the unsplit step only in what it recomputes."""
    model = copy.deepcopy(model)
    torch.compiler.reset()
    step = stepper(torch.compile(model, backend="aot_eager"), x, "unsplit")
    with torch._functorch.config.patch(activation_memory_budget=share):
        step()
    return Contender(f"`activation_memory_budget={share}`", model, step)


def moved_by_save_on_cpu(model, x):
    """It copies each saved tensor out and back. On a CPU that is no copy, so only its bytes are counted."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.nbytes), lambda _: None):
        copy.deepcopy(model)(x)
    return 2 * sum(sizes)


def measure(device):
    with tempfile.TemporaryDirectory() as folder:
        model, x, ours = under_budgets((32, 3, 160, 160), device, folder, (2, 4, 8, 12))
        others = [
            contender("`microbatch=4`, a directory", model, x, "Exact", spill=folder),
            contender("every block checkpointed", model, x, "every block checkpointed"),
            partitioned(model, x, 0.3),
            contender("plain accumulation of 4", model, x, "plain accumulation"),
        ]
        everyone = ours + [one.measure(device) for one in others]
        race(everyone, device, rounds=4)
    rows = [cells(one, ours[0]) for one in everyone]
    moved = moved_by_save_on_cpu(model, x)
    if device.type == "cpu":
        draw(ours, others, moved)
    return results([*rows, ["`save_on_cpu`", "", "", "", "", "", f"{moved / 2**30:.2f}", ""]])


def draw(ours, others, moved):
    def point(one):
        return one.peak / 2**20, 1 / relative_speed(one, ours[0])[1]

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*map(point, ours[1:-1]), strict=True), marker="o", label="wholebatch, memory=: nothing spilled")
    for one in ours[2:-1]:
        axes.annotate(one.name.strip("`").partition("=")[2], point(one), (4, 6), textcoords="offset points")
    for one, marker in zip([ours[-1], *others], "svD^x", strict=True):
        spilled = f": {one.report.spilled_bytes / 2**30:.1f} GiB moved" if one.report else ""
        note = ": different gradients" if "plain" in one.name else spilled
        label = f"{'wholebatch, ' * bool(one.report)}{one.name.replace('`', '')}{note}"
        axes.plot(*point(one), marker, label=label)
    axes.plot([], [], " ", label=f"save_on_cpu would move {moved / 2**30:.1f} GiB")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="peak memory beyond the gradients, MiB", ylabel="time, as a multiple of the unsplit step's")
    axes.set(title="ResNet-50, batch 32 at 160², on 2 CPU cores", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    figure.savefig(DOCS / "curve.png", dpi=110)


def report(device):
    return isolated(measure, device, environment=EXACT_SIZES)
