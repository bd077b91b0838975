"""Writes the Triton source of a formula's kernel.

What does not change from tile to tile comes before the loop, and a sum's end after it. In outline, `relu(x * scale)`
with its moments is:

    def mul_relu_moments(in0, out0, in1, parts0, M, C, S, written):
        v1_spread = spread(tl.load(in1 + channels, inside), 0)
        for start in range(first, M, step):
            v0 = tl.load(in0 + offsets, exists)
            v2 = v0 * v1_spread
            v3 = tl.maximum(v2, 0.0)
            tl.store(out0 + offsets, v3, exists)
            ...                                     # Welford's update of each place in the tile, by v3
        end_moments(parts0 + ..., ...)

The arguments are a micro-batch's tensors, each gate's two strides, the constants, each sum's parts, and the sizes.
`written` is how many parts earlier micro-batches have left.
"""

from typing import NamedTuple

import torch

from wholebatch._kernels.formula import ACTIVATION, CHANNEL, GATE, MOMENTS, NUMBER, OPERATORS, PARTS, Formula, Term
from wholebatch._kernels.fused.operators import EXPRESSIONS, TYPES, narrowed, widened
from wholebatch._kernels.fused.tiling import FLAT, PART_ROWS, PLANAR, THREADS, Tile


class Source(NamedTuple):
    name: str
    text: str
    signature: dict[str, str]  # each argument's type
    aligned: tuple[int, ...]  # the arguments whose addresses must suit wide loads


def source_of(formula: Formula, tile: Tile, interpreted: bool) -> Source:
    writer = _Writer(formula, tile, interpreted)
    lines = writer.flat() if tile.layout == FLAT else writer.tiled()
    words = dict.fromkeys(term.name for term in (*formula.terms, *formula.sums) if term.inputs)
    name = "_".join(words)[:100] or "copy"  # which profilers show
    signature = _signature(formula, tile)
    dense = [f"in{index}" for index, term in enumerate(formula.terms) if term.name == ACTIVATION]
    dense += [f"out{index}" for index in range(len(formula.stored))]
    aligned = tuple(map(list(signature).index, dense)) if tile.vector > 1 else ()
    text = "\n".join([f"def {name}({', '.join(signature)}):", *_indented(lines), ""])
    return Source(name, text, signature, aligned)


