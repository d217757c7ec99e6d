"""Symbolic sizes, with which one program serves arrays of many shapes.

- `polynomials` is the algebra: a size is an integer polynomial over symbols, in a canonical form.
- `numbers` wraps a polynomial in a `Size`, which Python code can use as it would use an int.
- `scope` records what a trace has assumed about its symbols, as guards.
- `bounded` handles the sizes that the body of a loop or a branch computes. Such *bounded* sizes allow no guards.
- `ranges` has the counterpart of `range` for sizes.
- `substitution` replaces the symbols in shapes, ops and programs, and `captured` replaces them in closures.

A symbol is in one of two states. While a function is traced, each symbol has an *example*, its value in the current
call. A comparison that the symbol's bounds do not decide then takes the example's outcome, and adds a guard. The
finished program gets new, *abstract* symbols without examples, and the compiler uses only what is provable about those.
"""
