"""The class that each kind of BatchNorm becomes, and how such generated classes are pickled."""

import functools
from typing import Any, cast

from torch import Tensor, nn

from wholebatch._batchnorm.layer import BatchNorm1d, BatchNorm2d, BatchNorm3d, Layer
from wholebatch._torch.internals import StockBatchNorm

_PUBLIC: dict[type, type] = {nn.BatchNorm1d: BatchNorm1d, nn.BatchNorm2d: BatchNorm2d, nn.BatchNorm3d: BatchNorm3d}

# For each converted class: the class that it came from, and the mixin on top, if any.
_recipes: dict[type, tuple[type, Any]] = {ours: (stock, None) for stock, ours in _PUBLIC.items()}


def _normalise_drop_act(self: Any, x: Tensor) -> Any:
    return self.act(self.drop(Layer.forward(self, x)))


def _without_process_group(self: Any) -> dict[str, Any]:
    return {**nn.Module.__getstate__(self), "process_group": None}  # the tracker knows how to copy it


def _with_process_group(self: Any, state: dict[str, Any]) -> None:
    nn.Module.__setstate__(self, state)
    if not isinstance(self._wholebatch.settings.group, int | str):
        self.process_group = self._wholebatch.settings.group


def replacements(cls: type) -> dict[str, Any] | None:
    """The methods to replace, for a class whose own `forward` is a known copy of the stock one."""
    if cls is nn.SyncBatchNorm:
        return {"forward": Layer.forward, "__getstate__": _without_process_group, "__setstate__": _with_process_group}
    if cls.__name__ == "BatchNormAct2d" and cls.__module__.startswith("timm."):
        return {"forward": _normalise_drop_act}
    return None


def _reduce(self: Any, protocol: int) -> tuple[Any, ...]:
    recipe = _recipes.get(type(self))
    reduced: Any = object.__reduce_ex__(self, max(protocol, 2))
    return (blank, recipe, *reduced[2:]) if recipe and reduced[0].__name__ == "__newobj__" else tuple(reduced)


def _generate(bases: tuple[type, ...], recipe: tuple[type, Any], members: dict[str, Any]) -> type:
    stock, mixin = recipe
    if (becomes := getattr(stock, "cls_to_become", None)) is not None:  # a lazy layer changes class at its first call
        members = {**members, "cls_to_become": converted(becomes, mixin)}
    # The name stays: MONAI, for one, finds normalisation layers by it.
    cls = type(stock.__name__, bases, {"__module__": __name__, "__reduce_ex__": _reduce, **members})
    _recipes[cls] = recipe
    return cls


@functools.cache
def converted(stock: Any, mixin: Any, /) -> type:
    """`stock` with our layer beneath it, and `mixin` above. For a module that is no layer, `mixin` wraps `forward`."""
    if not issubclass(stock, StockBatchNorm):
        return _generate((stock,), (stock, mixin), {"forward": mixin(stock.forward)})
    if mixin is not None:
        return stock if issubclass(stock, mixin) else _generate((mixin, converted(stock, None)), (stock, mixin), {})
    if issubclass(stock, Layer) or stock in _PUBLIC:
        return _PUBLIC.get(stock, stock)
    known = next((base for base in stock.__mro__[1:] if base in _PUBLIC or replacements(base)), None)
    beneath = Layer if known is None else converted(cast(Any, known), None)
    return _generate(
        (beneath,) if stock is StockBatchNorm else (stock, beneath), (stock, None), replacements(stock) or {}
    )


def recipe_of(cls: type) -> tuple[type, Any]:
    """The arguments to `converted` that give `cls`. A class that was never converted stands for itself."""
    return _recipes.get(cls, (cls, None))


def blank(stock: type, mixin: Any) -> object:
    """An empty instance for pickle to fill."""
    return object.__new__(converted(stock, mixin))
