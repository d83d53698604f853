"""The one decoder that every family runs on."""

import torch

from loraplex.kernels.batching import Batch
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import Linear, Pool
from loraplex.models.config import ModelConfig
from loraplex.models.weights import Weights


class Decoder:
    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels) -> None:
        self.config = config
        self.weights = weights
        self.kernels = kernels
        self._frequencies = torch.tensor(config.rope.inverse_frequencies, device=kernels.device)

    def forward(self, batch: Batch, pool: Pool) -> torch.Tensor:
        """Writes the step's keys and values into the pool. Returns [tokens, hidden], normed."""
        config, kernels, eps = self.config, self.kernels, self.config.norm_eps

        def project(x: torch.Tensor, linear: Linear) -> torch.Tensor:
            y = kernels.matmul(x, linear)
            if batch.lora is not None:
                kernels.add_lora(y, x, linear, batch.lora, pool)
            return y

        angles = batch.attention.positions[:, None] * self._frequencies
        rope = torch.cat([angles.cos(), angles.sin()], dim=1) * config.rope.magnitude
        residual = kernels.embed(self.weights.embedding, batch.token_ids)  # [tokens, hidden]
        update = None  # a block's output, which the next norm adds to the residual
        for layer, kv, window in zip(self.weights.layers, pool.kv, config.windows, strict=True):
            x = kernels.add_rms_norm(residual, update, layer.attention_norm, eps)
            qkv = project(x, layer.qkv)
            queries = kernels.rotate_and_store(qkv, rope, layer.qk_norm, eps, kv, batch.attention)
            x = kernels.attention(queries, kv, batch.attention, config.head_dim**-0.5, window)
            x = kernels.add_rms_norm(residual, project(x, layer.out), layer.mlp_norm, eps)
            update = project(kernels.silu_mul(project(x, layer.gate_up)), layer.down)
        return kernels.add_rms_norm(residual, update, self.weights.final_norm, eps)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """[rows, vocabulary] in fp32."""
        return self.kernels.matmul(hidden, self.weights.head).float()
