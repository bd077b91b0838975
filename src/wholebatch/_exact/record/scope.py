"""Whose work is split. It is read from the call stack, since hooks would show in the model's copies and pickles."""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch._exact.graph.layout import Split
from wholebatch._exact.plan.budget import Options
from wholebatch._exact.record.trace import Trace
from wholebatch._exact.rules.tiles import FEWEST_ROWS, row_axis
from wholebatch._exact.run.ledger import Ledger
from wholebatch._torch import dispatch, internals, nodes, regions, storage
from wholebatch._torch.trees import tensors_of

_PACKAGE = str(Path(__file__).parents[2])
_LARGE = 16 * 2**20  # bytes. A smaller tensor will not decide whether a step fits on any GPU
_MOST_BATCHES = 8  # a detector splits by image and by region, and the number of regions changes at every step
_MOST_SUMS = 8
_MINOR, _PINNED = 1 / 4, 2  # of the largest activation, for one whole tensor and for all
_OTHER_LEAVES = 16  # that are no parameters of the model: inputs, and a loss's own
_warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            yield frame
        frame = frame.f_back


def running_locals(*, through_functions: bool = False) -> dict[str, Any]:
    """Those of the innermost method of a module. There are none within an autograd.Function, which may be in C++."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if not code.co_filename.startswith(_PACKAGE) and code.co_argcount and code.co_varnames[0] in ("self", "ctx"):
            found = frame.f_locals
            if isinstance(found.get("self"), nn.Module):
                return found
            if nodes.is_custom(found.get("ctx")) and not through_functions:
                break
        frame = frame.f_back
    return {}


def running_module() -> nn.Module | None:
    return running_locals().get("self")


def with_the_wrapped(modules: list[nn.Module]) -> list[nn.Module]:
    """An `Exact` has its module's children, and not the module."""
    for module in modules:
        if type(module).__module__ == "wholebatch" and "module" in vars(module):
            modules.append(module.module)  # type: ignore[arg-type]
    return modules


