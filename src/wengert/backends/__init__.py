"""Renderers of kernels, and their runtimes."""
