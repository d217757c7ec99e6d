"""Reverse mode for a whole nest of loops and branches, in time and memory proportional to the work of its steps.

A *nest* is a loop with all the loops and branches inside it. The forward nest pushes the values that the derivative
rules need onto stacks, called *tapes*, and the backward nest pops them, so no inner loop runs twice. The cotangent of
an array is one carry through all levels of the backward nest. There, a read `x[i]` adds to element `i` of that carry,
and a write `x[i] = v` takes element `i` and clears it, so a step never handles a whole array needlessly.

- `expansion` is the pass that replaces each `LoopVJP`, with the loops from `nests` or from `linearize_by_steps`.
- `blocks` analyzes the nest: which variables get cotangents, and which arrays are updated in place.
- `planning` decides for each value that a rule needs whether to push it, to recompute it, or to restore it by undoing
  the writes that followed.
- `forward` and `backward` trace the two nests.
"""
