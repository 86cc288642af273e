"""Converts snnTorch, SpikingJelly and Norse modules for spikefit, and loads the weights back."""

from .agreement import Agreement
from .conversion import Conversion, convert
from .graph import ConversionError
from .weights import load_trained

__all__ = ["Agreement", "Conversion", "ConversionError", "convert", "load_trained"]
