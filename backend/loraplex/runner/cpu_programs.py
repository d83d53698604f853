"""Replays the decoder's layers on the CPU in one call.

Made one by one from Python, a step's calls take a fifth of a lone request's time, and each must
win the GIL back from the server's other threads.
"""

import numpy as np
import torch

from loraplex.kernels.batching import Batch
from loraplex.kernels.cpu.backend import CpuKernels, describe_step
from loraplex.kernels.cpu.recorder import Recorder
from loraplex.kernels.layout import Pool
from loraplex.layers.adaptation import DeviceAdapter, Feature
from loraplex.models.decoder import Decoder, features_of


class Programs:
    """One for each set of features. Nothing of a request is baked in, nor the number of rows."""

    def __init__(self, decoder: Decoder, kernels: CpuKernels, pool: Pool) -> None:
        self._decoder, self._kernels, self._pool = decoder, kernels, pool
        self._make_room(0)

    def can_run(self, batch: Batch[DeviceAdapter]) -> bool:
        return Feature.QK_NORMS not in features_of(batch)

    def forward(self, x: torch.Tensor, batch: Batch[DeviceAdapter]) -> torch.Tensor:
        """As Decoder.forward. The next step overwrites the result."""
        decoder, count, features = self._decoder, len(x), features_of(batch) & ~Feature.HEAD
        if count > len(self._x):
            self._make_room(1 << (count - 1).bit_length())
        self._x[:count] = x
        for rope, angles in decoder.angles(batch).items():
            self._ropes[rope][:count] = angles
        if features not in self._programs:
            self._recorder.words.clear()
            out = decoder.run_layers(self._recorder, self._x, self._ropes, batch, self._pool)
            self._programs[features] = np.array(self._recorder.words), out
        words, out = self._programs[features]
        self._kernels.run(words, describe_step(count, batch.attention, batch.lora, self._pool))
        return out[:count]

    def _make_room(self, rows: int) -> None:
        config = self._decoder.config
        # Nothing is changed until all is allocated, since that may fail.
        x = torch.empty(rows, config.hidden_size)
        ropes = {layer.rope: torch.empty(rows, config.head_dim) for layer in config.layers}
        self._x, self._ropes, self._recorder = x, ropes, Recorder()
        self._programs: dict[Feature, tuple[np.ndarray, torch.Tensor]] = {}
