"""A module or a folder for each op: its derivatives, fake kernel, vmap rule and standard form."""

from . import batch_norm, group_norm, lrn, relu  # noqa: F401  (they register their kernels)
from .standard import decompositions

__all__ = ["decompositions"]
