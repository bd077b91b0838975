"""For each operator: where its results hold the samples, or that it sums over them, or that it mixes them.

A rule must `need` every argument that carries samples. One that it passes over is taken to be mixed, and an operator
that mixes samples or has no rule runs whole. So a gap here can cost memory, but never a wrong number. Views need no
rule: see `graph.layout`.
"""

from wholebatch._exact.rules import along, attention, chance, indexing, layers, losses, making, shapes
from wholebatch._exact.rules.elementwise import pointwise
from wholebatch._exact.rules.step import RULES, UNUSED, Mixes, Operand, Rule, Step

# Importing a family registers its rules.
__all__ = [
    "RULES", "UNUSED", "Mixes", "Operand", "Rule", "Step", "along", "attention", "chance", "indexing", "layers",
    "losses", "making", "pointwise", "shapes",
]  # fmt: skip
