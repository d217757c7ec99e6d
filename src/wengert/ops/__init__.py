"""The primitive ops, with one file for each family.

Ops work on values (NumPy arrays or tracers), not on tensors. They do no type promotion: the caller gives them operands
that already share a dtype. In their rules, `g` is the cotangent of the result, and `index` is the position of an
operand.

A cotangent may have a *mask*, which is true for the elements that `where` or an index has selected. A `vjp_masked` rule
passes the mask on, so that a NaN derivative of an element that is not selected cannot reach a gradient.
"""
