"""Whether a step fits on a card, each way, and how long it would take."""

import math
from typing import Any

from wholebatch._cli.plan.budgets import cuts_text
from wholebatch._cli.text import print_table
from wholebatch._exact.plan.budget import size_text
from wholebatch._tools.planning.cards import Card
from wholebatch._tools.planning.rehearsal import Step
from wholebatch._tools.planning.ways import Way, Ways

OPTIMIZERS = {"adamw": 2, "adam": 2, "sgd": 1, "none": 0}  # tensors of state for each parameter. SGD has momentum


def answer(step: Step, card: Card, spill: str | None, precision: str, optimizer: str) -> dict[str, Any]:
    ways, model = Ways(step, card, spill, float32=precision == "fp32"), step.model
    gradients = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    held = {
        "weights": sum(x.nbytes for x in (*model.parameters(), *model.buffers())),
        "gradients": gradients,
        "optimizer": OPTIMIZERS[optimizer] * gradients,
        "batch": step.batch.nbytes,
    }
    fixed = sum(held.values())
    room = card.usable_bytes - fixed
    found = [ways.stock(), ways.checkpointing(), ways.accumulation(room), ways.exact(room)]
    rows = [_row(way, fixed, room) for way in found if way is not None]
    return {
        "gpu": card.name,
        "usable_bytes": card.usable_bytes,
        "optimizer": optimizer,
        "held_bytes": held,
        "ways": rows,
    }


def _row(way: Way, fixed: int, room: int) -> dict[str, Any]:
    row = {"way": way.name, "total_bytes": fixed + way.nbytes, "fits": way.nbytes <= room}
    row |= {"projected_seconds": way.seconds, "note": way.note}
    if (found := way.outcome) is not None:
        cuts = cuts_text(found.microbatches, found.tiles, found.halo_ratio)
        notes = [f"recomputes {found.flops_ratio - 1:.0%}", cuts if found.tiles > 1 else f"micro-batches of {cuts}"]
        notes += [f"{size_text(found.plan.waits)} off the card"] * (found.plan.waits > 0)
        row |= {
            "note": "; ".join(notes),
            "budget_bytes": way.nbytes,
            "tiles": found.tiles,
            "halo_ratio": found.halo_ratio,
        }
    return row


def show(found: dict[str, Any]) -> None:
    held, rows = found["held_bytes"], found["ways"]
    parts = ", ".join(f"{name} {size_text(nbytes)}" for name, nbytes in held.items())
    print(
        f"{size_text(found['usable_bytes'])} is usable. Always on the card: {parts}.\n".replace(
            "optimizer", f"optimizer ({found['optimizer']})"
        )
    )

    def cells(row: dict[str, Any]) -> list[str]:
        seconds = row["projected_seconds"]
        time = "" if seconds is None else f"{1000 * seconds:,.0f} ms, {seconds / rows[0]['projected_seconds']:.2f}x"
        return [row["way"], size_text(row["total_bytes"]), "yes" if row["fits"] else "no", time, row["note"]]

    print_table([["", "memory in all", "fits", "projected time", ""], *map(cells, rows)], notes=True)
    print(f"\n{_verdict(rows, held, found['usable_bytes'])}")
    if (rows[-1]["projected_seconds"] or math.inf) < rows[0]["projected_seconds"]:
        print("exact can be faster than stock because it fuses norms and activations, as torch.compile would.")
    print("Times are projected from the card's specifications, for forward and backward. Nothing was run.")


def _verdict(rows: list[dict[str, Any]], held: dict[str, int], usable: int) -> str:
    if rows[0]["fits"]:
        return "It fits as it is, and needs nothing."
    if rows[-1]["fits"]:
        return "It fits inside `with wholebatch.exact(model):`, with the whole batch's gradients."
    if sum(held.values()) - held["batch"] >= usable:
        return "It does not fit, since the model alone fills the card. Train fewer of its parameters, or in fewer bits."
    if 2 * held["batch"] >= usable:
        return "It does not fit with the batch on the card. Pass it to wholebatch.Exact on the CPU, or lower --batch."
    return (
        f"It does not fit: exact needs {size_text(rows[-1]['total_bytes'], up=True)}. Try a smaller --batch or --input."
    )


def draw(axes: Any, found: dict[str, Any]) -> None:
    for row in (row for row in found["ways"] if row["projected_seconds"]):
        axes.plot(
            row["total_bytes"] / 2**30,
            1000 * row["projected_seconds"],
            "o",
            markersize=9,
            label=row["way"] + ", with other gradients" * ("other gradients" in row["note"]),
        )
    axes.axvline(found["usable_bytes"] / 2**30, color="#555555", linestyle="--", label="the card")
    axes.set(
        xlabel="memory in all, GiB", ylabel="projected time, ms", xlim=(0, None), ylim=(0, 1.1 * axes.get_ylim()[1])
    )
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
