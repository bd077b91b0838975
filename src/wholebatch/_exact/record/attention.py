"""Fused attention with dropout.

The kernels draw only from the default generator, so that is set to the micro-batch's state while they run.
FlashAttention and the memory-efficient kernel read each sample's numbers from its own place in the generator's stream.
A micro-batch that starts there draws just what stock would. cuDNN's order is unknown, so there each sample draws alone.

A kernel returns the state that it used, for its backward. There is no place for one for each micro-batch, so backward
runs the forward again.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from wholebatch._errors import WholebatchError
from wholebatch._exact import rules
from wholebatch._exact.graph.calls import Call
from wholebatch._exact.graph.layout import Split
from wholebatch._exact.record import draws, starts
from wholebatch._exact.record.lazy import is_split, mark_of, tensors_in
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import Operator, known_operator
from wholebatch._kernels import trust
from wholebatch._torch import dispatch, generators, storage

_DRAWN = "_wholebatch_drawn"  # on the storage of backward's seed: the real one, the samples, and how they drew
_THREADS_OF_A_WARP = 32
_KERNELS = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]
_RESULTS = "out", "logsumexp", "cum_seq_q", "cum_seq_k", "max_q", "max_k", "philox_seed", "philox_offset"


def _results_of(kernel: str) -> tuple[str, ...]:
    """By the names that its backward gives them."""
    return _RESULTS[:2] + _RESULTS[6:] if "efficient" in kernel else _RESULTS


def _skip_of(kernel: Operator, query: Sequence[int], key: Sequence[int]) -> int:
    """How far a sample moves the generator on, from the shapes of those two. 0 if its place cannot be gone to."""
    (samples, heads, rows, _), columns = query, key[2]
    skip = heads * _THREADS_OF_A_WARP if "flash" in kernel.name else heads * rows * columns
    # The generator's offset is a multiple of 4, and the kernels work theirs out in 32 bits.
    return skip if "cudnn" not in kernel.name and not skip % 4 and samples * skip < 2**31 else 0


@functools.cache
def _draws_in_order(kernel: Operator, device: torch.device, dtype: torch.dtype) -> bool:
    """Tries on this device whether `_skip_of` is right. Another mask would move the output by about 1."""
    x = torch.ones(3, 2, 40, 16, dtype=dtype, device=device)
    value, skip = torch.arange(40.0, device=device).cos().view(40, 1).to(dtype) * x, _skip_of(kernel, x.shape, x.shape)
    settings = {"attn_bias": None, "compute_log_sumexp": True, "dropout_p": 0.9}
    given = {key: item for key, item in settings.items() if key in kernel.arguments}
    found, default = [], generators.default_on(device)
    with suppress(RuntimeError), trust.free_to_wait():
        for first in (0, 1):
            with generators.as_the_default(generators.go_to(generators.private_on(device), first * skip), device):
                found.append(
                    kernel.target(query=x[first:], key=x[first:], value=value[first:], **given)[0][1 - first :]
                )
                if generators.place_of(default) != len(x) * skip:
                    return False
        return not ((found[0] - found[1]).abs() > 0.01).any()
    return False


def _with_skips(rule: rules.Rule, kernel: Operator) -> rules.Rule:
    def skipping(step: rules.Step) -> Any:
        placed, query = rule(step), step["query"]
        if step.needs.get(("query", None)) != Split(0):  # a micro-batch would not be one run of samples
            raise rules.Mixes
        step.skips = _skip_of(kernel, query.shape, step["key"].shape) * query.shape[0] // step.batch
        return placed

    return skipping


@functools.cache
def _forward_of(kernel: Operator, skips: bool) -> Operator:
    def run(generator: torch.Generator | None = None, **arguments: Any) -> Any:
        with generators.as_the_default(generator, arguments["query"].device):
            return kernel.target(**arguments)

    rule = rules.attention.forward_with_dropout
    return dataclasses.replace(kernel, target=run, random=True, rule=_with_skips(rule, kernel) if skips else rule)


@functools.cache
def _backward_of(kernel: Operator, skips: bool) -> Operator:
    forward = known_operator(getattr(torch.ops.aten, kernel.name.removesuffix("_backward")).default)
    names = _results_of(forward.name)

    def run(generator: torch.Generator, **arguments: Any) -> Any:
        given = {"compute_log_sumexp": True, **arguments}
        with generators.as_the_default(generator, arguments["query"].device):
            again = forward.target(**{key: given[key] for key in forward.arguments if key in given})
        return kernel.target(**arguments | dict(zip(names, again, strict=False)))

    def rule(step: rules.Step) -> Any:
        step.dropped += names
        return rules.attention.backward_with_dropout(step)

    return dataclasses.replace(kernel, target=run, random=True, rule=_with_skips(rule, kernel) if skips else rule)


def _start_of(call: Call) -> Start:
    """Which rows make each sample. Each draws by its number, so backward must take the same."""
    (query,) = (read for read in call.reads if read.position[0] == "query")
    return Start(query.position, call.batch, query.split or Split(0))


def _as_stock_does(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    query, generator = arguments["query"], generators.default_on(arguments["query"].device)
    skip = generators.counts(generator) and _skip_of(operator, query.shape, arguments["key"].shape)
    if not (skip and starts.is_allowed(query.device)):
        return NotImplemented
    key = draws.begin(recorder, _forward_of(operator, False), tensors_in(arguments.values()), query.device)
    if any(draws.recalled(recorder, key)) or not dispatch.under(
        None, _draws_in_order, operator, query.device, query.dtype
    ):
        return NotImplemented
    recorder.pending.again(_take_its_place, recorder, generator)
    if (results := recorder.defer(_forward_of(operator, True), arguments)) is not NotImplemented:
        draws.remember(recorder, None)
        recorder.pending.again(_move_on, recorder, generator, len(query) * skip)
    return results


def _take_its_place(recorder: Recording, generator: torch.Generator) -> None:
    recorder.pending.seed = generators.place_of(generator)


def _move_on(recorder: Recording, generator: torch.Generator, skip: int) -> None:
    generators.go_to(generator, recorder.pending.seed + skip)


def _mark_drawn(recorder: Recording, seed: Tensor, *how: Any) -> None:
    setattr(storage.storage_of(seed), _DRAWN, (recorder.pending.seed, *how))


def _forward(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    inputs = [arguments[key] for key in ("query", "key", "value")]
    if not (arguments.get("dropout_p") and inputs[0].device.type in ("cuda", "cpu")):
        return NotImplemented
    if not any(is_split(mark_of(x)) for x in inputs):
        return NotImplemented
    if (results := _as_stock_does(recorder, operator, arguments)) is NotImplemented:
        if recorder.scope.options.budget is None:
            return results
        results = draws.draw(recorder, _forward_of(operator, False), arguments)
    if is_split(mark := mark_of(results[0])):
        seed, binding = results[_results_of(operator.name).index("philox_seed")], mark.value.maker
        recorder.pending.again(_mark_drawn, recorder, seed, _start_of(binding.call), bool(binding.call.skips))
    return results


def _backward(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    seed: Tensor | None = arguments["philox_seed"]
    if seed is None or (drawn := getattr(storage.storage_of(seed), _DRAWN, None)) is None:
        return NotImplemented
    recorder.pending.seed, start, skips = drawn  # it may be launched as it is recorded
    again = _backward_of(operator, skips)
    if (results := recorder.defer(again, arguments, start)) is NotImplemented:  # a gradient is split some other way
        recorder.pending.read(tensors_in(arguments.values()), f"`{operator.name}` needs all of it")
        results = recorder.defer(again, arguments, start)
    binding = None if results is NotImplemented else mark_of(results[0]).value.maker
    if binding is None or _start_of(binding.call) != start:
        raise WholebatchError(
            f"attention with dropout {recorder.scope.place()} cannot draw as it did, for {start.batch} samples. "
            "Call backward before the next forward, or use torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
        )
    return results


def draws_nothing(operator: Operator, arguments: dict[str, Any]) -> bool:
    return operator.name in EXPANSIONS and not arguments.get("dropout_p")


EXPANSIONS = {**dict.fromkeys(_KERNELS, _forward), **{f"{name}_backward": _backward for name in _KERNELS}}
