"""Compares a way of running a hosted model with the model's own plain forward pass.

Two short sequences, one of them with a random adapter, are run together and in chunks.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch

from loraplex.kernels.batching import Run, build_batch
from loraplex.kernels.layout import PAGE_TOKENS
from loraplex.kernels.probe import poisoned_pool, relative_error
from loraplex.kernels.tiling import LoraWeights, tile_adapter
from loraplex.layers.adaptation import Adaptation, Feature
from loraplex.layers.modules import Module
from loraplex.models.hosted.encoder import encoder_inputs
from loraplex.models.hosted.ends import telling_logits
from loraplex.models.hosted.inventory import stack_of
from loraplex.models.protocol import Model, WeightLoader
from loraplex.models.spec import ModelSpec
from loraplex.runtime.errors import InvalidArgumentError

Steps = Sequence[tuple[int, int]]  # the tokens of each sequence in each step
# Each sequence follows a chunk with a token, a token with a chunk, and a chunk with a chunk.
CHUNKED: Steps = ((5, 9), (1, 7), (4, 1), (3, 1), (1, 1), (1, 3))
LENGTHS = tuple(map(sum, zip(*CHUNKED, strict=True)))
WHOLE: Steps = ((LENGTHS[0], 0), (0, LENGTHS[1]))
TOGETHER: Steps = ((LENGTHS[0], LENGTHS[1]),)
_SOURCE_LENGTH = 4  # of each sequence, for an encoder-decoder

_RANK = 2
# Of the adapter's change to a module's output, beside the output itself.
_STRENGTH = 0.1


class Comparison:
    """Create it before the model is rewired, since it runs the model as transformers built it."""

    logits: torch.Tensor  # what the model makes of `telling_logits`

    def __init__(self, model: Any, spec: ModelSpec, loader: WeightLoader) -> None:
        self._loader, self._kernels = loader, loader.kernels
        self._generator = torch.Generator().manual_seed(0)
        self._kind = spec.kind
        self._source_length = _SOURCE_LENGTH * (spec.kind == "encoder-decoder")
        self._num_types = max(1, getattr(model.config, "type_vocab_size", 0) or 0)
        self._token_ids = [self._draw_tokens(model, spec, length) for length in LENGTHS]
        if spec.kind == "encoder" and (padding := getattr(model.config, "pad_token_id", None)):
            self._token_ids[0][2] = padding  # which some models give no position
        self.called: set[str] = set()  # the norms and routers that the model calls as modules
        self._deltas: dict[Module, LoraWeights] = {}
        with ExitStack() as undo:
            for name in (module.name for module in spec.torch_modules):
                note = partial(lambda name, *_: self.called.add(name), name)
                undo.enter_context(model.get_submodule(name).register_forward_pre_hook(note))
            plain = self._run_plain(model, self._token_ids[1])
            self._add_adapter(model, spec, undo)
            self._expected = torch.cat([self._run_plain(model, self._token_ids[0]), plain])

    def error(
        self,
        model: Model,
        spec: ModelSpec,
        steps: Steps,
        around: AbstractContextManager[Any] = nullcontext(),  # noqa: B008
    ) -> tuple[float, list[Any]]:
        """Returns the relative error of the hidden states, and each sequence's `Run.state`.

        All ranks call it together, and get the same error. Each forward pass is inside `around`.
        """
        hidden, states = self._run(model, spec, steps, around)
        return self._agreed(relative_error(hidden, self._expected)), states

    def noise(self, model: Model, spec: ModelSpec) -> float:
        """How far the hidden states move when the embeddings change in their last place."""
        nudges = (1, 1 + torch.finfo(self._kernels.dtype).eps)
        first, second = (self._run(model, spec, WHOLE, nullcontext(), x)[0] for x in nudges)
        return self._agreed(relative_error(first, second))

    def _agreed(self, error: float) -> float:
        total = self._loader.group.sum(torch.tensor([error], device=self._kernels.device))
        return float(total) / self._loader.shard.size

    def _run(
        self,
        model: Model,
        spec: ModelSpec,
        steps: Steps,
        around: AbstractContextManager[Any],
        nudge: float = 1,
    ) -> tuple[torch.Tensor, list[Any]]:
        kernels, shard, windows = self._kernels, self._loader.shard, spec.kv_groups.windows
        page = spec.page_shape(shard, kernels.dtype)  # since a narrower cache rounds on purpose
        deltas = {own.target: shard.cut_lora(own, delta) for own, delta in self._deltas.items()}
        tiled = tile_adapter(deltas, len(spec.targets), page)
        each = -(-max(LENGTHS) // PAGE_TOKENS) * len(windows)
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
                run = Run(token_ids, start, pages, adapters[i], state=states[i])
                more: Any = {
                    "token_types": self._types(count),
                    "source_length": self._source_length,
                }
                runs += [run._replace(**more)] * (count > 0)
            batch = build_batch(runs, kernels, spec.attention_on(shard).group_size, None, windows)
            x = model.embedding.forward(batch) * nudge
            with around:
                x = model.forward(x, batch, pool)
            for own, hidden in zip(results, x.split(list(counts)), strict=True):
                own.append(hidden.cpu())
        return torch.cat([*results[0], *results[1]]), states

    def _draw_tokens(self, model: Any, spec: ModelSpec, count: int) -> list[int]:
        """None that the config names, since models treat padding and placeholders apart."""
        named = {**vars(model.config), **vars(model.config.get_text_config(decoder=True))}
        special = {x for key, x in named.items() if "token" in key and isinstance(x, int)}
        drawn = torch.randperm(spec.vocab_size, generator=self._generator)[: count + len(special)]
        return ([token for token in drawn.tolist() if token not in special] * count)[:count]

    def _draw_delta(self, module: Module, weight_size: torch.Tensor) -> LoraWeights:
        a = torch.randn(_RANK, module.in_features, generator=self._generator)
        b = torch.randn(module.out_features, _RANK, generator=self._generator)
        scale = float(weight_size.nan_to_num(0, 0)) * _STRENGTH * _RANK**-0.5
        self._deltas[module] = LoraWeights(
            a.to(self._kernels.dtype), b.to(self._kernels.dtype), scale
        )
        return self._deltas[module]

    def _add_adapter(self, model: Any, spec: ModelSpec, undo: ExitStack) -> None:
        """As PEFT does: on the output of a module, and on the weights of a stack of experts."""

        def add(module: Module, _: Any, inputs: Any, y: torch.Tensor) -> torch.Tensor:
            x = inputs[0].to(y)
            size = _size(y) / _size(x) * module.in_features**-0.5
            delta = self._deltas.get(module) or self._draw_delta(module, size)
            return y + delta.scale * (x @ delta.a.T.to(y)) @ delta.b.T.to(y)

        for module in spec.modules:
            if module.kind == "linear":
                own = model.get_submodule(module.name)
                undo.enter_context(own.register_forward_hook(partial(add, module)))
        for bank in spec.experts[:1]:
            experts = model.get_submodule(bank.name)
            undo.callback(experts._parameters.update, down_proj=experts.down_proj)
            experts._parameters["down_proj"] = experts.down_proj.clone()
            for matrix, module in zip(stack_of(experts, "down_proj"), bank.downs, strict=True):
                delta = self._draw_delta(module, _size(matrix))
                matrix += (delta.scale * delta.b.float() @ delta.a.float()).to(matrix)

    def _run_plain(self, model: Any, token_ids: list[int]) -> torch.Tensor:
        """Returns the LM head's input, or an encoder's output."""
        device, source = self._kernels.device, self._source_length
        if self._kind == "encoder":
            inputs = encoder_inputs(model, token_ids, self._types(len(token_ids)), device)
            return model(**inputs).last_hidden_state[0].cpu()
        ids = torch.tensor([token_ids], device=device)
        inputs = {"input_ids": ids[:, :source], "decoder_input_ids": ids[:, source:]}
        seen: list[torch.Tensor] = []

        def at_head(_: Any, inputs: Any, y: torch.Tensor) -> torch.Tensor:
            seen.append(inputs[0])
            return telling_logits(y)

        head = model.get_output_embeddings()
        with head.register_forward_hook(at_head):
            logits = model(**inputs if source else {"input_ids": ids}).logits
        if len(seen) != 1 or seen[0].shape[:-1].numel() != len(token_ids) - source:
            raise InvalidArgumentError("the model does not call its LM head once for each token")
        if logits.shape[-1] != head.out_features:
            raise InvalidArgumentError("the model drops some of its logits: not implemented")
        self.logits = logits[0, -1].float().clone()
        return torch.nn.functional.pad(seen[0].flatten(0, -2), (0, 0, source, 0)).cpu()

    def _types(self, count: int) -> list[int]:
        return [i % self._num_types for i in range(count)]


def _size(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float().square().mean().sqrt()
