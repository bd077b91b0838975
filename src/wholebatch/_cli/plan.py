"""What would each budget cost? One step is recorded and planned, and never run."""

import json as json_format
import sys
from contextlib import redirect_stdout
from typing import Any

from wholebatch._cli import models
from wholebatch._cli.text import first_line, print_table
from wholebatch._errors import WholebatchError, plain
from wholebatch._exact.plan.budget import size_text
from wholebatch._tools.rehearsal import Rehearsal

_DIVISORS = 2, 3, 4, 6, 8, 12, 20


def run(
    *, model: str, batch: int, input: tuple[int, ...], device: str, spill: str | None, json: bool, plot: str | None
) -> None:
    models.check(model, device, plot)
    with redirect_stdout(sys.stderr):  # what the model prints must not spoil --json
        step = _record(model, (batch, *input), device, spill)
    unsplit, least = step.unsplit_bytes, step.least_bytes()
    rows = [_row("all", unsplit, unsplit, 1.0, 0, (batch, batch))]
    budgets = {f"1/{n}": unsplit // n for n in _DIVISORS if unsplit // n > least}
    for title, nbytes in (budgets | ({"least": least} if least < unsplit else {})).items():
        if (outcome := step.within(nbytes)) is not None:
            rows.append(_row(title, nbytes, *outcome))
    least = min(least, unsplit)
    heading = plain(f"{model}: batch {batch}, input {'x'.join(map(str, input))}, on {device}")
    if json:
        setup = {"model": model, "batch": batch, "input": input, "device": device, "spill": spill}
        print(json_format.dumps({**setup, "unsplit_bytes": unsplit, "least_bytes": least, "budgets": rows}, indent=2))
    else:
        print(heading, end="\n\n")
        print_table([["share", "memory", "arithmetic", "spilled", "micro-batches"], *map(_cells, rows)])
        print(f"\nThe least budget that works is {size_text(least, up=True)}. Parameter gradients come on top of each.")
    if plot:
        _plot(heading, rows, plot)


def _record(spec: str, shape: tuple[int, ...], device: str, spill: str | None) -> Rehearsal:
    try:
        model = models.build(spec).to(device)
    except Exception as error:
        raise WholebatchError(f"cannot build {spec}: {first_line(error)}") from None

    try:
        return Rehearsal(model, shape, spill)
    except WholebatchError:
        raise
    except Exception as error:
        raise WholebatchError(f"{spec} fails on input of shape {shape}: {first_line(error)}") from None


def _row(share: str, budget: int, peak: int, ratio: float, spilled: int, sizes: tuple[int, int]) -> dict[str, Any]:
    keys = "share", "budget_bytes", "peak_bytes", "flops_ratio", "spilled_bytes", "microbatches"
    return dict(zip(keys, (share, budget, peak, ratio, spilled, sizes), strict=True))


def _cells(row: dict[str, Any]) -> list[str]:
    spilled = size_text(row["spilled_bytes"]) if row["spilled_bytes"] else "nothing"
    sizes = " to ".join(map(str, dict.fromkeys(row["microbatches"])))
    return [row["share"], size_text(row["budget_bytes"], up=True), f"{row['flops_ratio']:.2f}x", spilled, sizes]


def _plot(heading: str, rows: list[dict[str, Any]], path: str) -> None:
    figure = models.figure()
    axes, points = figure.subplots(), [(row["budget_bytes"] / 2**20, row["flops_ratio"]) for row in rows]
    axes.loglog(*zip(*points, strict=True), marker="o")
    for row, point in zip(rows, points, strict=True):
        spilled = f"\n{size_text(row['spilled_bytes'])} spilled" if row["spilled_bytes"] else ""
        axes.annotate(
            f"{row['share']}: {point[1]:.2f}x{spilled}", point, (5, 5), textcoords="offset points", fontsize=8
        )
    axes.set(xlabel="budget, MiB", ylabel="arithmetic, times the unsplit step's")
    axes.set_title(heading, parse_math=False)
    models.save(figure, path)
