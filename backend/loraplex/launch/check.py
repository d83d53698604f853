"""`loraplex check`: the server's verdict on an adapter, with no server."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from loraplex.adapters.cache.hub import download_adapter
from loraplex.adapters.cache.resolver import is_hub_id
from loraplex.adapters.peft.files import Stamp
from loraplex.adapters.peft.reader import AdapterReader, check_size, refusal
from loraplex.adapters.peft.readouts import ReadoutReader
from loraplex.adapters.peft.text import TextReader
from loraplex.kernels.cpu.backend import CpuKernels
from loraplex.launch.base_model import named_base, require_usable
from loraplex.launch.verify import PROMPTS, compare_with_peft
from loraplex.layers.sharding import Group, Shard
from loraplex.loading.checkpoint import Checkpoint
from loraplex.loading.download import locate_model
from loraplex.loading.weights import CheckpointLoader
from loraplex.models.choice import read_spec
from loraplex.models.hosted.builder import HostedBuilder
from loraplex.models.protocol import BaseWeights
from loraplex.registry.files import CONFIG_FILE
from loraplex.runtime.errors import InvalidArgumentError, LoraplexError, NotFoundError
from loraplex.runtime.settings import Settings
from loraplex.runtime.values import format_size
from loraplex.text.tokenizer import TextRules

_TOLERANCE = 2e-3


def check(name: str, settings: Settings, *, verify: bool, finds_model: bool = False) -> None:
    """Raises the error that a request for the adapter would get.

    With `finds_model`, the adapter's own base takes the place of the settings' model.
    """
    folder = Path(name).expanduser().absolute()
    if folder.exists() or not is_hub_id(name):
        _require_adapter(folder)
    else:
        try:
            folder = download_adapter(name, partial(check_size, settings.max_adapter_bytes))
        except InvalidArgumentError as error:
            raise refusal(name, error) from None
        except LoraplexError as error:
            raise type(error)(f"there is no folder {folder}. As a hub id: {error}") from None
    if finds_model:
        settings = replace(settings, model=require_usable(named_base(folder), "--model", settings))
    model, reader = settings.model, _make_reader(settings)
    stamp = Stamp.of(folder)
    try:
        adapter = reader.read(folder, stamp)
    except (InvalidArgumentError, OSError) as error:
        raise refusal(name, error) from None
    config, _ = reader.check_config((folder / CONFIG_FILE).read_bytes())
    facts = [
        ("task", ", ".join(adapter.tasks or ["the base model's"])),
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
        if adapter.tasks or adapter.virtual or reader.model.kind != "decoder":
            raise InvalidArgumentError(
                "--verify covers only adapters that generate on a causal model, with no virtual "
                "tokens"
            )
        error_size = compare_with_peft(folder, settings, adapter, reader.model)
        if not error_size <= _TOLERANCE:
            raise LoraplexError(f"{name} differs from PEFT by {error_size:.2g} in log-probability")
        print(f"  equals PEFT on {len(PROMPTS)} prompts, within {error_size:.1g}")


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
    spec, kernels = read_spec(folder, settings), CpuKernels(1)

    @cache
    def base() -> BaseWeights:
        checkpoint = Checkpoint(locate_model(settings.model), spec)
        loader = CheckpointLoader(checkpoint, kernels, Shard(), Group(), settings.quantize, None)
        if isinstance(spec.builder, HostedBuilder):
            spec.builder.open(loader)
        return loader.base

    text = TextReader(folder, TextRules.read(folder, None, settings.trust_remote_code))
    return AdapterReader(
        settings.model,
        spec,
        [Shard()],
        base,
        kernels,
        text,
        ReadoutReader(folder, spec, base),
        max_bytes=settings.max_adapter_bytes,
        quantize=settings.quantize,
    )
