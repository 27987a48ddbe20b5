"""Local response normalization."""

from . import standard  # noqa: F401  (registers the standard forms)
from .op import LRNFunction, call_lrn
from .terms import options_of_torchs

__all__ = ["LRNFunction", "call_lrn", "options_of_torchs"]
