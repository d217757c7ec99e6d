"""Sparse Jacobians: finding which entries can be nonzero, and computing them from a few jvps and vjps."""
