"""`loraplex check`: the server's verdict on an adapter, with no server."""

import importlib.util
import io
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from loraplex.adapters.cache.hub import download_adapter
from loraplex.adapters.cache.resolver import is_hub_id
from loraplex.adapters.peft.files import CONFIG_FILE, Stamp
from loraplex.adapters.peft.reader import Adapter, AdapterReader, refusal
from loraplex.adapters.peft.text import TextReader
from loraplex.engine import Chunk, Engine, Request
from loraplex.kernels.cpu.backend import CpuKernels
from loraplex.layers.sharding import Shard
from loraplex.loading.checkpoint import Checkpoint
from loraplex.loading.download import locate_model
from loraplex.models.choice import read_spec
from loraplex.models.spec import ModelSpec
from loraplex.runtime.errors import InvalidArgumentError, LoraplexError, NotFoundError
from loraplex.runtime.settings import Settings
from loraplex.runtime.values import format_size
from loraplex.text.tokenizer import TextRules

_TOLERANCE = 2e-3
_PROMPTS = ("The capital of France is", "def add(a, b):", "Tell me a short story about a fox.")
_NEW_TOKENS = 12


def check(name: str, settings: Settings, *, verify: bool) -> None:
    """Raises the error that a request for the adapter would get."""
    model, folder = settings.model, Path(name).expanduser().absolute()
    if folder.exists() or not is_hub_id(name):
        _require_adapter(folder)
    reader = _make_reader(settings)
    if not folder.exists():
        try:
            folder = download_adapter(name, reader.check_size)
        except InvalidArgumentError as error:
            raise refusal(name, error) from None
        except LoraplexError as error:
            raise type(error)(f"there is no folder {folder}. As a hub id: {error}") from None
    stamp = Stamp.of(folder)
    try:
        adapter = reader.read(folder, stamp)
    except (InvalidArgumentError, OSError) as error:
        raise refusal(name, error) from None
    config, _ = reader.check_config((folder / CONFIG_FILE).read_bytes())
    facts = [
        ("rank", ", ".join(map(str, config.method.ranks))),
        ("targets", ", ".join(adapter.targets)),
        ("size", f"{format_size(stamp.weights_bytes)} on disk, "
         f"{format_size(adapter.adaptation.num_bytes)} in the pool on a CPU"),
        ("digest", adapter.digest),
        ("mixes", f"no: it {adapter.unmixable}" if adapter.unmixable else "yes"),
        *(("warning", warning) for warning in adapter.warnings),
    ]  # fmt: skip
    print(f"{name} can be served on {model}", *(f"  {k:8}{v}" for k, v in facts), sep="\n")
    if verify:
        if config.is_mlx:
            raise InvalidArgumentError("PEFT cannot load mlx-lm's format, so --verify has no judge")
        if reader.model.family == "baichuan":
            raise InvalidArgumentError("transformers has no Baichuan, so --verify has no judge")
        error_size = _compare_with_peft(folder, settings, adapter, reader.model)
        if not error_size <= _TOLERANCE:
            raise LoraplexError(f"{name} differs from PEFT by {error_size:.2g} in log-probability")
        print(f"  equals PEFT on {len(_PROMPTS)} prompts, within {error_size:.1g}")


def _require_adapter(folder: Path) -> None:
    if not folder.is_dir():
        fault = "is a file" if folder.exists() else "does not exist"
        raise NotFoundError(
            f"{folder} {fault}. Name a folder that holds an {CONFIG_FILE}, "
            "or a hub id such as ORG/NAME"
        )
    if not (folder / CONFIG_FILE).is_file():
        hint = "Name the folder that PEFT's save_pretrained wrote"
        if inner := sorted(path.parent.name for path in folder.glob(f"*/{CONFIG_FILE}")):
            hint = f"Name one of the adapters in it, such as {folder / inner[0]}"
        elif (folder / "config.json").exists():
            hint = "It holds a whole model, which goes after --model"
        raise NotFoundError(f"{folder} has no {CONFIG_FILE}. {hint}")


def _make_reader(settings: Settings) -> AdapterReader:
    folder = locate_model(settings.model, weights=False)
    spec = read_spec(folder, settings)
    base = cache(lambda: Checkpoint(locate_model(settings.model), spec))
    text = TextReader(folder, TextRules.read(folder, None, settings.trust_remote_code))
    return AdapterReader(
        settings.model,
        spec,
        [Shard()],
        base,
        CpuKernels(1),
        text,
        max_bytes=settings.max_adapter_bytes,
    )


@torch.no_grad()
def _compare_with_peft(
    folder: Path, settings: Settings, adapter: Adapter, spec: ModelSpec
) -> float:
    """The largest gap in any token's log-probability, or between a greedy choice and the best."""
    if importlib.util.find_spec("peft") is None:
        raise LoraplexError("--verify needs PEFT: run `pip install peft`")
    import peft

    tokenizer = adapter.text.tokenizer
    prompts = [[*tokenizer.encode(text, special=True), *adapter.invocation] for text in _PROMPTS]
    neutral = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True, "stop": []}
    ask = partial(
        Request, adapter="it", sampling={"max_tokens": _NEW_TOKENS, "logprobs": 0, **neutral}
    )
    requests = [ask(input_ids=prompt) for prompt in prompts]
    pixels: list[dict[str, Any]] = [{} for _ in prompts]
    with Engine(replace(settings, adapter=(f"it={folder}",)), "cpu") as engine:
        if tokenizer.processor is not None and adapter.tower is not None:
            image, file = Image.radial_gradient("L").resize((256, 64)).convert("RGB"), io.BytesIO()
            image.save(file, "PNG")
            requests[-1] = ask(chunks=[Chunk(file.getvalue(), "image/png"), Chunk(_PROMPTS[-1])])
            prompts[-1], pixels[-1] = (
                engine.tokenize(requests[-1]),
                tokenizer.processor(image).tensors,
            )
        answers = engine.generate(requests)

    auto = "AutoModelForImageTextToText" if tokenizer.processor else "AutoModelForCausalLM"
    auto = getattr(spec.builder, "auto_class", auto)  # a hosted model's own
    # Some versions skip Gemma 2's cap on the scores, unless the attention is eager.
    base = getattr(transformers, auto).from_pretrained(
        settings.model,
        dtype=torch.float32,
        attn_implementation="eager",
        trust_remote_code=settings.trust_remote_code,
    )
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
