"""The fused LSTM, GRU and RNN kernels of cuDNN and oneDNN.

Each leaves a workspace for its backward, whose size and order only the kernel knows, so it cannot be cut into
micro-batches. The forward is given an empty one instead, and a backward that gets an empty one makes its own, by
running the forward again on its micro-batch.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from wholebatch._exact import rules
from wholebatch._exact.graph.calls import Summed
from wholebatch._exact.graph.layout import Split
from wholebatch._exact.record.lazy import is_split, mark_of, tensors_in
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.rules import costs
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import Operator

_aten = torch.ops.aten
_SEQUENCES = ("input", "output", "grad_output")
_REMADE = ("output", "hy_", "cy_")  # with the workspace
_STATES = ("hx", "cx", "grad_hy", "grad_cy", "hx_", "cx_", "cx_tmp", "hy_", "cy_")
_CUDNN = "input weight weight_stride0 weight_buf hx cx mode hidden_size proj_size num_layers batch_first dropout"


def _packed(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: x.contiguous() if key in _STATES + _SEQUENCES and x is not None else x for key, x in arguments.items()}


def _batch_axis(arguments: dict[str, Any]) -> int:
    """oneDNN takes one layer at a time, and always time first."""
    return 0 if "hx" in arguments and arguments["batch_first"] else 1


def _axes(step: rules.Step) -> tuple[Split, Split]:
    """Where sequences and states hold the samples."""
    outer = next((x.split.outer for _, x in step.tensors(*_SEQUENCES, *_STATES) if x.split), None)
    if outer is None:
        raise rules.Mixes
    cudnn = "hx" in step.arguments
    sequence, state = Split(_batch_axis(step.arguments), outer), Split(int(cudnn), outer)
    for position, x in step.tensors(*_SEQUENCES, *_STATES):
        step.need(position, x, sequence if position[0] in _SEQUENCES else state)
    return sequence, state


def _forward_rule(step: rules.Step) -> list[Any]:
    sequence, state = _axes(step)
    return [sequence, state, state]


def _backward_rule(step: rules.Step) -> list[Any]:
    step.dropped += _REMADE
    sequence, state = _axes(step)
    return [sequence, state, state, *[Summed()] * (len(step.results) - 3)]


def _cudnn_forward(**arguments: Any) -> Any:
    return _aten._cudnn_rnn(**_packed(arguments))[:3]


def _cudnn_backward(**arguments: Any) -> Any:
    arguments = _packed(arguments)
    given = {key: arguments[key] for key in (*_CUDNN.split(), "train", "bidirectional", "batch_sizes", "dropout_state")}
    flat = given["weight_buf"] if given["weight_buf"].numel() else None
    output, _, _, reserve, flat = _aten._cudnn_rnn(**given | {"weight_buf": flat})
    again = {"output": output, "reserve": reserve, "weight_buf": flat}
    *inputs, weights = _aten._cudnn_rnn_backward(**arguments | again)
    return *inputs, *weights


def _onednn_forward(**arguments: Any) -> Any:
    return _aten.mkldnn_rnn_layer(**_packed(arguments))[:3]


def _onednn_backward(**arguments: Any) -> Any:
    arguments = _packed(arguments)
    options = [
        "reverse",
        "batch_sizes",
        "mode",
        "hidden_size",
        "num_layers",
        "has_biases",
        "bidirectional",
        "batch_first",
        "train",
    ]
    with torch.enable_grad():  # or the kernel keeps no workspace
        output, hy, cy, workspace = _aten.mkldnn_rnn_layer(
            *list(arguments.values())[:7], *(arguments[key] for key in options)
        )
    again = {"output": output, "hy_": hy, "cy_": cy, "workspace": workspace}
    dx, *weights, dhx, dcx = _aten.mkldnn_rnn_layer_backward(**arguments | again)
    return dx, dhx, dcx, *(gradient.clone() for gradient in weights)  # the two biases share one


def _fresh(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.new_empty(x.shape)


def _cudnn_backward_shapes(input: Tensor, hx: Tensor, cx: Any, weight: Any, output_mask: Any, **_: Any) -> Any:
    inputs = [_fresh(x) if wanted else None for x, wanted in zip((input, hx, cx), output_mask, strict=False)]
    return *inputs, *map(_fresh, weight if output_mask[3] else ())


def _onednn_backward_shapes(**arguments: Any) -> Any:
    x, *weights, hx, cx = list(arguments.values())[:7]
    biases = [x.new_empty(len(weights[0]))] * 2
    return tuple(_fresh(like.float()) for like in (x, hx, cx, *weights[:2], *biases))


def _operator(name: str, target: Any, shapes: Any, rule: rules.Rule) -> Operator:
    return Operator(name, target, shapes, rule, (), has_flags=True)


_FORWARD = {
    "_cudnn_rnn": _operator("cudnn_rnn", _cudnn_forward, lambda **given: _cudnn_forward(**given), _forward_rule),
    "mkldnn_rnn_layer": _operator(
        "onednn_rnn", _onednn_forward, lambda **given: _onednn_forward(**given), _forward_rule
    ),
}
_CUDNN_BACKWARD = _operator("cudnn_rnn_backward", _cudnn_backward, _cudnn_backward_shapes, _backward_rule)
_ONEDNN_BACKWARD = _operator("onednn_rnn_backward", _onednn_backward, _onednn_backward_shapes, _backward_rule)


def _forward(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    # cuDNN's dropout between layers has a state of its own, and a packed sequence interleaves its samples.
    if arguments["batch_sizes"] or (arguments.get("dropout") and arguments["train"]):
        return NotImplemented
    x, cudnn = arguments["input"], operator.name == "_cudnn_rnn"
    start = recorder.start_at_layer("input", x, _batch_axis(arguments))
    results = recorder.defer(_FORWARD[operator.name], arguments, start)
    if results is NotImplemented:
        return results
    workspace, flat = torch.empty(0, dtype=torch.uint8, device=x.device), arguments.get("weight_buf")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(arguments.values())):
        recorder.scope.ledger.count_unmade(workspace, costs.reserve_of(arguments))
    return *results, workspace, *([x.new_empty(0) if flat is None else flat.detach()] if cudnn else [])


def _backward(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    cudnn = operator.name == "_cudnn_rnn_backward"
    if arguments["reserve" if cudnn else "workspace"].numel():
        return NotImplemented
    axis = _batch_axis(arguments)
    taken = tensors_in(item for key, item in arguments.items() if key not in _REMADE)
    split = any(is_split(mark_of(tensor)) for tensor in taken)
    start = None if split else Start(("input", None), arguments["input"].shape[axis], Split(axis))
    dx, dhx, dcx, *weights = recorder.call(_CUDNN_BACKWARD if cudnn else _ONEDNN_BACKWARD, arguments, start)
    return (dx, dhx, dcx, weights) if cudnn else (dx, *weights, dhx, dcx)


EXPANSIONS = {
    **dict.fromkeys(_FORWARD, _forward),
    **{f"{name}_backward": _backward for name in _FORWARD},
}
