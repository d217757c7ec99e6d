"""Sparse Jacobians: which entries can be other than zero, and how to get them from a few products."""
