"""Taking a trained model out of Python."""

from wengert.api.exporting import stablehlo

__all__ = ["stablehlo"]
