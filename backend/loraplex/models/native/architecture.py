"""A native model as a list of blocks for each layer. It gives the model's spec, and builds it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from loraplex.layers.modules import Module
from loraplex.layers.norm import NormLayer
from loraplex.layers.rope import RopeTables
from loraplex.models.native.blocks import Attention, Block, Roles
from loraplex.models.native.decoder import Decoder, ResidualBlock
from loraplex.models.protocol import WeightLoader
from loraplex.models.spec import Built, ModelSpec
from loraplex.models.vision import Vision

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The defaults are Llama's."""

    family: str
    layers: tuple[tuple[Block, ...], ...]
    vocab_size: int
    hidden_size: int
    context_length: int
    norm_eps: float
    tied_head: bool

    # What the checkpoint calls the modules outside the blocks. All but lm_head have the prefix.
    prefix: str = "model."
    layer_list: str = "layers"
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    positions: str | None = None  # a learned position embedding
    default_targets: tuple[str, ...] = ("q_proj", "v_proj")  # PEFT's
    transposed: bool = False  # the blocks' matrices are stored as [in, out]

    layer_norm: bool = False  # rather than RMS norm
    norm_offset: float = 0.0  # added to every norm's stored weight
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    normed_head: bool = False
    vision: Vision | None = None
    generates: bool = True

    def spec(self) -> ModelSpec:
        blocks, final_norm = self._declare()
        inner = (module for roles in blocks for modules in roles.values() for module in modules)
        return ModelSpec(
            family=self.family,
            builder=self,
            modules=(*inner, final_norm),
            caches=tuple(block.cache for layer in self.layers for block in layer),
            embedding_name=self.prefix + self.embedding,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            context_length=self.context_length,
            default_targets=self.default_targets,
            tied_head=self.tied_head,
            normed_head=self.normed_head,
            logit_cap=self.logit_cap,
            vision=self.vision,
            generates=self.generates,
        )

    def build(self, loader: WeightLoader) -> Built:
        def norm(modules: Sequence[Module]) -> NormLayer:
            return NormLayer(loader.norm(modules, self.norm_eps))

        declared, final_norm = self._declare()
        loaded: list[ResidualBlock] = []
        slots = iter(loader.spec.kv_groups.slots)
        for number, layer in enumerate(self.layers, 1):
            for block in layer:
                roles = declared[len(loaded)]
                inner = block.load(loader, roles, self.norm_eps, slots)
                post_norm = norm(roles["post_norm"]) if block.post_norm else None
                loaded.append(ResidualBlock(norm(roles["norm"]), inner, post_norm))
            log.info("loading weights: layer %d of %d", number, len(self.layers))

        embedding, lm_head = loader.embedding_and_head()
        positions = None
        if self.positions:
            positions = loader.table(f"{self.prefix}{self.positions}.weight", self.context_length)
        embedding = replace(embedding, scale=self.embedding_scale, positions=positions)
        ropes = (b.rope for layer in self.layers for b in layer if isinstance(b, Attention))
        tables = RopeTables(ropes, loader.kernels.device)
        decoder = Decoder(
            embedding, loaded, norm([final_norm]), lm_head, tables, loader.kernels, loader.group
        )
        return Built(decoder, loader.spec)

    def _declare(self) -> tuple[list[Roles], Module]:
        """Each block's modules and the final norm, with full names and numbered targets."""
        num_targets = 0

        def place(module: Module, prefix: str) -> Module:
            nonlocal num_targets
            target, num_targets = num_targets, num_targets + len(module.widths)
            return module._replace(
                name=prefix + module.name,
                target=target,
                transposed=self.transposed and not module.is_norm,
                weight_offset=self.norm_offset if module.is_norm else 0.0,
            )

        blocks: list[Roles] = [
            {role: [place(m, prefix) for m in modules] for role, modules in roles.items()}
            for prefix, roles in self._roles()
        ]
        return blocks, place(self._norm(self.final_norm), self.prefix)

    def _roles(self) -> Iterator[tuple[str, Roles]]:
        """Each block's layer's prefix, and the block's modules with the norms around them."""
        for number, layer in enumerate(self.layers):
            for block in layer:
                roles = {"norm": [self._norm(block.norm)], **block.modules(self.hidden_size)}
                if block.post_norm:
                    roles["post_norm"] = [self._norm(block.post_norm)]
                yield f"{self.prefix}{self.layer_list}.{number}.", roles

    def _norm(self, name: str) -> Module:
        size = self.hidden_size
        return Module(name, "norm", size, (size,), has_bias=self.layer_norm)
