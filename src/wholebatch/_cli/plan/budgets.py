"""What each of a range of budgets would cost, on a device that is here."""

from typing import Any

from wholebatch._cli.text import print_table
from wholebatch._exact.plan.budget import size_text
from wholebatch._tools.planning.rehearsal import Rehearsals, Step

_DIVISORS = 2, 3, 4, 6, 8, 12, 20
_KEYS = "share", "budget_bytes", "peak_bytes", "flops_ratio", "spilled_bytes", "microbatches", "tiles", "halo_ratio"


def answer(step: Step, spill: str | None) -> dict[str, Any]:
    rehearsals = Rehearsals(step, spill)
    unsplit, least = rehearsals.plain.unsplit_bytes, rehearsals.least_bytes()
    rows: list[tuple[Any, ...]] = [("all", unsplit, unsplit, 1.0, 0, (len(step.batch),) * 2, 1, 0.0)]
    budgets = {f"1/{n}": unsplit // n for n in _DIVISORS if unsplit // n > least}
    for title, nbytes in (budgets | ({"least": least} if least < unsplit else {})).items():
        if (outcome := rehearsals.within(nbytes)) is not None:
            rows.append((title, nbytes, *outcome))
    found = [dict(zip(_KEYS, row, strict=False)) for row in rows]
    return {"unsplit_bytes": unsplit, "least_bytes": min(least, unsplit), "budgets": found}


def cuts_text(microbatches: tuple[int, int], tiles: int, halo_ratio: float) -> str:
    if tiles > 1:
        return f"up to {tiles} tiles, whose halos add {halo_ratio:.0%}"
    return " to ".join(map(str, dict.fromkeys(microbatches)))


def show(found: dict[str, Any]) -> None:
    print_table([["share", "memory", "arithmetic", "spilled", "micro-batches"], *map(_cells, found["budgets"])])
    least = size_text(found["least_bytes"], up=True)
    print(f"\nThe least budget that works is {least}. Parameter gradients come on top of each.")
    print("To see whether it fits on a card, and how fast, add --gpu with the card's name or its memory.")


def _cells(row: dict[str, Any]) -> list[str]:
    spilled = size_text(row["spilled_bytes"]) if row["spilled_bytes"] else "nothing"
    cuts = cuts_text(row["microbatches"], row["tiles"], row["halo_ratio"])
    return [row["share"], size_text(row["budget_bytes"], up=True), f"{row['flops_ratio']:.2f}x", spilled, cuts]


def draw(axes: Any, found: dict[str, Any]) -> None:
    points = [(row["budget_bytes"] / 2**20, row["flops_ratio"]) for row in found["budgets"]]
    axes.loglog(*zip(*points, strict=True), marker="o")
    for row, point in zip(found["budgets"], points, strict=True):
        spilled = f"\n{size_text(row['spilled_bytes'])} spilled" if row["spilled_bytes"] else ""
        label = f"{row['share']}: {point[1]:.2f}x{spilled}"
        axes.annotate(label, point, (5, 5), textcoords="offset points", fontsize=8)
    axes.set(xlabel="budget, MiB", ylabel="arithmetic, times the unsplit step's")
