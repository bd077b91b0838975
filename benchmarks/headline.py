"""The README's plot and table, from the projected figures that gpu.py keeps."""

import re

from matplotlib.figure import Figure

from gpu_cases import BY_HAND
from page import DOCS
from timing import table

ROWS = "resnet50-512", "llama", "llama-long", "gpt2", "segresnet"
PANELS = "resnet50-512", "llama", "segresnet"
MARKS = {"stock": ("s", "#555555"), "checkpointing": ("^", "#e69f00"), "accumulation": ("D", "#009e73")}


def point(found, way):
    """GiB reserved, and time over stock's."""
    figures = found.get(way, {"refused": ""})
    return (
        None
        if "refused" in figures
        else (figures["reserved_mib"] / 1024, figures["step_ms"] / found["stock"]["step_ms"])
    )


def draw(results):
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS, strict=True):
        found = results[key]
        ours = sorted(filter(None, (point(found, way) for way in found if way.startswith("exact"))))
        axes.plot(*zip(*ours, strict=True), "o-", color="#0072b2", label="wholebatch")
        for way, (marker, colour) in MARKS.items():
            axes.plot(*point(found, way) or ([], []), marker, color=colour, markersize=8, label=way)
        axes.set(title=BY_HAND[key], xlabel="memory reserved, GiB", xlim=(0, 1.08 * point(found, "stock")[0]))
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="time over stock's", ylim=(0, None))
    figure.axes[0].legend(loc="upper right")
    figure.suptitle("Projected to an RTX 4090, not measured on one", fontsize=10)
    figure.savefig(DOCS / "headline.png", dpi=110)


def write(results):
    def cells(key):
        found = results[key]
        points = [
            point(found, way) for way in ("checkpointing", "accumulation", "exact in checkpointing", "exact in a tenth")
        ]
        texts = [f"{each[0]:.1f} GiB, {each[1]:.2f}×" if each else "refused" for each in points]
        texts[1] = (
            texts[1] if points[1] else "wrong gradients" if "resnet" in key and "seg" not in key else "impossible"
        )
        return [BY_HAND[key], f"{point(found, 'stock')[0]:.1f} GiB", *texts]

    draw(results)
    header = [
        "Step, all projected",
        "Stock",
        "Checkpointing",
        "Accumulation",
        "wholebatch in checkpointing's memory",
        "wholebatch in a tenth",
    ]
    text, path = table(header, list(map(cells, ROWS))), DOCS.parent / "README.md"
    path.write_text(
        re.sub(r"(?s)(?<=<!-- headline -->\n).*(?=<!-- /headline -->)", lambda _: text + "\n", path.read_text())
    )
