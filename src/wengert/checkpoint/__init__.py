"""Saving tensors in safetensors files, and checkpoints of a whole training run."""
