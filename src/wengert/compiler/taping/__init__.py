"""Reverse mode for a whole nest of loops and branches, in time and memory proportional to the work of its steps.

The forward nest pushes what the derivative rules need to *tapes*, and the backward nest pops it again, so no inner loop
runs twice. The cotangent of an array is one carry through all levels of the backward nest. A read of the array adds to
a window of that carry, and a write takes a window and clears it, so a step never handles a whole array needlessly.

- `expansion` is the pass that replaces each `LoopVJP`, with the loops from `nests` or with loops over whole steps.
- `blocks` analyzes the nest: which variables get cotangents, and which arrays are updated in place.
- `planning` decides for each value that a rule needs whether to push it, to recompute it, or to restore it by undoing
  the writes that followed.
- `forward` and `backward` trace the two nests.
"""
