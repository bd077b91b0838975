"""Fused attention with dropout, one sample at a time.

The kernels draw only from the default generator, so that is set to each sample's own state while they run. Each returns
the state that it used, for its backward. There is no place for one for each sample, so backward runs the forward again.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from wholebatch._errors import WholebatchError
from wholebatch._exact import rules
from wholebatch._exact.graph.calls import Call
from wholebatch._exact.graph.layout import Split
from wholebatch._exact.record import draws
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.record.standins import is_split, mark_of, tensors_in
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import Operator, known_operator
from wholebatch._torch import storage

_DRAWN = "_wholebatch_drawn"  # on the storage of the seed that backward is given: the real one, and the samples
_KERNELS = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]
_RESULTS = "out", "logsumexp", "cum_seq_q", "cum_seq_k", "max_q", "max_k", "philox_seed", "philox_offset"


def _results_of(kernel: str) -> tuple[str, ...]:
    """By the names that its backward gives them."""
    return _RESULTS[:2] + _RESULTS[6:] if "efficient" in kernel else _RESULTS


@contextmanager
def _drawing_from(generator: torch.Generator | None) -> Iterator[None]:
    if generator is None:
        yield
        return
    device = generator.device
    default = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    before = default.get_state()
    try:
        default.set_state(generator.get_state())
        yield
    finally:
        default.set_state(before)


@functools.cache
def _forward_of(kernel: Operator) -> Operator:
    def run(generator: torch.Generator | None = None, **arguments: Any) -> Any:
        with _drawing_from(generator):
            return kernel.target(**arguments)

    return dataclasses.replace(kernel, target=run, random=True, rule=rules.attention.forward_with_dropout)


@functools.cache
def _backward_of(kernel: Operator) -> Operator:
    forward = known_operator(getattr(torch.ops.aten, kernel.name.removesuffix("_backward")).default)
    names = _results_of(forward.name)

    def run(generator: torch.Generator, **arguments: Any) -> Any:
        given = {"compute_log_sumexp": True, **arguments}
        with _drawing_from(generator):
            again = forward.target(**{key: given[key] for key in forward.arguments if key in given})
        return kernel.target(**arguments | dict(zip(names, again, strict=False)))

    def rule(step: rules.Step) -> Any:
        step.dropped += names
        return rules.attention.backward_with_dropout(step)

    return dataclasses.replace(kernel, target=run, random=True, rule=rule)


def _start_of(call: Call) -> Start:
    """Which rows make each sample. Each draws by its number, so backward must take the same."""
    (query,) = (read for read in call.reads if read.position[0] == "query")
    return Start(query.position, call.batch, query.split or Split(0))


def _forward(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    inputs = [arguments[key] for key in ("query", "key", "value")]
    if not (arguments.get("dropout_p") and recorder.scope.options.budget and inputs[0].device.type in ("cuda", "cpu")):
        return NotImplemented
    if not any(is_split(mark_of(x)) for x in inputs):
        return NotImplemented
    results = draws.draw(recorder, _forward_of(operator), arguments)
    if is_split(mark := mark_of(results[0])):
        seed, binding = results[_results_of(operator.name).index("philox_seed")], mark.value.maker
        setattr(storage.storage_of(seed), _DRAWN, (binding.seed, _start_of(binding.call)))
    return results


def _backward(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    seed: Tensor | None = arguments["philox_seed"]
    if seed is None or (drawn := getattr(storage.storage_of(seed), _DRAWN, None)) is None:
        return NotImplemented
    again, (recorder.pending.seed, start) = _backward_of(operator), drawn  # it may be launched as it is recorded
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


EXPANSIONS = {**dict.fromkeys(_KERNELS, _forward), **{f"{name}_backward": _backward for name in _KERNELS}}
