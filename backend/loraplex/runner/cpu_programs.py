"""Replays a model's layers on the CPU in one call.

Made one by one from Python, a step's calls take a fifth of a lone request's time, and each must
win the GIL back from the server's other threads.
"""

from collections.abc import Hashable, Mapping

import numpy as np
import torch

from loraplex.kernels.batching import Batch
from loraplex.kernels.cpu.backend import CpuKernels, describe_step
from loraplex.kernels.cpu.recorder import Recorder
from loraplex.kernels.layout import Pool
from loraplex.layers.adaptation import DeviceAdapter, Feature, features_of
from loraplex.layers.context import ForwardContext
from loraplex.models.protocol import Replayable


class CpuPrograms:
    """Records one program for each set of features.

    A program reads its inputs from fixed buffers. It holds nothing of a request, and suits any
    number of rows that those buffers have room for.
    """

    def __init__(self, model: Replayable, kernels: CpuKernels, pool: Pool) -> None:
        self._model, self._kernels, self._pool = model, kernels, pool
        self._make_room(0, torch.empty(0, 0), {})

    def can_run(self, batch: Batch[DeviceAdapter]) -> bool:
        return self._model.can_replay(batch)

    def forward(self, x: torch.Tensor, batch: Batch[DeviceAdapter]) -> torch.Tensor:
        """As Model.forward. The next step overwrites the result."""
        count, features = len(x), features_of(batch.groups)
        inputs = self._model.token_inputs(batch)
        if count > len(self._x):
            self._make_room(1 << (count - 1).bit_length(), x, inputs)
        self._x[:count] = x
        for key, table in inputs.items():
            self._inputs[key][:count] = table
        if features not in self._programs:
            context = ForwardContext(self._recorder, batch, self._inputs, self._pool)
            program = self._recorder.record(lambda: self._model.run_layers(context, self._x))
            self._programs[features] = program
        words, out = self._programs[features]
        self._kernels.run(words, describe_step(count, batch.attention, batch.lora, self._pool))
        return out[:count]

    def _make_room(
        self, rows: int, x: torch.Tensor, inputs: Mapping[Hashable, torch.Tensor]
    ) -> None:
        """Replaces the buffers with ones of that many rows, and forgets the programs."""
        # Nothing is changed until all is allocated, since that may fail.
        tables = {key: torch.empty(rows, table.shape[1]) for key, table in inputs.items()}
        self._x, self._inputs, self._recorder = torch.empty(rows, x.shape[1]), tables, Recorder()
        self._programs: dict[Feature, tuple[np.ndarray, torch.Tensor]] = {}
