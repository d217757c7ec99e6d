"""`autograph`, which turns Python's control flow into the ops for loops and branches.

To *stage* a statement is to trace its blocks once and apply such an op. To *unroll* a loop is to let Python run it.

- `source` finds a function's syntax tree, and `conversion` compiles the rewritten tree into a new function.
- `liveness` finds the variables that may be read after a statement. `statements` and `expressions` rewrite the tree, so
  that each block is a nested function, and each control statement is a call into `runtime`. The call passes a `Site`,
  which holds the statement's location and variables.
- `loops` and `branches` stage a statement, or run it in Python if that fails. `steps` describes what a `for` loop goes
  over, `variables` merges the values that different paths give a variable, and `python_state` undoes a failed attempt.
- `attempts` traces blocks, and `carries` finds the carry of a loop and applies its op.
- `calls` has `autograph` itself, and converts the functions that converted code calls. `builtin_functions` and `folds`
  have the versions of Python's builtins that accept traced values.
"""
