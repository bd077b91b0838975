"""For each operator: where the batch axis of its inputs goes, or that it mixes samples.

A rule must `need` every argument that carries samples. One that it passes over is taken to be mixed, and an operator
with no rule is refused, so a gap here can cost a refusal but never a wrong number.
"""

from wholebatch._exact.graph import Op
from wholebatch._exact.rules import along, layers, shapes
from wholebatch._exact.rules.elementwise import pointwise
from wholebatch._exact.rules.step import RULES, Mixes, Rule, Step

__all__ = ["Mixes", "Step", "along", "find", "pointwise", "shapes"]  # importing a family registers its rules


def find(op: Op) -> Rule | None:
    if op.name.startswith("_scaled_dot_product_"):
        return layers.attention
    return RULES.get(op.name) or (pointwise if op.pointwise else None)
