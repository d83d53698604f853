"""The commands that talk to a running server."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

import loraplex_client
from loraplex.launch.ignored import warn
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.runtime.parsing import parse_object
from loraplex.runtime.values import format_size
from loraplex_client import Client
from loraplex_client.gateway.options import KEY_VARIABLES
from loraplex_client.gateway_client import GatewayClient, is_gateway
from loraplex_client.inputs import DEFAULT_MODEL


def connect(args: argparse.Namespace) -> Client | GatewayClient:
    """To whichever of Triton and a gateway is at --url."""
    name = getattr(args, "name", DEFAULT_MODEL)
    return (
        GatewayClient(args.url, name, api_key(args))
        if is_gateway(args.url)
        else Client(args.url, name)
    )


def api_key(args: argparse.Namespace) -> str | None:
    variables = (os.environ.get(variable) for variable in KEY_VARIABLES.values())
    return next(filter(None, (args.api_key, *variables)), None)


def generate(args: argparse.Namespace) -> None:
    prompt: Any = _read_input() if args.prompt == "-" else args.prompt
    sampling = parse_object(args.sampling, "--sampling")
    for key in ("max_tokens", "temperature", "seed"):
        if getattr(args, key) is not None:
            sampling[key] = getattr(args, key)
    if sampling.get("n") not in (None, 1):
        raise InvalidArgumentError("this command shows one sample, so n must be 1")
    if clashes := sampling.keys() & {"self", "prompt", "adapter"}:
        raise InvalidArgumentError(
            f"{min(clashes)} is no sampling key. The prompt is an argument, and --adapter a flag"
        )
    for key in ("logprobs", "prompt_logprobs"):
        if sampling.get(key) is not None:
            warn(f"this command shows only text. For {key}, use the Python client")
    with connect(args) as client:
        # The server would pass over the chunks, and answer as if it had seen them.
        if args.image and not client.info()["takes_images"]:
            raise InvalidArgumentError(f"the model {args.name} takes no images")
        if args.system or (not args.raw and _has_template(client, args.adapter)):
            # An empty one still takes the place of the template's own.
            system = [] if args.system is None else [{"role": "system", "content": args.system}]
            images = [{"type": "image", "image": path} for path in args.image]
            content = [*images, {"type": "text", "text": prompt}]
            prompt = [*system, {"role": "user", "content": content}]
        elif args.image:
            prompt = [*args.image, prompt]
        with client.stream(prompt, args.adapter, **sampling) as stream:
            for piece in stream:
                print(piece.text, end="", flush=True)
    print()


def _read_input() -> str:
    try:
        return sys.stdin.read().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"standard input is not {error.encoding}") from None


def _has_template(client: Client | GatewayClient, adapter: str | None) -> bool:
    """An adapter may bring one where the base model has none."""
    try:
        return bool(client.tokenize([{"role": "user", "content": "?"}], adapter))
    except loraplex_client.InvalidArgumentError as error:
        return error.reason != "no_chat_template"


def list_adapters(args: argparse.Namespace) -> None:
    with connect(args) as client:
        adapters = client.adapters()
    if args.json:
        print(json.dumps(adapters, indent=2))
        return
    rows = [("NAME", "RANK", "SIZE", "TIER", "DIGEST", "")]
    for adapter in adapters:
        notes = [f"refused: {adapter['error']}"] if "error" in adapter else []
        notes += [f"{key}: {adapter[key]}" for key in ("version", "task") if key in adapter]
        notes += [f"{name or '(base)'}={x:g}" for name, x in adapter.get("targets", {}).items()]
        notes += ["pinned"] * adapter.get("pinned", False) + adapter.get("warnings", [])
        size = format_size(adapter["size"]) if "size" in adapter else "-"
        rank, tier, digest = (str(adapter.get(key, "-")) for key in ("rank", "tier", "digest"))
        rows.append((adapter["name"], rank, size, tier, digest[:12], "; ".join(notes)))
    print_table(rows)


def list_models(args: argparse.Namespace) -> None:
    with connect(args) as client:
        if isinstance(client, Client):
            if args.unload:
                client.unload_model(args.unload)
            if args.load:
                client.load_model(args.load)
        elif args.load or args.unload:
            raise InvalidArgumentError("a gateway loads no models. Give Triton's own --url")
        models = client.models()
    rows = [["NAME", "STATE", "CONTEXT", "BASE MODEL"]]
    for model in models:
        facts = (str(model.get(key, "-")) for key in ("name", "state", "context_length"))
        rows.append([*facts, model.get("model") or model["reason"]])
    print_table(rows)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, note in rows:
        line = "  ".join([*map(str.ljust, cells, widths), note]).rstrip()
        print("".join(c if c.isprintable() else repr(c)[1:-1] for c in line))
