"""Every engine setting, once. Each is a flag of `loraplex serve` and a config.pbtxt parameter."""

import difflib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.paths import is_url, to_path
from loraplex.runtime.validation import Rule
from loraplex.runtime.values import (
    ALIASES,
    COUNT,
    FLAG,
    NAMES,
    PATH,
    SECONDS,
    SHARE,
    SHORTCUTS,
    SIZE,
    WEIGHTS,
    one_of,
)


def _setting(default: Any, rule: Rule, metavar: str, meaning: str) -> Any:
    return field(default=default, metadata={"rule": rule, "metavar": metavar, "help": meaning})


@dataclass(frozen=True)
class Settings:
    """What an engine serves, and with how much. Values may be text, such as memory="2GiB"."""

    model: str = _setting(
        MISSING,
        PATH,
        "MODEL",
        "the base model: a hub id or a folder (default: the one that the adapters name)",
    )
    adapters: str | None = _setting(
        None,
        PATH,
        "DIR",
        "serve each adapter under this folder, or under s3://, gs:// or az://BUCKET/PREFIX, by its "
        "relative path",
    )
    adapter: tuple[str, ...] = _setting(
        (),
        ALIASES,
        "NAME=TARGET",
        "also serve a folder, a hub id or another name as NAME. An empty TARGET is the base model",
    )
    pin: tuple[str, ...] = _setting((), NAMES, "NAME", "load at start, and never evict")
    allow_hub: tuple[str, ...] = _setting(
        (), NAMES, "PATTERN", "let requests name hub adapters that match, such as 'my-org/*'"
    )
    chat_template: str | None = _setting(
        None, PATH, "FILE", "a Jinja chat template, in place of the model's own"
    )
    baichuan_version: str | None = _setting(
        None, one_of("1", "2"), "1|2", "2 norms the head's rows (default: by the vocabulary)"
    )
    baichuan_positions: str | None = _setting(
        None, one_of("rope", "alibi"), "rope|alibi", "as the 7B or the 13B (default: by the size)"
    )
    dtype: str = _setting(
        "auto",
        one_of("auto", "float32", "bfloat16", "float16"),
        "TYPE",
        "auto (as stored), float32, bfloat16 or float16. CPU arithmetic is always float32",
    )
    quantize: str | None = _setting(
        None,
        one_of("int8", "w8a8", "nf4", "nf4-double"),
        "int8|w8a8|nf4|nf4-double",
        "round the base model's matrices to 8 bits, or to 4 as bitsandbytes does for QLoRA, "
        "without or with double quantisation. w8a8 also multiplies in integers. It changes the "
        "answers (default: none)",
    )
    tensor_parallel: int = _setting(
        1,
        COUNT,
        "N",
        "split each instance over this many GPUs, or CPU processes (default: 1)",
    )
    memory: int | None = _setting(
        None,
        SIZE,
        "SIZE",
        "the pool for KV cache and resident adapters, shared out among a device's instances "
        "and ranks "
        "(default: 1 to 4 GiB on the CPU, most of what is free on a GPU)",
    )
    host_cache: int | None = _setting(
        None,
        SIZE,
        "SIZE",
        "host memory for the adapters in use and lately used (default: 1GiB on the CPU, "
        "an eighth of RAM for each GPU)",
    )
    max_adapter_bytes: int = _setting(
        8 * 2**30, SIZE, "SIZE", "the largest weights file of an adapter (default: 8GiB)"
    )
    image_cache: int | None = _setting(
        None,
        SIZE,
        "SIZE",
        "host memory for encoded images (default: 256MiB on the CPU, 2GiB for each GPU)",
    )
    max_images: int = _setting(16, COUNT, "N", "images in one request (default: 16)")
    max_image_bytes: int = _setting(
        32 * 2**20, SIZE, "SIZE", "the largest image file (default: 32MiB)"
    )
    max_image_pixels: int = _setting(
        2**26, COUNT, "N", "the most pixels in an image (default: 67108864, or 8192 x 8192)"
    )
    threads: int | None = _setting(
        None, COUNT, "N", "CPU threads, shared out among instances (default: every core)"
    )
    share: float = _setting(
        1.0,
        SHARE,
        "FRACTION",
        "the part of the machine that memory, host_cache and threads take by default (default: 1)",
    )
    max_batch_tokens: int | None = _setting(
        None, COUNT, "N", "tokens in one step (default: 256 on the CPU, 4096 on a GPU)"
    )
    prefix_cache: str = _setting(
        "on",
        one_of("on", "off"),
        "on|off",
        "reuse the KV of prompts that start alike (default: on)",
    )
    draft_tokens: int | None = _setting(
        None,
        COUNT,
        "N",
        "guess up to N tokens a step by looking back in the prompt and answer (default: none)",
    )
    max_queue: int = _setting(
        2048, COUNT, "N", "requests that may wait on an instance (default: 2048)"
    )
    weight: tuple[str, ...] = _setting(
        (),
        WEIGHTS,
        "PATTERN=WEIGHT",
        "under contention, each adapter that matches gets that many shares of service (default: 1)",
    )
    accumulate_requests: int | None = _setting(
        None,
        COUNT,
        "K",
        "while requests are running, hold arrivals until this many wait (default: hold nothing)",
    )
    steps_between_polls: int | None = _setting(
        None,
        COUNT,
        "S",
        "while requests are running, hold arrivals until the first has waited this many steps "
        "(default: 128 with accumulate_requests, else hold nothing)",
    )
    max_running: int | None = _setting(
        None, COUNT, "N", "requests that may run at once (default: all that the pool holds)"
    )
    prefill_share: float | None = _setting(
        None,
        SHARE,
        "FRACTION",
        "the part of max_batch_tokens that prompts may take while others decode (default: 1 on a "
        "GPU, and on the CPU what makes the step about three times as long)",
    )
    timeout: float = _setting(
        600.0,
        SECONDS,
        "SECONDS",
        "the deadline of a request that sets no timeout_s (default: 600)",
    )
    step_timeout: float | None = _setting(
        None,
        SECONDS,
        "SECONDS",
        "`serve` restarts an engine whose step takes longer (default: 20, or more for a large "
        "model on the CPU)",
    )
    kernels: str = _setting(
        "auto",
        one_of("auto", "cpu", "triton", "reference"),
        "NAME",
        "auto (by device), cpu, triton or reference. For finding faults",
    )
    check_adapters: str | None = _setting(
        None,
        one_of("off", "warn", "strict"),
        "off|warn|strict",
        "at start, warn of refused adapters, or read them all and fail on one (default: warn in "
        "Triton, else off)",
    )
    model_impl: str = _setting(
        "auto",
        one_of("auto", "native", "transformers"),
        "auto|native|transformers",
        "run the model on Loraplex's own blocks, or on transformers' code (default: native if it "
        "can be)",
    )
    trust_remote_code: bool = _setting(
        False, FLAG, "", "run the Python code in the model's own folder or repository"
    )
    kv_cache_dtype: str = _setting(
        "auto",
        one_of("auto", "bfloat16", "fp8"),
        "auto|bfloat16|fp8",
        "keep keys and values in fewer bits, which changes the answers (default: as the "
        "arithmetic)",
    )
    disable: tuple[str, ...] = _setting(
        (),
        SHORTCUTS,
        "joined-lora|run-ahead",
        "turn off that shortcut on a GPU. For finding faults, and for timing it",
    )
    disk_cache: int = _setting(
        20 * 2**30, SIZE, "SIZE", "disk space for the adapters of a bucket (default: 20GiB)"
    )
    disk_cache_dir: str | None = _setting(
        None, PATH, "DIR", "where they are kept (default: ~/.cache/loraplex/adapters)"
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is not None or setting.default is not None:
                checked = setting.metadata["rule"](setting.name, value)
                object.__setattr__(self, setting.name, checked)

    def anchored(self, home: Path) -> "Settings":
        """With the paths that are relative to `home` made absolute. Hub ids and names stay."""

        def anchor(text: str, *, always: bool = False) -> str:
            # Path.expanduser raises for a user that does not exist.
            path = home / os.path.expanduser(to_path(text))  # noqa: PTH111
            return str(path) if always or path.is_dir() else text

        is_bucket = is_url(self.adapters or "")
        root = self.adapters if is_bucket else self.adapters and anchor(self.adapters, always=True)
        pairs = [alias.partition("=")[::2] for alias in self.adapter]

        def anchor_target(text: str) -> str:
            """A folder beside `home` may be called what an adapter is, and then the name wins."""
            is_path = text.startswith(("/", ".", "~"))
            is_name = (
                not text
                or text in dict(pairs)
                or (root and (to_path(root) / to_path(text)).is_dir())
            )
            return text if is_name and not is_path else anchor(text)

        return replace(
            self,
            model=anchor(self.model),
            adapters=root,
            disk_cache_dir=self.disk_cache_dir and anchor(self.disk_cache_dir, always=True),
            chat_template=self.chat_template and anchor(self.chat_template, always=True),
            adapter=tuple(f"{name}={anchor_target(target)}" for name, target in pairs),
        )

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any], also: Sequence[str] = ()) -> "Settings":
        """An empty value means the default. `also` are names that the caller reads itself."""
        known = [setting.name for setting in fields(cls)]
        for name in parameters:
            if name not in known:
                near = difflib.get_close_matches(str(name)[:40], [*known, *also], 1, 0.75)
                listing = f"The settings are {', '.join([*known, *also])}"
                hint = f"Did you mean {near[0]!r}?" if near else listing
                raise InvalidArgumentError(f"unknown setting {shown(name)}. {hint}")
        given = {name: value for name, value in parameters.items() if value not in ("", None)}
        if "model" not in given:
            raise InvalidArgumentError("the setting 'model' is required")
        return cls(**given)

    def to_parameters(self) -> dict[str, str]:
        """Every setting as text, left empty where it has its default."""
        values = ((setting, getattr(self, setting.name)) for setting in fields(self))
        return {s.name: "" if value == s.default else _as_text(value) for s, value in values}


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, tuple) else str(value)
