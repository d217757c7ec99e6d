"""Errors that say what to write in place of a name or a call from PyTorch, TensorFlow, Keras, JAX or NumPy.

Working code never loads this package. The hooks that lead here are in `utils/habit_hooks.py`.
"""
