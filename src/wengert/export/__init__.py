"""Exports a function and its weights in a format that runs without Python."""

from wengert.export.stablehlo_module import stablehlo
from wengert.utils.habit_hooks import explain_missing_names as _explain_missing_names

__all__ = ["stablehlo"]

_explain_missing_names(__name__)
