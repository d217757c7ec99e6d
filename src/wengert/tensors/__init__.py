"""The mutable `Tensor`, built on the immutable values and interpreters of the lower layers.

- A *cell* (`cell.py`) is the mutable state of a tensor. It holds one immutable value, and a write replaces that value.
- A *frame* (`frames.py`) is the context in which a thread reads and writes cells: the top level, or one run of a
  transform. `functionalization.py` turns the writes inside a transform into outputs.
- *History* (`history.py`) is the autograd graph that a frame records for `.backward()` and for tapes.

A parameter named `caller` is the name of the public function that the user called. It starts each error message.
"""
