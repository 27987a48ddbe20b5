"""What the synchronised layer needs from `torch.distributed`, besides its collectives."""
