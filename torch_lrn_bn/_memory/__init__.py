"""`save_memory`: what saves an output that is cheap to compute gets a recipe for it instead."""

from .attached import SaveMemoryHook, attach, detach, is_attached
from .block import SavedMemory, is_saving, open_blocks, save_memory
from .hooks import note
from .offers import offer_recipe

__all__ = [
    "SaveMemoryHook",
    "SavedMemory",
    "attach",
    "detach",
    "is_attached",
    "is_saving",
    "note",
    "offer_recipe",
    "open_blocks",
    "save_memory",
]
