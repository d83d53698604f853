"""The commands that talk to a running server."""

import argparse
import sys
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from loraplex.errors import InvalidArgumentError
from loraplex.parsing import parse_object
from loraplex_client import Client


def generate(args: argparse.Namespace) -> None:
    prompt: Any = sys.stdin.read() if args.prompt == "-" else args.prompt
    sampling = parse_object(args.sampling, "--sampling")
    for key in ("max_tokens", "temperature", "seed"):
        if getattr(args, key) is not None:
            sampling[key] = getattr(args, key)
    if sampling.get("n") not in (None, 1):
        raise InvalidArgumentError("this command shows one sample, so n must be 1")
    with Client(args.url, args.name) as client:
        if args.system or (not args.raw and client.info()["has_chat_template"]):
            system = [{"role": "system", "content": args.system}] if args.system else []
            prompt = [*system, {"role": "user", "content": prompt}]
        with client.stream(prompt, args.adapter, **sampling) as stream:
            for piece in stream:
                print(piece.text, end="", flush=True)
    print()


def list_adapters(args: argparse.Namespace) -> None:
    with Client(args.url, args.name) as client:
        adapters = client.adapters()
    table = Table("name", "rank", "refused because", box=None)
    for adapter in adapters:
        table.add_row(*(Text(str(adapter.get(key, ""))) for key in ("name", "rank", "error")))
    Console().print(table)
