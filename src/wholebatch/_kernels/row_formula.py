"""Pointwise operators that treat each row alone, as data. A row is a token's features, or one head's, or its logits.

Unlike a `Formula`, it may sum along a row, take slices of one and read tensors of any strides. RMSNorm in bfloat16 is

    0 load    1 square(0)    2 mean(1)    3 number (eps)    4 add(2, 3)    5 rsqrt(4)    6 mul(0, 5)    7 cast(6)

Each term is computed in float32 and rounded to its own dtype. The number of rows and their width are the kernel's
arguments, so one compiled kernel serves sequences of any length.
"""

from typing import NamedTuple

import torch

LOAD, NUMBER, CONSTANT = "load", "number", "constant"
# Beside `formula.OPERATORS`. A condition holds where it is not zero.
OPERATORS = {"rsqrt": "self", "sqrt": "self", "exp": "self", "log": "self", "where": "condition self other"}
# Each gives one number for the row. `exponentials` is Σ exp(x − max x), and `peak` of that term is the max.
REDUCTIONS = "sum", "mean", "exponentials"
# The other terms:
#   slice(x)          the term's width of x, from the column `setting`
#   pad(x)            x at the column `setting`, among zeros
#   cat(x, y)
#   label(load, x)    one of the columns that x has, or none if it is `setting`
#   pick(x, label)    that column of x, or 0
#   hot(label)        1 in that column
#   counted(label)    1 if there is one
#   kept(row, column, edge)   1 where dropout keeps a value: see `kept`

DENSE = -1  # in place of a depth: the rows lie end to end
FULL = 0  # in place of a width: that of the widest term
VECTOR = 8  # values in one load, if every row begins at a multiple of it
WIDEST_HELD = 8192  # values of a row that fit in a program's registers. A wider one is read again for each reduction
DROPOUT_BITS = 24  # of a key, that decide. So many are exact in float32
_MOST_PARTS, _ROWS_IN_A_PART = 128, 32  # about one part for each multiprocessor


class Term(NamedTuple):
    name: str
    inputs: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    width: int = 1  # a term of width 1 is broadcast along the row
    setting: float = 0  # a load's depth, a constant's value, or as above


class RowFormula(NamedTuple):
    terms: tuple[Term, ...]
    stored: tuple[tuple[int, int], ...]  # the terms that are written to memory, each with its depth
    totals: tuple[int, ...]  # those that are summed over all rows of all micro-batches
    constants: frozenset[int]  # the loads and numbers that are the same for every micro-batch
    vector: int

    @property
    def reduces(self) -> bool:
        return any(term.name in REDUCTIONS for term in self.terms)


class Walk(NamedTuple):
    """Where a tensor's rows begin. Its depth is the number of `axes`, each a size and a stride, the outermost first."""

    offset: int
    axes: tuple[tuple[int, int], ...]


def parts_for(rows: int) -> int:
    """How many float32 rows each total is kept in, so that no two programs add to the same."""
    return min(-(-rows // _ROWS_IN_A_PART), _MOST_PARTS)


def edge_for(p: float) -> int:
    """Below which a signed number of `DROPOUT_BITS` falls with that probability."""
    return round((p - 0.5) * (1 << DROPOUT_BITS))


def kept(rows: torch.Tensor, columns: torch.Tensor, edge: int) -> torch.Tensor:
    """Dropout's mask, from 64-bit keys. Their product wraps round."""
    return rows * columns >= min(edge << (64 - DROPOUT_BITS), 2**63 - 1)
