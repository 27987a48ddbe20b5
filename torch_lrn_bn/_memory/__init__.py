"""`save_memory`: what saves an output that is cheap to compute gets a recipe for it instead."""

from .attached import SaveMemoryHook, attach, detach
from .block import SavedMemory, is_saving, open_blocks, other_hooks, save_memory, saving_block
from .hooks import note
from .offers import NO_GRADIENT, offer_recipe

__all__ = [
    "NO_GRADIENT",
    "SaveMemoryHook",
    "SavedMemory",
    "attach",
    "detach",
    "is_saving",
    "note",
    "offer_recipe",
    "open_blocks",
    "other_hooks",
    "save_memory",
    "saving_block",
]
