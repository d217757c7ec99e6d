"""Exports a function and its weights in a format that runs without Python."""

from wengert.export.stablehlo_module import stablehlo

__all__ = ["stablehlo"]
