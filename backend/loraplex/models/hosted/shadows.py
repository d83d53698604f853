"""Follows every number through a model's torch operations, and notes the arithmetic done on it.

Each tensor that depends on the tokens has a shadow of the same layout, which says for each element
which token's it is, and which column. Views share their shadow as they share their memory, so only
copies and arithmetic need rules. The result of any other operation is opaque.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from loraplex.kernels.cpu.elementwise import Opcode
from loraplex.models.hosted.host_reads import reads_values
from loraplex.models.hosted.row_graph import Operand, Value

TOKENS = 5  # in the traced step. An element's shadow is column * TOKENS + token
_OPAQUE = -1
_COPIES = ("clone", "_to_copy", "cat", "stack", "repeat", "flip", "roll")
_OPCODES = {
    **{"add": Opcode.ADD, "sub": Opcode.SUBTRACT, "mul": Opcode.MULTIPLY, "div": Opcode.DIVIDE},
    **{"maximum": Opcode.MAXIMUM, "sigmoid": Opcode.SIGMOID, "sqrt": Opcode.SQRT},
    "gelu": Opcode.GELU,
}


class NotTraceableError(Exception):
    pass


def _power(x: torch.Tensor, exponent: Any) -> Any:
    if not isinstance(exponent, int | float) or exponent not in (2, 3):
        return NotImplemented
    return x * x if exponent == 2 else x * x * x


def _gelu(x: torch.Tensor, approximate: str = "none") -> Any:
    if approximate == "none":
        return NotImplemented
    return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)).sigmoid()


def _mean(x: torch.Tensor, *arguments: Any, **named: Any) -> torch.Tensor:
    total = x.sum(*arguments, **named)
    return total / (x.numel() // total.numel())


def _layer_norm(x: torch.Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    axes = list(range(-len(shape), 0))
    centred = x - (mean := x.mean(axes, True))
    factor = ((centred * centred).mean(axes, True) + eps).rsqrt()
    y = centred * factor if weight is None else centred * factor * weight
    return y if bias is None else y + bias, mean, factor


# In terms of simpler operations.
_REWRITES: dict[str, Callable[..., Any]] = {
    "neg": lambda x: x * -1,
    "reciprocal": lambda x: torch.ones(()) / x,
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "silu": lambda x: x * x.sigmoid(),
    "tanh": lambda x: (x * 2).sigmoid() * 2 - 1,
    "relu": lambda x: torch.maximum(torch.zeros(()), x),
    "pow": _power,
    "gelu": _gelu,
    "mean": _mean,
    "native_layer_norm": _layer_norm,
}


class Shadows(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.values: list[Value] = []  # in the order that they were made
        self.first_opaque = "an operation"
        self._flat: Any = WeakIdKeyDictionary()  # by storage: its dtype, and its whole shadow

    def enter(self, tensor: torch.Tensor, axis: int = 0) -> Value:
        """Makes it a value from outside. `axis` is the tokens'."""
        self._new(tensor, torch.arange(TOKENS).view(-1, *[1] * (tensor.ndim - 1 - axis)))
        return self.values[-1]

    def obscure(self, tensor: torch.Tensor) -> None:
        self._shadow(tensor, create=True).as_strided(*_layout(tensor)).fill_(_OPAQUE)

    def columns(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The column of each element, or None unless all are known."""
        shadow = self._of(tensor)
        return None if shadow is None or shadow.min() < 0 else shadow // TOKENS

    def whole(self, rows: torch.Tensor) -> Value:
        """A value that is exactly those [tokens, width] numbers."""
        operand = self._operand(rows, rows.shape, torch.arange(TOKENS)[:, None].expand(rows.shape))
        if operand is None or not operand.sources:
            raise NotTraceableError(f"it uses {self.first_opaque} between its projections")
        return self._as_value(operand)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if not any(x.untyped_storage() in self._flat for x in tensors):
            return func(*args, **kwargs)
        if reads_values(func, args):
            raise NotTraceableError(f"it reads its tensors' values, with {name}")
        with self:
            if (result := self._rewrite(func, name, args, kwargs)) is not NotImplemented:
                return result
        result, schema = func(*args, **kwargs), func._schema
        if name == "copy_":
            self._assign(result, args[1])
        elif schema.is_mutable:
            given = {**dict(zip((x.name for x in schema.arguments), args, strict=False)), **kwargs}
            written = (x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write)
            for tensor in filter(torch.is_tensor, tree_leaves([given.get(own) for own in written])):
                self._give_up(name, tensor)
        else:
            shared = {x.untyped_storage().data_ptr() for x in tensors}
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                is_view = tensor.untyped_storage().data_ptr() in shared
                if not is_view and not self._follow(func, name, args, kwargs, tensor):
                    self._give_up(name, tensor)
        return result

    def _rewrite(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name.endswith("_") and (name[:-1] in _OPCODES or name[:-1] in _REWRITES):
            return args[0].copy_(getattr(torch.ops.aten, name[:-1])(*args, **kwargs))
        result = _REWRITES[name](*args, **kwargs) if name in _REWRITES else NotImplemented
        return func.decompose(*args, **kwargs) if result is NotImplemented else result

    def _follow(self, func: Any, name: str, args: Any, kwargs: Any, result: torch.Tensor) -> bool:
        """Gives a new tensor its shadow, if there is a rule for the operation."""
        tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        if name in _COPIES:
            if any(x.dtype != result.dtype or self._of(x) is None for x in tensors):
                return False
            shadows = tree_map_only(torch.Tensor, self._of, args)
            is_plain = name in ("clone", "_to_copy")
            self._write(result, shadows[0] if is_plain else func(*shadows, **kwargs))
            return True
        if result.dtype != torch.float32:
            return False
        if name == "sum" and len(args) > 1 and args[1]:
            return self._sum(args[0], [axis % args[0].ndim for axis in args[1]], result)
        if name not in _OPCODES or any(kwargs.values()) or len(args) > 2:
            return False
        shadow = next(own for own in map(self._of, tensors) if own is not None)
        tokens = (shadow % TOKENS).expand(result.shape)
        operands = [self._operand(torch.as_tensor(x), result.shape, tokens) for x in args]
        known = tuple(operand for operand in operands if operand is not None)
        if len(known) == len(operands):
            self._new(result, tokens, _OPCODES[name], known)
        return len(known) == len(operands)

    def _sum(self, x: torch.Tensor, axes: list[int], result: torch.Tensor) -> bool:
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        moved = x.permute(*kept, *axes)
        shadow = self._of(moved)
        assert shadow is not None
        tokens = shadow.reshape(result.numel(), -1)[:, :1] % TOKENS
        expected = tokens.expand(-1, x.numel() // result.numel()).reshape(moved.shape)
        if (operand := self._operand(moved, moved.shape, expected)) is not None:
            source = self._as_value(operand)
            whole = Operand(source.start + np.arange(source.width), (source,))
            self._new(result, tokens.view(result.shape), Opcode.SUM, (whole,))
        return operand is not None

    def _operand(self, x: torch.Tensor, shape: torch.Size, tokens: torch.Tensor) -> Operand | None:
        """None unless it is the same for every token. `tokens` says whose each element must be."""
        if (shadow := self._of(x)) is None:
            numbers = _by_token(x.float().expand(shape), tokens)
        elif x.dtype == torch.float32 and shadow.min() >= 0:
            shadow = shadow.expand(shape)
            numbers = (
                _by_token(shadow // TOKENS, tokens) if (shadow % TOKENS == tokens).all() else None
            )
        else:
            return None
        if numbers is None or not (numbers == numbers[0]).all():
            return None
        if shadow is None:
            return Operand(numbers[0].numpy().copy())
        columns, sources = numbers[0].numpy().copy(), []
        left = np.unique(columns)
        while len(left):
            sources.append(self.values[bisect_right(self.values, left[0], key=_start) - 1])
            left = left[left >= sources[-1].start + sources[-1].width]
        return Operand(columns, tuple(sources))

    def _as_value(self, operand: Operand) -> Value:
        first = operand.sources[0]
        if np.array_equal(operand.numbers, first.start + np.arange(first.width)):
            return first
        return self._add(len(operand.numbers), Opcode.COPY, (operand,))

    def _new(self, tensor: torch.Tensor, tokens: torch.Tensor, *how: Any) -> None:
        tokens, value = tokens.expand(tensor.shape), self._add(tensor.numel() // TOKENS, *how)
        columns = value.start + torch.arange(value.width).view(-1, 1, _run_length(tokens))
        self._write(tensor, (columns * TOKENS + torch.arange(TOKENS)[:, None]).view(tensor.shape))

    def _add(self, width: int, *how: Any) -> Value:
        start = self.values[-1].start + self.values[-1].width if self.values else 0
        self.values.append(Value(start, width, *how))
        return self.values[-1]

    def _assign(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if (shadow := self._of(source)) is None or source.dtype != target.dtype:
            self._give_up("a copy of constants", target)
        else:
            self._write(target, shadow.clone())

    def _give_up(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.is_floating_point() and self.first_opaque == "an operation":
            self.first_opaque = name
        self.obscure(tensor)

    def _write(self, tensor: torch.Tensor, shadow: torch.Tensor) -> None:
        self._shadow(tensor, create=True).as_strided(*_layout(tensor)).copy_(shadow)

    def _of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if tensor.untyped_storage() not in self._flat:
            return None
        return self._shadow(tensor).as_strided(*_layout(tensor))

    def _shadow(self, tensor: torch.Tensor, *, create: bool = False) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if create and storage not in self._flat:
            flat = torch.full((storage.nbytes() // tensor.itemsize,), _OPAQUE)
            self._flat[storage] = (tensor.dtype, flat)
        dtype, flat = self._flat[storage]
        if dtype != tensor.dtype:
            raise NotTraceableError(f"it views {dtype} as {tensor.dtype}")
        return flat


def _start(value: Value) -> int:
    return value.start


def _layout(tensor: torch.Tensor) -> tuple[Any, Any, Any]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _run_length(tokens: torch.Tensor) -> int:
    """How many elements in a row are one token's."""
    return int((tokens.flatten() != 0).int().argmax())


def _by_token(x: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor | None:
    """[TOKENS, width], if the tokens take equal turns."""
    length = _run_length(tokens)
    if not length or x.numel() % (TOKENS * length):
        return None
    if (tokens.reshape(-1, TOKENS, length) != torch.arange(TOKENS)[:, None]).any():
        return None
    return x.reshape(-1, TOKENS, length).transpose(0, 1).reshape(TOKENS, -1)
