"""What batch norm and group norm share: the add and the activation after them, and autograd.

A kind of norm is a `Norm`. It and a `Tail` make a `NormCall`, which layers and routes hand around.
"""