def _signature(formula: Formula, tile: Tile) -> dict[str, str]:
    tensors: dict[str, str] = {}
    strides: dict[str, str] = {}
    constants: dict[str, str] = {}
    for index, term in enumerate(formula.terms):
        if term.name in (ACTIVATION, GATE):
            tensors[f"in{index}"] = f"*{TYPES[term.dtype]}"
        if term.name == GATE:
            strides |= {f"in{index}_n": "i64", f"in{index}_c": "i64"}
        elif term.name in (CHANNEL, MOMENTS):
            constants[f"in{index}"] = f"*{TYPES[term.dtype]}"
        elif term.name == NUMBER:
            constants[f"in{index}"] = "fp32"
        elif term.name == PARTS:
            constants |= {f"in{index}": "*fp32", f"in{index}_k": "i32"}
            constants |= {f"in{index}_sum_dy": "*fp32", f"in{index}_sum_dy_xhat": "*fp32"}
    results = {f"out{place}": f"*{TYPES[formula.terms[index].dtype]}" for place, index in enumerate(formula.stored)}
    parts = {f"parts{index}": "*fp32" for index in range(len(formula.sums))}
    sizes = dict.fromkeys("M" if tile.layout == FLAT else "MCS", "i64" if tile.long else "i32")
    return tensors | results | strides | constants | parts | sizes | {"written": "i32"}


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class _Writer:
    """Term `i` is the float32 variable `vi`, and `vi_own` is the same in its own dtype.

    A term is a whole tile, one value for each channel, or a single number, as the largest of its inputs is.
    """

    def __init__(self, formula: Formula, tile: Tile, interpreted: bool) -> None:
        self.terms, self.tile, self.interpreted = formula.terms, tile, interpreted
        # The dense axis is the tile's last, along which Triton lays neighbouring threads.
        self.axis = int(tile.layout == PLANAR)
        self.before: list[str] = []
        self.loop: list[str] = []
        self.after: list[str] = []
        self.varying: set[int | None] = set()
        self.per_channel: set[int | None] = set()
        for index, term in enumerate(formula.terms):
            if term.name in (ACTIVATION, GATE, "normalise", "input_gradient") or self.varying.intersection(term.inputs):
                self.varying.add(index)
            elif term.name in (CHANNEL, MOMENTS) or self.per_channel.intersection(term.inputs):
                self.per_channel.add(index)
            self._operator(index, term) if term.inputs else self._given(index, term)
        for place, index in enumerate(formula.stored):
            value = f"v{index}_own"
            if index not in self.varying:
                value = narrowed(self._in_loop(index), self.terms[index].dtype, interpreted)
            self.loop.append(f"tl.store(out{place} + offsets, {value}, exists)")
        for index, term in enumerate(formula.sums):
            at = f"parts{index} + part * {PART_ROWS[term.name]} * C + channels, C, inside, part < written"
            (self._sum_moments if term.name == "moments" else self._sum_gradients)(f"s{index}", term, at)

    def flat(self) -> list[str]:
        rows, vector = self.tile.rows, self.tile.vector
        lines = [
            *self.before,
            f"whole = M // {vector} * {vector}",
            f"offsets = tl.program_id(0).to(tl.int64) * {rows} + tl.arange(0, {rows})",
            "exists = offsets < whole",
            *self.loop,
        ]
        if vector == 1:
            return lines
        # Triton lets no variable change its shape inside an `if`, so every program passes through the tail, masked.
        tail = [f"offsets = whole + tl.arange(0, {vector})", "exists = (offsets < M) & (tl.program_id(0) == 0)"]
        return lines + tail + self.loop

    def tiled(self) -> list[str]:
        tile, planar = self.tile, self.tile.layout == PLANAR
        along, across = ("[None, :]", "[:, None]") if planar else ("[:, None]", "[None, :]")
        cast = ".to(tl.int64)" * tile.long
        shape = (tile.channels, tile.rows) if planar else (tile.rows, tile.channels)
        m, c, s = (tile.vector, 1, tile.vector) if planar else (1, tile.vector, 1)
        return [
            f"M, C, S = M{cast} * {m}, C{cast} * {c}, S{cast} * {s}",
            f"part = tl.program_id(1){cast}",
            f"first, step = part * {tile.rows}, tl.num_programs(1){cast} * {tile.rows}",
            f"channels = tl.program_id(0){cast} * {tile.channels} + tl.arange(0, {tile.channels})",
            f"columns = channels{across}",
            f"lanes, inside = tl.arange(0, {tile.rows}){along}, channels < C",
            f"zeros, tiles = tl.full({shape}, 0.0, tl.float32), tl.full((), 0, tl.int32)",
            *self.before,
            "for start in range(first, M, step):",
            "    rows = start + lanes",
            "    offsets = " + ("rows // S * C * S + rows % S + columns * S" if planar else "rows * C + columns"),
            "    exists = (rows < M) & (columns < C)",
            "    tiles += 1",
            *_indented(self.loop),
            *self.after,
        ]

    def _lines_of(self, index: int) -> list[str]:
        return self.loop if index in self.varying else self.before

    def _once(self, line: str) -> None:
        if line not in self.before:
            self.before.append(line)

    def _spread(self, value: str) -> str:
        """A per-channel variable, in the shape that meets a tile."""
        self._once(f"{value}_spread = spread({value}, {self.axis})")
        return f"{value}_spread"

    def _in_loop(self, index: int | None) -> str:
        return self._spread(f"v{index}") if index in self.per_channel else f"v{index}"

    def _given(self, index: int, term: Term) -> None:
        value, given, lines = f"v{index}", f"in{index}", self._lines_of(index)
        loads = {
            ACTIVATION: f"{given} + offsets, exists",
            GATE: f"{given} + rows // S * {given}_n + columns * {given}_c, exists",
            CHANNEL: f"{given} + channels, inside",
        }
        if term.name in loads:
            lines.append(f"{value}_own = tl.load({loads[term.name]})")
            lines.append(f"{value} = {widened(f'{value}_own', term.dtype, self.interpreted)}")
        elif term.name == NUMBER:
            lines.append(f"{value} = tl.cast({given}, tl.float32)")
        elif term.name == PARTS:
            added = f"add_gradient_parts({given}, {given}_k, channels, C, {4 * THREADS // self.tile.channels})"
            lines.append(f"{value}_sum_dy, {value}_sum_dy_xhat = {added}")
            for row in ("sum_dy", "sum_dy_xhat"):
                lines.append(f"tl.store({given}_{row} + channels, {value}_{row}, inside & (part == 0))")

    def _operator(self, index: int, term: Term) -> None:
        value, lines = f"v{index}", self._lines_of(index)
        if term.name == "normalise":
            result = self._normalise(value, *term.inputs)
        elif term.name == "input_gradient":
            result = self._input_gradient(value, *term.inputs)
        else:
            inputs = [self._in_loop(i) if index in self.varying else f"v{i}" for i in term.inputs]
            names = dict(zip(OPERATORS[term.name].split(), inputs, strict=True))
            if term.name == "threshold_backward":  # the one operator whose number ATen rounds to the tensor's dtype
                self._round(lines, f"{value}_edge", names["threshold"], self.terms[term.inputs[1] or 0].dtype)
                names["threshold"] = f"{value}_edge"
            *steps, result = (line.format_map(names | {"t": f"{value}_t"}) for line in EXPRESSIONS[term.name])
            lines += steps
        self._round(lines, value, result, term.dtype)

    def _round(self, lines: list[str], value: str, result: str, dtype: torch.dtype) -> None:
        lines.append(f"{value} = {result}")
        lines.append(f"{value}_own = {narrowed(value, dtype, self.interpreted)}")
        lines.append(f"{value} = {widened(f'{value}_own', dtype, self.interpreted)}")

    def _read(self, moments: int | None, eps: int | None) -> str:
        """The prefix of the variables that hold those moments."""
        m = f"m{moments}_{eps}"
        self._once(f"{m}_each, {m}_mean, {m}_rest, {m}_invstd = read_moments(in{moments}, channels, C, v{eps})")
        return m

    def _normalise(self, value: str, *inputs: int | None) -> str:
        x, moments, eps, weight, bias = inputs
        m = self._read(moments, eps)
        self.before += [
            f"{value}_scale = {m}_invstd" + (f" * v{weight}" if weight is not None else ""),
            f"{value}_offset = {'0.0' if bias is None else f'v{bias}'} - {m}_rest * {value}_scale",
        ]
        mean, scale, offset = map(self._spread, (f"{m}_mean", f"{value}_scale", f"{value}_offset"))
        return f"tl.fma({self._in_loop(x)} - {mean}, {scale}, {offset})"

    def _input_gradient(self, value: str, *inputs: int | None) -> str:
        dy, x, moments, eps, weight, sum_dy, sum_dy_xhat = inputs
        m = self._read(moments, eps)
        plain, products = f"v{sum_dy}", f"v{sum_dy_xhat}"
        if self.terms[sum_dy or 0].name == PARTS:
            plain, products = f"{plain}_sum_dy", f"{products}_sum_dy_xhat"
        self.before += [
            f"{value}_gain = {m}_invstd" + (f" * v{weight}" if weight is not None else ""),
            f"{value}_slope = {products} * {m}_each * {m}_invstd",
            f"{value}_offset = {plain} * {m}_each - {m}_rest * {value}_slope",
        ]
        mean, slope, offset, gain = map(
            self._spread, (f"{m}_mean", f"{value}_slope", f"{value}_offset", f"{value}_gain")
        )
        return f"({self._in_loop(dy)} - tl.fma({self._in_loop(x)} - {mean}, {slope}, {offset})) * {gain}"

    def _sum_moments(self, s: str, term: Term, at: str) -> None:
        """Each place in the tile runs Welford's update on its values less its first, so a huge mean costs no digits."""
        x, rows = self._in_loop(term.inputs[0]), self.tile.rows
        self.before.append(f"{s}_shifts, {s}_means, {s}_squares = zeros, zeros, zeros")
        self.loop += [
            f"{s}_shifts = tl.where(exists & (tiles == 1), {x}, {s}_shifts)",
            f"{s}_values = tl.where(exists, {x} - {s}_shifts, {s}_means)",
            f"{s}_apart = {s}_values - {s}_means",
            f"{s}_means = tl.fma({s}_apart, 1.0 / tiles.to(tl.float32), {s}_means)",
            f"{s}_squares = tl.fma({s}_apart, {s}_values - {s}_means, {s}_squares)",
        ]
        self.after += [
            f"last = tl.minimum(M - first - (tiles - 1) * step, {rows}).to(tl.int32)",  # the one tile that may be short
            f"count, counts = (tiles - 1) * {rows} + last, tl.where(lanes < last, tiles, tiles - 1).to(tl.float32)",
            f"end_moments({at}, count, counts, {s}_shifts, {s}_means, {s}_squares, {self.axis})",
        ]

    def _sum_gradients(self, s: str, term: Term, at: str) -> None:
        dy, x, moments, eps = term.inputs
        m = self._read(moments, eps)
        centred = f"{self._in_loop(x)} - {self._spread(f'{m}_mean')}"
        self.before.append(f"{s}_plain, {s}_products = zeros, zeros")
        self.loop += [
            f"{s}_dy = tl.where(exists, {self._in_loop(dy)}, 0.0)",
            f"{s}_plain += {s}_dy",
            f"{s}_products = tl.fma({s}_dy, tl.where(exists, {centred}, 0.0), {s}_products)",
        ]
        self.after.append(f"end_gradient_sums({at}, {s}_plain, {s}_products, {m}_rest, {m}_invstd, {self.axis})")
