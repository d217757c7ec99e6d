"""Tensors in files, and checkpoints of a whole training run."""
