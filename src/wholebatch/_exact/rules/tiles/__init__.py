"""Rules for operators that read neighbouring rows, so that one image or volume can be cut into tiles.

A tile is a range of rows: the first spatial axis, where other micro-batches have samples. What treats each position
alone needs nothing more than its usual rule. Each rule here says which rows of its inputs a tile of its result reads,
and how to compute just that tile. See `tile`.
"""

from wholebatch._exact.rules.tiles import convolutions, pooling, resampling, rows
from wholebatch._exact.rules.tiles.tile import FEWEST_ROWS, RULES, row_axis

# Importing a family registers its rules.
__all__ = ["FEWEST_ROWS", "RULES", "convolutions", "pooling", "resampling", "row_axis", "rows"]
