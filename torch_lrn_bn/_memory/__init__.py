"""`save_memory`: what saves an output that is cheap to compute gets a recipe for it instead."""
