"""Is wholebatch worth it for this model? One step on random input, taken four ways."""

import json as json_format
import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from wholebatch._cli import models, trial
from wholebatch._cli.measures import cosine, distance
from wholebatch._cli.text import print_table
from wholebatch._errors import BadValue, WholebatchError, plain
from wholebatch._exact.plan.budget import size_text

METHODS = ("unsplit", "plain accumulation", "accumulate", "Exact")
_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "gradient agreement": ("gradient_agreement", lambda x: f"{x:.4f}"),
    "statistics error": ("statistics_error", lambda x: f"{x:.2%}"),
    "peak memory": ("peak_memory_bytes", lambda x: f"{x / 2**20:,.0f} MiB"),
    "spilled": ("spilled_bytes", lambda x: size_text(x) if x else "nothing"),
    "time": ("seconds", lambda x: f"{x:.3g} s"),
}


def run(*, json: bool, plot: str | None, **options: Any) -> None:
    setup = trial.Setup(**options)
    models.check(setup.model, setup.device, plot)
    if setup.microbatch > setup.batch:
        raise BadValue(f"--microbatch {setup.microbatch} is larger than --batch {setup.batch}")
    results = {}
    for method in METHODS:
        if sys.stderr.isatty():
            print(f"measuring: {method}", file=sys.stderr)
        results[method] = result = trial.run(setup, method)
        if result.get("fatal"):
            raise WholebatchError(f"cannot build {setup.model}: {result['note']}")
        if method == "unsplit" and result.get("note", trial.OUT_OF_MEMORY) != trial.OUT_OF_MEMORY:
            raise WholebatchError(
                f"{setup.model} fails on input of shape {(setup.batch, *setup.input)}: {result['note']}"
            )
    if all("note" in result for result in results.values()):
        raise WholebatchError(f"no method could run. With micro-batches: {results['plain accumulation']['note']}")
    reference = next((method for method in ("unsplit", "Exact") if "note" not in results[method]), None)
    rows = [_row(method, result, results[reference] if reference else None) for method, result in results.items()]
    random = results["plain accumulation"].get("random", False)
    if json:
        print(
            json_format.dumps({**setup._asdict(), "reference": reference, "random": random, "results": rows}, indent=2)
        )
    else:
        _print(setup, reference, rows)
        if random:
            print("The model still draws random numbers, and different draws lower the agreement of every method.")
    if plot:
        _plot(setup, reference, rows, plot)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _row(method: str, result: dict[str, Any], reference: dict[str, Any] | None) -> dict[str, Any]:
    row = {"method": method, "note": result.get("note"), "gradient_agreement": None, "statistics_error": None}
    row |= {"peak_memory_bytes": result.get("memory"), "seconds": result.get("seconds"), "error_by_layer": {}}
    row["spilled_bytes"] = result.get("spilled")
    if reference is not None and "note" not in result:
        row["gradient_agreement"] = _finite(cosine(result["gradients"].double(), reference["gradients"].double()))
        ours, theirs = result["layers"], reference["layers"]
        row["error_by_layer"] = {path: _finite(distance(ours[path], theirs[path])) for path in theirs}
        if theirs:
            row["statistics_error"] = _finite(distance(torch.cat([*ours.values()]), torch.cat([*theirs.values()])))
    return row


def _print(setup: trial.Setup, reference: str | None, rows: list[dict[str, Any]]) -> None:
    shape = "x".join(map(str, setup.input))
    sizes = f"batch {setup.batch}, micro-batch {setup.microbatch}{f', memory {setup.memory}' if setup.memory else ''}"
    print(plain(f"{setup.model}: {sizes}, input {shape}, on {setup.device}"))
    print()
    lines = [["", *_COLUMNS]]
    lines += [
        [row["method"], *("-" if row[key] is None else show(row[key]) for key, show in _COLUMNS.values())]
        for row in rows
    ]
    print_table(lines)
    print()
    for row in rows:
        if row["note"]:
            print(plain(f"{row['method']}: {row['note']}"))
    if reference:
        print(f"Agreement (a cosine) and error are against the {reference} step, on random input and with dropout off.")
    if reference and not rows[METHODS.index(reference)]["error_by_layer"]:
        print("This model has no BatchNorm with running statistics.")


def _plot(setup: trial.Setup, reference: str | None, rows: list[dict[str, Any]], path: str) -> None:
    figure = models.figure()
    axes, layers = figure.subplots(), []
    for row in rows:
        if row["method"] != reference and row["error_by_layer"]:
            layers = list(row["error_by_layer"])
            errors = [math.nan if error is None else 100 * error for error in row["error_by_layer"].values()]
            axes.plot(errors, marker=".", label=row["method"])
    ticks = range(0, len(layers), len(layers) // 40 + 1)
    axes.set_xticks(ticks, [plain(layers[i])[-40:] for i in ticks], rotation=90, fontsize=7, parse_math=False)
    axes.set_ylabel("error of the running statistics, %")
    axes.set_title(plain(f"{setup.model}: batch {setup.batch}, micro-batch {setup.microbatch}"), parse_math=False)
    if layers:
        axes.legend()
    models.save(figure, path)
