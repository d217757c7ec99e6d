"""Taking a trained model out of Python."""

from wengert.export.stablehlo_module import stablehlo

__all__ = ["stablehlo"]
