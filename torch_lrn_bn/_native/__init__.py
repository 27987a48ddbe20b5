"""Loads the native libraries, which define the ops."""

from . import cpu, cuda  # noqa: F401
