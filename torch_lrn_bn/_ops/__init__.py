"""One or two files for each op: its derivatives, fake kernel, vmap rule and standard form."""
