"""`explain`, and what it returns."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from wholebatch._errors import BadValue, WholebatchError, plain
from wholebatch._exact.plan.budget import size_text
from wholebatch._exact.run import ledger
from wholebatch._exact.run.summary import Whole

_MOST_ROWS = 5


@dataclass(frozen=True, repr=False)
class Report:
    """One step. Sizes are in bytes, and leave out one set of parameter gradients."""

    peak_bytes: int
    unsplit_bytes: int
    flops_ratio: float
    spilled_bytes: int
    whole: list[Whole]

    def __repr__(self) -> str:
        rows = [
            ("peak memory", f"{size_text(self.peak_bytes)} ({self.peak_bytes / max(self.unsplit_bytes, 1):.0%})"),
            ("unsplit memory", size_text(self.unsplit_bytes)),
            ("arithmetic", f"{self.flops_ratio:.2f} times the unsplit step's"),
            ("spilled", size_text(self.spilled_bytes) if self.spilled_bytes else "nothing"),
        ]
        whole = [f"{size_text(x.bytes)} in {x.layer or 'the model'}, {x.line}: {x.why}" for x in self.whole]
        whole[_MOST_ROWS:] = [f"and {len(whole) - _MOST_ROWS} more"] * (len(whole) > _MOST_ROWS)
        rows += [("" if index else "ran whole", text) for index, text in enumerate(whole or ["nothing"])]
        return "\n".join(f"{title:<16}{plain(text)}" for title, text in rows)


def explain(model: nn.Module) -> Report:
    """Says what the last step under `exact` or `Exact` held, recomputed, moved and ran whole.

    Before backward, it covers the forward alone. It raises if there has been no step.

    | Field | Meaning |
    | --- | --- |
    | `peak_bytes` | The most that the step held, beyond the parameter gradients made by then, as the plan counts it |
    | `unsplit_bytes` | The same for the unsplit step |
    | `flops_ratio` | Its convolutions, matrix products and attention, as a multiple of the unsplit step's |
    | `spilled_bytes` | Bytes moved off the device and back, both directions added |
    | `whole` | The tensors that had to be made whole, largest first, each with `layer`, `line`, `bytes` and `why` |

    Args:
        model: The model, or its `Exact`.

    Returns:
        A report with those fields, which prints as a table.

    Examples:
        >>> model = nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)) for _ in range(9)))
        >>> with wb.exact(model, memory=0.5):
        ...     model(torch.randn(32, 8, 32, 32)).square().mean().backward()
        >>> report = wb.explain(model)
        >>> report.peak_bytes <= report.unsplit_bytes / 2, report.spilled_bytes
        (True, 0)
    """
    if not isinstance(model, nn.Module):
        raise BadValue(f"expected an nn.Module, not {type(model).__name__}.")
    found = next((ledger.latest[member] for member in ledger.members(model) if member in ledger.latest), None)
    summary = None if found is None else found.so_far() if found.is_open else found.summary
    if summary is None:
        raise WholebatchError(
            "this model has taken no step under wholebatch.exact or Exact. Take one, then explain it."
        )
    return Report(*summary)
