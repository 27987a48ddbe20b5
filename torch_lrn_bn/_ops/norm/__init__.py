"""What the kinds of norm share: the add and the activation after them, and autograd."""
