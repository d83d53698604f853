"""Messages between the first rank and a worker, over a socket pair that only they hold."""

import io
import pickle
import socket
import struct
from typing import Any, NamedTuple

import torch

from loraplex.kernels.memory import reserve
from loraplex.runner.model_runner import LogitRows, Runs
from loraplex.runner.rank import RankPlan

_HEADER = struct.Struct("Q")


class Start(NamedTuple):
    plan: RankPlan
    folder: bytes  # as bytes, because the two processes may decode paths differently
    rendezvous: str


class Loaded(NamedTuple):
    num_pages: int
    description: dict[str, object]


# Each adapter's shard, placed copy, mix and sequence's state has a key that is never reused.
class Place(NamedTuple):
    key: int
    shard: int
    pages: tuple[int, ...]


class Mix(NamedTuple):
    key: int
    terms: list[tuple[int, float]]


class Forget(NamedTuple):
    key: int


class Step(NamedTuple):
    runs: Runs  # without their adapters and states
    adapters: list[int | None]
    states: list[int | None]
    groups: LogitRows


class Link:
    """Raises OSError once the other end is gone. One thread may send while another receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def send(self, message: object) -> None:
        # Tensors go straight from their own memory, without a copy that would hold the GIL.
        body, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        _Pickler(body, 5, buffer_callback=buffers.append).dump(message)
        views = [buffer.raw() for buffer in buffers]
        head = pickle.dumps((body.getvalue(), [len(view) for view in views]))
        for part in (memoryview(_HEADER.pack(len(head)) + head), *views):
            self._socket.sendall(part, socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        (length,) = _HEADER.unpack(self._fill(bytearray(_HEADER.size)))
        body, sizes = pickle.loads(self._fill(bytearray(length)))
        return pickle.loads(body, buffers=[self._fill(reserve(size).numpy()) for size in sizes])

    def close(self) -> None:
        self._socket.close()

    def _fill(self, buffer: Any) -> Any:
        view = memoryview(buffer)
        while view:
            if not (count := self._socket.recv_into(view)):
                raise ConnectionResetError("the other rank is gone")
            view = view[count:]
        return buffer


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if not value.numel():
            return _empty, (value.dtype, value.shape)
        return _view, (value.reshape(-1).view(torch.uint8).numpy(), value.dtype, value.shape)


def _empty(dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)


def _view(data: Any, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)
