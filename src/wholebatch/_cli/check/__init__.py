"""Holds each feature and back end against the oracle on the user's own device, and prints a report for a bug."""

from __future__ import annotations

import json as jsonlib
import time
import warnings
from collections.abc import Iterable
from typing import Any

import torch

import wholebatch as wb
from wholebatch._cli import env, models
from wholebatch._cli.check import costs, features, ranks
from wholebatch._cli.check.results import Result, attempted, skipped
from wholebatch._cli.text import print_table
from wholebatch._errors import plain
from wholebatch._kernels import backends, trust


def run(*, device: str | None, json: bool) -> None:
    start = time.monotonic()
    place = models.usable(device or str(torch.accelerator.current_accelerator(check_available=True) or "cpu"))
    facts = env.facts() | env.about(place)
    usable: list[str] = []
    results: list[Result] = []
    timings: list[costs.Timing] = []
    if not json:
        env.show(facts)
        print()

    def note(found: Iterable[Result]) -> None:
        for result in found:
            results.append(result)
            if not json:
                print(plain(str(result)), flush=True)

    def time_them() -> tuple[()]:
        timings.extend(costs.timings(place, usable))
        return ()

    with warnings.catch_warnings(), backends.kept():
        warnings.simplefilter("ignore")
        for backend in ("portable", "native" if place.type == "cpu" else "triton"):
            if reason := _why_not(backend, place):
                note([skipped("every feature", backend, reason)])
            else:
                usable.append(backend)
                note(features.results(place, backend))
        note(ranks.results(place, usable))
        note(attempted("timings", "", time_them))
        note(attempted("budgets", "", lambda: costs.budgets(place)))
        if "triton" in usable:  # whose checks above would pass on the portable path, if a kernel gave way
            note(Result("FAILED", f"a kernel {why}", "triton", note=text) for why, text in trust.reported.items())
    counts = {status: sum(result.status == status for result in results) for status in ("ok", "FAILED", "skipped")}
    seconds = round(time.monotonic() - start)
    if json:
        rows: dict[str, Any] = {"checks": [x._asdict() for x in results], "timings": [x._asdict() for x in timings]}
        print(jsonlib.dumps({"ok": not counts["FAILED"], "environment": facts, **rows, "seconds": seconds}, indent=2))
    else:
        _summarise(timings, counts, seconds)
    if counts["FAILED"]:
        raise wb.WholebatchError(f"{counts['FAILED']} of the checks failed. Please report that, with all this output.")


def _why_not(backend: str, device: torch.device) -> str | None:
    try:
        wb.set_backend(backend)
    except wb.WholebatchError as error:
        return str(error)
    return None if backend == "portable" or backends.kernels_on(device, torch.float32) else f"it has none for {device}"


def _summarise(timings: list[costs.Timing], counts: dict[str, int], seconds: int) -> None:
    print()
    rows = [[x.name, x.backend, f"{x.stock_ms:.2f}", f"{x.ms:.2f}", f"{x.stock_ms / x.ms:.2f}"] for x in timings]
    print_table([["forward and backward", "back end", "stock, ms", "ours, ms", "speed"], *rows])
    print(f"\n{counts['ok']} passed, {counts['FAILED']} failed and {counts['skipped']} skipped, in {seconds} s.")
    print("Errors are relative to stock PyTorch in float64 on the unsplit batch. Memory is a share of the budget.")