class Scope:
    """One outermost block. Autograd's graph holds this until backward, so it must hold no model or tensor."""

    def __init__(self, options: Options, ledger: Ledger) -> None:
        self.options, self.grain, self.ledger = options, options.grain, ledger
        self.unsplit = False  # the step is expected to fit, and is only being counted
        self.expect(fits=False)
        self.models: list[weakref.ref[nn.Module]] = []
        self.disown_older_nodes()
        self.trace = Trace(self.floor + 1)
        self.batches: dict[int, None] = {}  # the latest numbers of samples at which splitting started
        self.summed: dict[torch.Size, tuple[int, Split]] = {}  # how the latest to be summed were split, by their shapes
        self.images: dict[tuple[int, ...], None] = {}  # in a step that is tiled, the spatial sizes of its activations
        self.largest_image = self.pinned = 0  # bytes
        self.buffers: list[weakref.ref[Any]] = []  # behind the lazy tensors
        self.draws: dict[Any, Any] = {}  # how each state of a generator was drawn from
        self.is_in_a_checkpoint = any(regions.position())
        self.strays: list[Any] = []  # of this step: see `order.Strays`
        self.synchronised = False
        self.crosses_streams = False  # or devices
        self._members: dict[int, tuple[weakref.ref[nn.Module], bool]] = {}  # whether each is the model's
        self.first_layer, self.calls = 0, 0  # its id, and how often it has been called again
        self.call: object = None  # stands for the outermost call of the model that is running, under a budget
        self._latest: object = None  # the same, when the first layer was last called

    def disown_older_nodes(self) -> None:
        self.floor: int = dispatch.under(None, nodes.unused_priorities).start  # of this block's autograd nodes
        self.spare = range(0)  # priorities for those that write `.grad`: see `order`

    def renumber(self, node: Any) -> None:
        for strays in self.strays:
            strays.renumber(node)

    def add(self, model: nn.Module) -> None:
        self.models.append(weakref.ref(model))
        self._members.clear()

    def discard(self, model: nn.Module) -> None:
        self.models.remove(weakref.ref(model))
        self._members.clear()

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        for reference in self.models:
            if (model := reference()) is not None:
                for path, module in model.named_modules():
                    yield path, module
                    while type(module).__module__ == "wholebatch" and "module" in vars(module):  # an `Exact`
                        module = module.module
                        yield path, module

    def owns(self, module: nn.Module | None) -> bool:
        if module is None:
            return False
        if (known := self._members.get(id(module))) is None or known[0]() is not module:
            # It may have been added since the block opened.
            self._members[id(module)] = weakref.ref(module), False
            self._members.update({id(member): (weakref.ref(member), True) for member in self.members()})
        return self._members[id(module)][1]

    def members(self) -> list[nn.Module]:
        models = [model for reference in self.models if (model := reference()) is not None]
        return with_the_wrapped(internals.modules_of(models))

    def path_of(self, module: nn.Module) -> str:
        return next((path for path, member in self.modules() if member is module), "")

    def is_in_forward(self) -> bool:
        """Whether the `forward` of one of the model's modules is running."""
        frames = (frame for frame in _frames() if frame.f_code.co_name == "forward" and frame.f_code.co_argcount)
        found = (frame.f_locals.get(frame.f_code.co_varnames[0]) for frame in frames)
        modules = [module for module in found if isinstance(module, nn.Module)]
        is_a_model = any(reference() is module for reference in self.models for module in modules[-1:])
        return is_a_model or any(map(self.owns, modules))  # which has to list all their modules

    def arguments(self) -> list[Tensor]:
        """The tensors that the outermost call of the model's modules has been given."""
        outermost = [given for module, given in internals.calls() if self.owns(module)][-1:]
        return [x for x in tensors_of(outermost) if storage.is_strided(x) and x.dim()]

    def expect(self, *, fits: bool) -> None:
        budget = self.options.budget
        self.unsplit = fits or (budget is not None and budget.share == 1 and self.options.microbatch is None)

    def open_step(self, device: torch.device) -> None:
        models = [model for reference in self.models if (model := reference()) is not None]
        if not self.ledger.awaits_backward:
            self.strays, self.pinned = [], 0
        self.ledger.open(models, self.options.budget, device)
        if len(self.spare) < self.ledger.learners and not torch.is_inference_mode_enabled():
            with dispatch.without_torch_function():
                self.spare = nodes.unused_priorities(self.ledger.learners + _OTHER_LEAVES)

    def note_batch(self, batch: int) -> None:
        self.batches = dict.fromkeys([*self.batches, batch][-_MOST_BATCHES:])

    def note_sum(self, summed: tuple[torch.Size, tuple[int, Split]]) -> None:
        self.summed.update([summed])
        if len(self.summed) > _MOST_SUMS:
            del self.summed[next(iter(self.summed))]

    def note_image(self, *images: Tensor) -> None:
        for x in (x for x in images if x.dim() > 2 and x.shape[row_axis(x.shape)] >= FEWEST_ROWS):
            self.images[tuple(x.shape[2:])], self.largest_image = None, max(self.largest_image, x.nbytes)

    def is_minor(self, nbytes: int) -> bool:
        """Whether so much may be whole, in a step that is tiled."""
        return nbytes <= _MINOR * self.largest_image

    def may_pin(self, nbytes: int) -> bool:
        """The same for one of many, such as each attention block's result. If so, it is counted."""
        fits = self.is_minor(nbytes) and self.pinned + nbytes <= _PINNED * self.largest_image
        self.pinned += nbytes * fits
        return fits

    def started(self, module: nn.Module) -> int:
        """Notes where splitting may start. Returns how often the model has been called again since `settled`."""
        if not self.first_layer:
            self.first_layer = id(module)
        elif self.first_layer == id(module) and not (self.call is self._latest is not None and torch.is_grad_enabled()):
            self.calls += 1  # and not merely its first layer, as a loop over time calls a cell
        if self.first_layer == id(module):
            self.note_first_call()
        return self.calls

    def note_first_call(self) -> None:
        self._latest = self.call

    def settled(self) -> None:
        self.first_layer, self.calls = 0, 0

    def note_whole(self, nbytes: int, why: str) -> None:
        """Split tensors of that size are about to be made whole."""
        frame: Any = next((f for f in _frames() if f.f_globals.get("__name__", "").partition(".")[0] != "torch"), None)
        file, line = (frame.f_code.co_filename, frame.f_lineno) if frame else (__file__, 0)
        where, module = f"{Path(file).name}:{line}", running_locals(through_functions=True).get("self")
        outside = "(outside the model)" if nodes.running() is None else f"({nodes.running().name()})"
        key = self.path_of(module) if self.owns(module) else outside, where, why  # type: ignore[arg-type]
        self.ledger.whole[key] = max(self.ledger.whole.get(key, 0), nbytes)
        model = next((reference() for reference in self.models), None)
        if nbytes < _LARGE or self.options.budget is not None or model is None or model in _warned:
            return
        _warned.add(model)
        message = (
            f"a tensor of {nbytes / 2**20:,.0f} MiB is held for the whole batch {self.place()}, at {where}, because "
            f"{why}. The results are right, but this memory grows with the batch."
        )
        warnings.warn_explicit(message, UserWarning, file, line)

    def place(self) -> str:
        module = running_locals(through_functions=True).get("self")
        if module is not None and self.owns(module):
            return f"in {_title(self.path_of(module), module)}"
        return "outside the model" if nodes.running() is None else f"in the backward pass ({nodes.running().name()})"

    def name(self, parameters: Sequence[int]) -> str:
        """The layer that has the first of these parameters, given by their ids."""
        layers = {id(p): _title(path, m) for path, m in self.modules() for p in m.parameters(recurse=False)}
        return next((layers[parameter] for parameter in parameters if parameter in layers), "the model's largest layer")


def _title(path: str | None, module: nn.Module) -> str:
    return f"{f'layer {path!r}' if path else 'the model'} ({type(module).__name__})"
