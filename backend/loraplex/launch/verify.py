"""`loraplex check --verify`: an adapter's answers beside PEFT's."""

import importlib.util
import io
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from loraplex.adapters.peft.reader import Adapter
from loraplex.engine import Chunk, Engine, Request
from loraplex.kernels.reference import ReferenceKernels
from loraplex.layers.sharding import Group, Shard
from loraplex.loading.checkpoint import Checkpoint
from loraplex.loading.download import locate_model
from loraplex.loading.weights import CheckpointLoader
from loraplex.models.hosted.builder import HostedBuilder, read_hosted_spec
from loraplex.models.quantization import read_quantization
from loraplex.models.spec import ModelSpec
from loraplex.runtime.errors import LoraplexError
from loraplex.runtime.settings import Settings

PROMPTS = ("The capital of France is", "def add(a, b):", "Tell me a short story about a fox.")
_NEW_TOKENS = 12


@torch.no_grad()
def compare_with_peft(folder: Path, settings: Settings, adapter: Adapter, spec: ModelSpec) -> float:
    """The largest gap in any token's log-probability, or between a greedy choice and the best."""
    if importlib.util.find_spec("peft") is None:
        raise LoraplexError("--verify needs PEFT: run `pip install peft`")
    import peft

    tokenizer = adapter.text.tokenizer
    prompts = [[*tokenizer.encode(text, special=True), *adapter.invocation] for text in PROMPTS]
    neutral = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True, "stop": []}
    ask = partial(
        Request, adapter="it", sampling={"max_tokens": _NEW_TOKENS, "logprobs": 0, **neutral}
    )
    requests = [ask(input_ids=prompt) for prompt in prompts]
    pixels: list[dict[str, Any]] = [{} for _ in prompts]
    is_rounded = settings.quantize or read_quantization(locate_model(settings.model, weights=False))
    with Engine(replace(settings, adapter=(f"it={folder}",)), "cpu") as engine:
        if (processor := tokenizer.processor) and adapter.tower and not is_rounded:
            image, file = Image.radial_gradient("L").resize((256, 64)).convert("RGB"), io.BytesIO()
            image.save(file, "PNG")
            requests[-1] = ask(chunks=[Chunk(file.getvalue(), "image/png"), Chunk(PROMPTS[-1])])
            prompts[-1], pixels[-1] = engine.tokenize(requests[-1]), processor(image).tensors
            if spec.vision and spec.vision.types_argument:
                types = [token == processor.row_id for token in prompts[-1]] + [False] * _NEW_TOKENS
                pixels[-1][spec.vision.types_argument] = torch.tensor([types]).long()
        answers = engine.generate(requests)

    base = _widened_base(settings) if is_rounded else _plain_base(settings, spec)
    if adapter.adaptation.vocab_size != spec.vocab_size:
        base.resize_token_embeddings(adapter.adaptation.vocab_size, mean_resizing=False)
    judge = peft.PeftModel.from_pretrained(base, folder).eval()
    gaps = []
    for prompt, extra, (answer,) in zip(prompts, pixels, answers, strict=True):
        # Left to itself, PEFT would look for the invocation in the answer too.
        offset = len(adapter.invocation) + _NEW_TOKENS
        if adapter.invocation and not adapter.is_dormant:
            extra["alora_offsets"] = [offset]
        logits = judge(input_ids=torch.tensor([prompt + answer.token_ids]), **extra).logits
        rows = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        own = rows[range(_NEW_TOKENS), answer.token_ids]
        gaps += [(own - torch.tensor(answer.token_logprobs)).abs(), rows.amax(-1) - own]
    return float(torch.cat(gaps).max())


def _plain_base(settings: Settings, spec: ModelSpec) -> Any:
    auto = "AutoModelForImageTextToText" if spec.vision else "AutoModelForCausalLM"
    auto = getattr(spec.builder, "auto_class", auto)  # a hosted model's own
    # Some versions skip Gemma 2's cap on the scores, unless the attention is eager.
    return getattr(transformers, auto).from_pretrained(
        settings.model,
        dtype=torch.float32,
        attn_implementation="eager",
        trust_remote_code=settings.trust_remote_code,
    )


def _widened_base(settings: Settings) -> Any:
    """transformers' model in fp32, with the values that the quantised weights stand for."""
    folder = locate_model(settings.model)
    spec = read_hosted_spec(folder, settings.trust_remote_code)
    assert isinstance(spec.builder, HostedBuilder)
    rest = (ReferenceKernels(), Shard(), Group(), settings.quantize, None)
    return spec.builder.widened(CheckpointLoader(Checkpoint(folder, spec), *rest))
