"""Picks the fastest way to run a rewired model that gives the model's own answers."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from loraplex.kernels.layout import Pool
from loraplex.kernels.probe import TOLERANCE
from loraplex.layers.embedding import Embedding
from loraplex.layers.lm_head import LmHead
from loraplex.models.hosted import packed
from loraplex.models.hosted.by_sequence import MODES, Mode, SequenceModel
from loraplex.models.hosted.comparison import CHUNKED, LENGTHS, TOGETHER, WHOLE, Comparison
from loraplex.models.hosted.encoder import PackedEncoder
from loraplex.models.hosted.host_reads import HostReads
from loraplex.models.hosted.refusals import first_line, refusing
from loraplex.models.hosted.traced import trace
from loraplex.models.spec import Built, ModelSpec, SequenceState
from loraplex.runtime.errors import InvalidArgumentError

log = logging.getLogger(__name__)

# Whole sequences differ from the plain pass only by rounding, which some models amplify. Their
# error may be so many times the kernels' own tolerance, and a faster way's so many times theirs.
_AMPLIFIED, _MARGIN = 25, 4
# One that amplifies more, as Pythia's huge attention scores do, is held to its own noise, up to:
_MOST = 0.01


@dataclass
class Ways:
    """Model code raises anything at inputs that it does not expect, so a way that raises is out."""

    model: Any
    spec: ModelSpec
    comparison: Comparison
    embedding: Embedding
    lm_head: LmHead

    def choose(self) -> Built:
        plainest, least = self._in_mode(MODES[-1]), TOLERANCE[self.lm_head.kernels.dtype]
        with refusing("the model fails on Loraplex's layers"):
            rounding, _ = self.comparison.error(plainest, self.spec, WHOLE)
            noise = self.comparison.noise(plainest, self.spec) if rounding > least else 0
        if rounding > max(_AMPLIFIED * least, min(_MARGIN * noise, _MOST)):
            raise InvalidArgumentError(
                f"the model's answers change by {rounding:.2g} on Loraplex's layers"
            )
        tolerance = max(least, _MARGIN * rounding)
        try:
            if self.spec.kind != "encoder-decoder":
                return (self._packed if self.spec.generates else self._packed_encoder)(tolerance)
        except Exception as error:
            log.info(
                "the model runs by sequence, because it cannot be packed: %s", first_line(error)
            )
        if self.model.config._attn_implementation != "eager":
            self.model.set_attn_implementation("eager")
        return self._by_sequence(tolerance)

    def _packed(self, tolerance: float) -> Built:
        kernels, shard = self.lm_head.kernels, self.embedding.shard
        pool = Pool(self.spec.page_shape(shard, kernels.dtype), 1, kernels.device)
        layout = packed.survey(self.model, self.spec, kernels, pool, shard.size)
        spec = replace(
            self.spec,
            caches=tuple(layout.caches),
            torch_modules=tuple(m for m in self.spec.torch_modules if m.name in layout.token_axes),
            implementation="transformers, packed",
        )
        way = packed.PackedModel(self.model, spec, layout, self.embedding, self.lm_head, kernels)
        reads, is_cuda = HostReads(), kernels.device.type == "cuda"
        if (
            self.comparison.error(way, spec, CHUNKED, reads if is_cuda else nullcontext())[0]
            > tolerance
        ):
            raise packed.NotPackableError("its sequences mix")
        if reads.first:
            log.info("CUDA graphs are off, because the model's code calls %s", reads.first)
            way.waits = True
        if kernels.name == "cpu" and shard.size == 1:
            try:
                traced = trace(way)
                if (error := self.comparison.error(traced, spec, CHUNKED)[0]) <= tolerance:
                    return Built(traced, spec)
                log.info("the model's code runs in Python, since its trace is out by %.2g", error)
            except Exception as error:
                log.info("the model's code runs in Python, since %s", first_line(error))
        return Built(way, spec)

    def _packed_encoder(self, tolerance: float) -> Built:
        if not self.model._can_set_attn_implementation():
            raise packed.NotPackableError("it has no attention hook")
        self.model.set_attn_implementation(packed.ATTENTION)
        way = PackedEncoder(self.model, self.embedding, self.lm_head)
        if self.comparison.error(way, self.spec, TOGETHER)[0] > tolerance:
            raise packed.NotPackableError("its sequences mix")
        return Built(way, replace(self.spec, implementation="transformers, packed"))

    def _by_sequence(self, tolerance: float) -> Built:
        steps = CHUNKED if self.spec.generates else TOGETHER
        for mode in MODES:
            way = self._in_mode(mode)
            try:
                error_size, states = self.comparison.error(way, self.spec, steps)
            except Exception as error:
                reason = first_line(error)
                continue
            if error_size <= tolerance:
                if mode.resumes == "never":
                    log.warning("the model's cache gives other answers, so each step starts anew")
                name = "transformers, by sequence" + ", no cache" * (mode.resumes == "never")
                spec = replace(self.spec, caches=(_state_of(states, mode),), implementation=name)
                return Built(way, spec)
            reason = f"they differ by {error_size:.2g}"
        raise InvalidArgumentError(
            "the model gives a token other results when later tokens are there, so it is not "
            f"causal ({reason})"
        )

    def _in_mode(self, mode: Mode) -> SequenceModel:
        ends = (self.embedding, self.lm_head, self.lm_head.kernels)
        return SequenceModel(self.model, self.spec, mode, *ends)


def _state_of(states: list[Any], mode: Mode) -> SequenceState:
    """From the sizes of the two sequences, which differ in length."""
    short, long = (state["history"].measure() for state in states)
    each = -((short.num_bytes - long.num_bytes) // (LENGTHS[1] - LENGTHS[0]))
    fixed = max(0, long.num_bytes - each * LENGTHS[1])
    prefix = long.prefix_shape if mode.resumes == "chunks" else None
    return SequenceState(each, fixed, long.window, long.window_bytes_per_token, prefix)
