"""Solvers whose results are differentiable."""
