"""What an audit found, as data and as text."""

import textwrap
from collections import defaultdict
from dataclasses import dataclass

from wholebatch._errors import WholebatchError

_TITLES = {
    "recomputed": "a checkpoint's recomputation updated the running statistics",
    "repeated-update": "the running statistics were updated more than once in the step",
    "small-batch": "too few samples were normalised together",
    "ranks-differ": "the running statistics differ between ranks",
    "non-finite": "a value was inf or NaN",
}
_NONE_SEEN = "Call the model inside the block. Compiled and scripted code shows only a BatchNorm layer's updates."


@dataclass(frozen=True)
class Finding:
    layer: str  # its path
    kind: str
    evidence: str
    remedy: str


class Report:
    """What `audit` yields. It is filled in when the block ends."""

    def __init__(self) -> None:
        self._findings: list[Finding] | None = None
        self._layers, self._saw_any = 0, False
        self._unseen: list[str] = []

    @property
    def findings(self) -> list[Finding]:
        if self._findings is None:
            raise WholebatchError("this audit has not finished. Read its report after the `with` block has ended.")
        return self._findings

    @property
    def ok(self) -> bool:
        return not self.findings

    def __str__(self) -> str:
        if self._findings is None:
            return "wholebatch audit: not finished."
        kinds = defaultdict(list)
        for finding in self._findings:
            kinds[finding.kind].append(finding)
        verdict = f"{len(kinds)} {'fault' if len(kinds) == 1 else 'faults'}" if kinds else "no fault"
        paragraphs = [f"wholebatch audit: {verdict} in {_layers(self._layers)}."]
        if not (self._saw_any or kinds):
            paragraphs = [f"wholebatch audit: it saw no BatchNorm run, so it checked nothing.\n  {_NONE_SEEN}"]
        for kind, findings in kinds.items():
            first = findings[0]
            lines = [
                f"{kind}: {_TITLES[kind]}",
                f"{_layers(len(findings))}: {_some([finding.layer for finding in findings])}",
                f"In {first.layer!r}: {first.evidence}",
                *(f"Fix: {remedy}" for remedy in dict.fromkeys(finding.remedy for finding in findings)),
            ]
            paragraphs.append("\n  ".join(lines))
        if self._unseen:
            note = f"Compiled layers run no hooks, so only the updates were checked in {_some(self._unseen)}."
            paragraphs.append(textwrap.fill(note, 100))
        return "\n\n".join(paragraphs)

    __repr__ = __str__


def _layers(count: int) -> str:
    return f"{count} BatchNorm {'layer' if count == 1 else 'layers'}"


def _some(paths: list[str]) -> str:
    return ", ".join(map(repr, paths[:3])) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")
