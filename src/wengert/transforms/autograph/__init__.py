"""`autograph`, which turns Python's control flow into the ops for loops and branches.

To *stage* a statement is to trace its blocks once and apply such an op. To *unroll* a loop is to let Python run it.

- `source` finds a function's syntax tree, and `conversion` compiles the rewritten tree into a new function.
- `liveness` finds the variables that a statement must hand on. `statements` and `expressions` rewrite the tree, so that
  each block is a nested function, and each control statement a call into `runtime` with its `Site`.
- `loops` and `branches` stage a statement, or run it in Python if that fails. `steps` describes what a `for` loop goes
  over, `variables` merges the values that different paths give a variable, and `python_state` undoes a failed attempt.
- `attempts` traces blocks, and `carries` finds the carry of a loop and applies its op.
- `calls` has `autograph` itself, and converts the functions that converted code calls. `builtin_functions` and `folds`
  have the traced forms of builtins.
"""
