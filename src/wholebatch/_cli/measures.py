"""How far one model's gradients and running statistics are from another's."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from wholebatch._batchnorm.models import batch_norms


def flat(tensors: Iterable[Tensor | None]) -> Tensor:
    return torch.cat([torch.empty(0), *(t.detach().flatten().cpu() for t in tensors if t is not None)]).double()


def gradients(model: nn.Module) -> Tensor:
    return flat(torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())


def statistics(model: nn.Module) -> Tensor:
    return flat(buffer for _, layer in batch_norms(model) for buffer in (layer.running_mean, layer.running_var))


def cosine(actual: Tensor, expected: Tensor) -> float:
    return float(actual @ expected / (actual.norm() * expected.norm()))


def distance(actual: Tensor, expected: Tensor) -> float:
    """Relative to the size of `expected`."""
    return float((actual - expected).norm() / expected.norm())
