"""Replacements for fairscale's, torchgpipe's and pytorchvideo's BatchNorm tools: only the import changes."""

from wholebatch.compat._deferred import DeferredBatchNorm, patch_deferred_batch_norm
from wholebatch.compat._naive_sync import NaiveSyncBatchNorm1d, NaiveSyncBatchNorm2d, NaiveSyncBatchNorm3d
from wholebatch.compat._patch import is_recomputing, patch_batchnorm

__all__ = [
    "DeferredBatchNorm",
    "NaiveSyncBatchNorm1d",
    "NaiveSyncBatchNorm2d",
    "NaiveSyncBatchNorm3d",
    "is_recomputing",
    "patch_batchnorm",
    "patch_deferred_batch_norm",
]
