"""The primitive ops, with one file for each family.

Ops work on values (NumPy arrays or tracers), not on tensors. They do no type promotion: the caller gives them operands
that already share a dtype. In their rules, `g` is the cotangent of the result.
"""
