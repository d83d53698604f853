"""Triton loads this file. The model itself is in the loraplex package."""

from loraplex.serving.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
