"""Draws a `Picture`. matplotlib is imported only then."""

from __future__ import annotations

import importlib
import io
from itertools import accumulate
from typing import Any

from wholebatch._errors import WholebatchError, plain
from wholebatch._exact.plan.budget import size_text
from wholebatch._exact.report.picture import FATES, Picture

_COLOURS = dict(zip(FATES, ("#0072b2", "#e69f00", "#009e73", "#cc79a7"), strict=True))  # told apart by any eye
_MOST_LABELS, _LONGEST = 64, 28


def draw(picture: Picture) -> Any:
    try:
        module = importlib.import_module("matplotlib.figure")
    except ModuleNotFoundError:
        raise WholebatchError("plot() needs matplotlib. Run: pip install matplotlib") from None
    figure = module.Figure(figsize=(11, 7.5), layout="constrained")
    figure._repr_png_ = lambda: _png(figure)  # a notebook shows it without pyplot
    above, below = figure.subplots(2, height_ratios=(3, 2))
    _memory(above, picture)
    _layers(below, picture)
    return figure


def _png(figure: Any) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def _unit(nbytes: int) -> tuple[str, int]:
    return next(((name, 2**bits) for name, bits in (("GiB", 30), ("MiB", 20)) if nbytes >= 2**bits), ("KiB", 2**10))


def _memory(axes: Any, picture: Picture) -> None:
    (name, unit), spans = _unit(picture.unsplit), picture.spans
    total = sum(span.seconds for span in spans)
    starts = [0.0, *accumulate(100 * span.seconds / total for span in spans)] if total else []
    for title, colour, backward in (
        ("forward", "#9ecae1", False),
        ("backward", "#3182bd", True),
        ("recomputation", _COLOURS["recomputed"], None),
    ):
        bars = [
            (start, 100 * (span.repeated if backward is None else span.seconds) / total, span.nbytes / unit)
            for start, span in zip(starts, spans, strict=False)
            if (span.repeated if backward is None else span.backward == backward)
        ]
        if bars:
            left, widths, heights = zip(*bars, strict=True)
            axes.bar(left, heights, widths, align="edge", color=colour, linewidth=0, label=title)
    if not total:
        axes.bar(0, picture.peak / unit, 100, align="edge", color="#9ecae1", label="the step, which ran unsplit")
    lines = [("stock's peak", picture.unsplit, "#555555", "--")]
    if picture.budget is not None and picture.budget <= 2 * picture.unsplit:
        lines.append(("budget", picture.budget, "#d55e00", "-"))
    for title, nbytes, colour, style in lines:
        axes.axhline(nbytes / unit, color=colour, linestyle=style, label=f"{title}, {size_text(nbytes)}")
    axes.set(xlim=(0, 100), ylim=(0, 1.08 * max(picture.peak, *(line[1] for line in lines), 1) / unit))
    axes.set(xlabel="time, in % of the step, estimated from arithmetic and traffic", ylabel=f"memory, {name}")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _layers(axes: Any, picture: Picture) -> None:
    layers = picture.layers
    name, unit = _unit(max((fates.total() for fates in layers.values()), default=0))
    bottoms = [0.0] * len(layers)
    for fate, colour in _COLOURS.items():
        heights = [fates[fate] / unit for fates in layers.values()]
        if any(heights):
            axes.bar(range(len(layers)), heights, bottom=bottoms, color=colour, label=fate)
        bottoms = [sum(pair) for pair in zip(bottoms, heights, strict=True)]
    places = range(0, len(layers), -(-len(layers) // _MOST_LABELS) or 1)
    titles = [plain(title) or "the model" for title in list(layers)[:: places.step]]
    titles = [title if len(title) <= _LONGEST else "…" + title[1 - _LONGEST :] for title in titles]
    axes.set_xticks(places, titles, rotation=60, horizontalalignment="right", fontsize=7, parse_math=False)
    axes.set(ylabel=f"each layer's results, {name}")
    if any(bottoms):
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    else:
        axes.text(0.5, 0.5, "no result had to wait between sweeps", transform=axes.transAxes, ha="center")
