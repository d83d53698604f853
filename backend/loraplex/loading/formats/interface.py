"""What a format for floating-point matrices must do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import torch

from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Linear

Matrix = TypeVar("Matrix")


class WeightFormat(ABC, Generic[Matrix]):
    """`Matrix` is the format's own type for an [out, in] matrix that is not yet packed."""

    @abstractmethod
    def from_dense(self, weight: torch.Tensor, device: torch.device) -> Matrix:
        """Converts a floating-point matrix, on `device` if that takes any arithmetic."""

    @abstractmethod
    def cut(self, matrix: Matrix, rows: slice, columns: slice) -> Matrix:
        """Returns one rank's part of one slice."""

    @abstractmethod
    def pack(self, slices: Sequence[Matrix], kernels: Kernels) -> Linear:
        """Joins the slices along their outputs, in a copy that `kernels.project` multiplies by.

        The caller fills in the bias and the first target.
        """

    @abstractmethod
    def dequantize(self, matrix: Matrix) -> torch.Tensor:
        """Returns the fp32 values that the matrix stands for, which kernels are checked against."""


AnyFormat = WeightFormat[Any]
