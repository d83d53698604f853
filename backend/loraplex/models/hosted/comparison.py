"""Compares a way of running a hosted model with the model's own plain forward pass.

Two short sequences, one of them with a random adapter, are run together and in chunks.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from loraplex.kernels.batching import Run, build_batch
from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import PAGE_TOKENS, Pool
from loraplex.kernels.probe import poisoned_pool, relative_error
from loraplex.kernels.tiling import LoraWeights, tile_adapter
from loraplex.layers.adaptation import Adaptation, Feature
from loraplex.layers.modules import Module
from loraplex.layers.sharding import Shard
from loraplex.models.hosted.inventory import stack_of
from loraplex.models.hosted.weights import matrices
from loraplex.models.protocol import Model
from loraplex.models.spec import ModelSpec
from loraplex.runtime.errors import InvalidArgumentError

Steps = Sequence[tuple[int, int]]  # the tokens of each sequence in each step
# Each sequence follows a chunk with a token, a token with a chunk, and a chunk with a chunk.
CHUNKED: Steps = ((5, 9), (1, 7), (4, 1), (3, 1), (1, 1), (1, 3))
LENGTHS = tuple(map(sum, zip(*CHUNKED, strict=True)))
WHOLE: Steps = ((LENGTHS[0], 0), (0, LENGTHS[1]))

_RANK = 2
# Of the adapter's change to a module's output, beside the output itself.
_STRENGTH = 0.1
# Logits that show a scale (the first), a cap (the second), and anything else that is done to them.
_TINY, _HUGE, _SPREAD = 1e-3, 1e9, 30.0


class Comparison:
    """Create it before the model is rewired, since it runs the model as transformers built it."""

    def __init__(self, model: Any, spec: ModelSpec, kernels: Kernels) -> None:
        self._kernels, self._generator = kernels, torch.Generator().manual_seed(0)
        self._token_ids = [self._draw_tokens(model, spec, length) for length in LENGTHS]
        self.called: set[str] = set()  # the norms and routers that the model calls as modules
        adapted = {module for module in spec.modules if module.kind == "linear"}
        adapted |= {*spec.experts[0].downs} if spec.experts else set()
        pairs = ((m, weight) for m, weight, _ in matrices(model, spec) if m in adapted)
        self._deltas = {module: self._draw_delta(weight) for module, weight in pairs}
        with ExitStack() as undo:
            for name in (module.name for module in spec.torch_modules):
                note = partial(lambda name, *_: self.called.add(name), name)
                undo.enter_context(model.get_submodule(name).register_forward_pre_hook(note))
            plain = self._run_plain(model, self._token_ids[1])
            self._add_adapter(model, spec, undo)
            self._expected = torch.cat([self._run_plain(model, self._token_ids[0]), plain])

    def error(self, model: Model, spec: ModelSpec, steps: Steps) -> tuple[float, list[Any]]:
        """Returns the relative error of the hidden states, and each sequence's `Run.state`."""
        kernels, page = self._kernels, spec.page_shape(Shard(), self._kernels.dtype)
        deltas = {module.target: delta for module, delta in self._deltas.items()}
        tiled = tile_adapter(deltas, len(spec.targets), page)
        each = -(-max(LENGTHS) // PAGE_TOKENS)
        pool = poisoned_pool(page, 2 * each + len(tiled.pages), kernels.device)
        adaptation = Adaptation(tiled, Feature.PROJECTIONS | Feature.EXPERTS, spec.vocab_size)
        adapters = (adaptation.place(pool, range(2 * each, len(pool.pages))), None)
        states: list[dict[str, Any]] = [{}, {}]
        results: list[list[torch.Tensor]] = [[], []]
        for counts in steps:
            runs = []
            for i, count in enumerate(counts):
                start, pages = sum(map(len, results[i])), range(i * each, (i + 1) * each)
                token_ids = self._token_ids[i][start : start + count]
                runs += [Run(token_ids, start, pages, adapters[i], state=states[i])] * (count > 0)
            for own, hidden in zip(
                results, self._step(model, spec, runs, pool).split(counts), strict=True
            ):
                own.append(hidden.cpu())
        return relative_error(torch.cat([*results[0], *results[1]]), self._expected), states

    def _step(self, model: Model, spec: ModelSpec, runs: list[Any], pool: Pool) -> torch.Tensor:
        heads = spec.attention_on(Shard())
        batch = build_batch(runs, self._kernels, heads.num_heads // heads.num_kv_heads)
        return model.forward(model.embedding.forward(batch), batch, pool)

    def _draw_tokens(self, model: Any, spec: ModelSpec, count: int) -> list[int]:
        """None that the config names, since models treat padding and placeholders apart."""
        named = {**vars(model.config), **vars(model.config.get_text_config(decoder=True))}
        special = {x for key, x in named.items() if "token" in key and isinstance(x, int)}
        drawn = torch.randperm(spec.vocab_size, generator=self._generator)[: count + len(special)]
        return ([token for token in drawn.tolist() if token not in special] * count)[:count]

    def _draw_delta(self, weight: torch.Tensor) -> LoraWeights:
        out_features, in_features = weight.shape
        size = float(weight[:8].float().square().mean().sqrt()) * _STRENGTH * _RANK**-0.5
        a = torch.randn(_RANK, in_features, generator=self._generator)
        b = torch.randn(out_features, _RANK, generator=self._generator)
        return LoraWeights(a.to(self._kernels.dtype), b.to(self._kernels.dtype), size)

    def _add_adapter(self, model: Any, spec: ModelSpec, undo: ExitStack) -> None:
        """As PEFT does: on the output of a module, and on the weights of a stack of experts."""

        def add(module: Module, _: Any, inputs: Any, y: torch.Tensor) -> torch.Tensor:
            delta = self._deltas[module]
            return y + delta.scale * (inputs[0].to(y) @ delta.a.T.to(y)) @ delta.b.T.to(y)

        for module in self._deltas:
            if module.kind == "linear":
                own = model.get_submodule(module.name)
                undo.enter_context(own.register_forward_hook(partial(add, module)))
        for bank in spec.experts[:1]:
            experts = model.get_submodule(bank.name)
            undo.callback(experts._parameters.update, down_proj=experts.down_proj)
            experts._parameters["down_proj"] = experts.down_proj.clone()
            for matrix, module in zip(stack_of(experts, "down_proj"), bank.downs, strict=True):
                delta = self._deltas[module]
                matrix += (delta.scale * delta.b.float() @ delta.a.float()).to(matrix)

    def _run_plain(self, model: Any, token_ids: list[int]) -> torch.Tensor:
        """Returns the LM head's input."""
        seen: list[torch.Tensor] = []
        head = model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            model(input_ids=torch.tensor([token_ids], device=self._kernels.device))
        if len(seen) != 1 or seen[0].shape[:-1].numel() != len(token_ids):
            raise InvalidArgumentError("the model does not call its LM head once for each token")
        return seen[0].flatten(0, -2).cpu()


def fit_logits(model: Any, device: torch.device) -> tuple[float, float | None]:
    """Returns the scale and the cap that the model applies after its LM head. Raises if it does
    anything else there."""
    head = model.get_output_embeddings()
    given = torch.linspace(-_SPREAD, _SPREAD, head.out_features, device=device)
    given[:2] = torch.tensor([_TINY, _HUGE])
    with head.register_forward_hook(lambda _, __, y: given.expand(y.shape).clone()):
        found = model(input_ids=torch.tensor([[4, 5]], device=device)).logits[0, -1].float()
    scale, cap = float(found[0]) / _TINY, float(found[1])
    is_capped = cap < scale * _HUGE / 2
    expected = (given * scale / cap).tanh() * cap if is_capped else given * scale
    if found.shape != given.shape or not torch.allclose(found, expected, rtol=1e-5, atol=1e-5):
        raise InvalidArgumentError(
            "the model changes its logits by more than a scale and a cap, which is not implemented"
        )
    return 1.0 if abs(scale - 1) < 1e-6 else scale, cap if is_capped else None
