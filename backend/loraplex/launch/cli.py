"""The `loraplex` command's arguments."""

import argparse
import os
import sys
from dataclasses import MISSING, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

import loraplex_client
from loraplex.errors import InvalidArgumentError, LoraplexError
from loraplex.launch import ask
from loraplex.launch.repository import TritonModel, write_model
from loraplex.launch.serve import Ports, serve
from loraplex.launch.triton_binary import triton_command
from loraplex.settings import Settings
from loraplex_client.inputs import DEFAULT_MODEL, DEFAULT_URL


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        if argv[:1] == ["tritonserver"]:  # argparse would take Triton's flags for its own
            command = triton_command(argv[1:])
            os.execve(command.argv[0], command.argv, command.env)
        args = _parser().parse_args(argv)
        args.run(args)
    except (LoraplexError, loraplex_client.LoraplexError) as error:
        print(f"loraplex: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="loraplex", description="Serve many LoRA adapters from one copy of a base model."
    )
    parser.add_argument("--version", action="version", version=version("loraplex"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(run=run)
        return sub

    sub = command("serve", _serve, "serve a model and its adapters from a Triton server")
    _add_model_flags(sub)
    sub.add_argument("--host", default="127.0.0.1", help="for every port (default: %(default)s)")
    for name, port in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        sub.add_argument(f"--{name}-port", type=int, default=port, metavar="N", help=f"({port})")
    sub.add_argument("--verbose", action="store_true", help="show all of Triton's log")

    sub = command("init", _init, "write a model repository for a stock tritonserver")
    _add_model_flags(sub)
    sub.add_argument("-o", "--output", type=Path, required=True, metavar="REPO")

    command("tritonserver", None, "run tritonserver with these arguments, set up for Loraplex")

    sub = command("generate", ask.generate, "stream an answer from a running server")
    sub.add_argument("prompt", help="a user's message, or - to read it from standard input")
    sub.add_argument("-a", "--adapter", metavar="NAME", help="default: the base model")
    form = sub.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="a system message")
    form.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    sub.add_argument("--max-tokens", type=int, metavar="N")
    sub.add_argument("--temperature", type=float, metavar="T")
    sub.add_argument("--seed", type=int, metavar="N")
    sub.add_argument("--sampling", default="{}", metavar="JSON", help="any other sampling keys")
    _add_server_flags(sub)

    sub = command("adapters", ask.list_adapters, "list a running server's adapters")
    sub.add_argument("--json", action="store_true", help="print the server's whole answer")
    _add_server_flags(sub)

    sub = command("check", _check, "say whether an adapter can be served, with no server")
    sub.add_argument("adapter", metavar="ADAPTER", help="a folder or a hub id")
    sub.add_argument("--model", required=True, help="the base model: a hub id or a folder")
    sub.add_argument("--verify", action="store_true", help="also compare its answers with PEFT's")
    return parser


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    for setting in fields(Settings):
        flag = setting.name if setting.default is MISSING else f"--{setting.name.replace('_', '-')}"
        parser.add_argument(
            flag,
            action="append" if setting.default == () else "store",
            metavar=setting.metadata["metavar"],
            help=setting.metadata["help"],
        )
    parser.add_argument("--name", default=DEFAULT_MODEL, help="in Triton (default: %(default)s)")
    parser.add_argument(
        "--device",
        default="auto",
        help="auto (every GPU, else the CPU), cpu, cuda (every GPU), or a list such as cuda:0,1",
    )
    parser.add_argument("--instances", default="1", metavar="N", help="engines on each device (1)")


def _add_server_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default=DEFAULT_URL, help="grpc:// or http:// (%(default)s)")
    parser.add_argument("--name", default=DEFAULT_MODEL, help="the model's name in Triton")


def _triton_model(args: argparse.Namespace) -> TritonModel:
    """Paths become absolute, since the repository is read from elsewhere."""
    settings = Settings.from_parameters({s.name: getattr(args, s.name) for s in fields(Settings)})
    settings = settings.anchored(Path.cwd())
    if settings.adapters and not Path(settings.adapters).is_dir():
        raise InvalidArgumentError(f"the adapter folder {settings.adapters} does not exist")
    if not args.instances.isdecimal() or int(args.instances) < 1:
        raise InvalidArgumentError(f"--instances must be 1 or more, not {args.instances!r}")
    return TritonModel(settings, args.name, args.device, int(args.instances))


def _serve(args: argparse.Namespace) -> None:
    ports = Ports(args.host, args.http_port, args.grpc_port, args.metrics_port)
    serve(_triton_model(args), ports, verbose=args.verbose)


def _check(args: argparse.Namespace) -> None:
    from loraplex.launch.check import check  # which brings torch

    check(args.adapter, args.model, verify=args.verify)


def _init(args: argparse.Namespace) -> None:
    config = write_model(args.output, _triton_model(args))
    print(f"Wrote {config}. Serve it with: loraplex tritonserver --model-repository {args.output}")
