"""The `loraplex` command's arguments."""

import argparse
import os
import sys
from collections.abc import Iterable
from dataclasses import MISSING, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import loraplex_client
from loraplex.launch import ask, bench, ignored, manage, top, usage
from loraplex.launch.config_file import read_config_file
from loraplex.launch.exposure import old_triton_warning
from loraplex.launch.from_vllm import read_vllm_model
from loraplex.launch.repository import OPTIONS, TritonModel, write_model
from loraplex.launch.serve import serve
from loraplex.launch.server_options import ServerOptions
from loraplex.launch.triton_binary import EMBEDDED_VERSION, triton_command
from loraplex.runtime.errors import InvalidArgumentError, LoraplexError, shown
from loraplex.runtime.settings import Settings
from loraplex_client.gateway import command as gateway
from loraplex_client.inputs import DEFAULT_MODEL, DEFAULT_URL


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        if argv[:1] == ["tritonserver"]:  # argparse would take Triton's flags for its own
            _tritonserver(argv[1:])
        args = _parse(argv)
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


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    # Before Python 3.12.7, argparse finds MODEL only if it directly follows INPUT.
    if args.run is _batch and not args.model and rest and not rest[0].startswith("-"):
        args.model = rest.pop(0)
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return args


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

    sub = command("serve", _serve, "serve models and their adapters from a Triton server")
    _add_model_flags(sub)
    sub.add_argument("--host", help=f"for every port (default: {ServerOptions.host})")
    sub.add_argument(
        "--triton-host",
        help="for Triton's own ports (default: --host, or 127.0.0.1 if a key is set)",
    )
    for name in ("http", "grpc", "metrics"):
        port = getattr(ServerOptions, f"{name}_port")
        sub.add_argument(f"--{name}-port", type=int, metavar="N", help=f"(default: {port})")
    sub.add_argument(
        "--model-control",
        action="store_true",
        default=None,
        help="let callers load and unload models. Triton then runs any code that a caller sends",
    )
    gateway.add_access_flags(sub)
    sub.add_argument(
        "--admin-key", metavar="KEY", help="allows uploads (default: $LORAPLEX_ADMIN_KEY)"
    )
    sub.add_argument("--max-upload", metavar="SIZE", help=f"(default: {ServerOptions.max_upload})")
    sub.add_argument(
        "--keep-versions",
        type=int,
        metavar="N",
        help=f"of each pushed adapter (default: {ServerOptions.keep_versions})",
    )
    sub.add_argument("--load-from", metavar="ROOT", help="let trainers load adapters from under it")
    gateway.add_record_flags(sub)
    sub.add_argument(
        "--drain-seconds",
        type=int,
        metavar="N",
        help=f"for open requests to finish after SIGTERM (default: {ServerOptions.drain_seconds})",
    )
    sub.add_argument(
        "--strict",
        action="store_true",
        default=None,
        help="read every adapter first, and exit if one is refused",
    )
    sub.add_argument("--verbose", action="store_true", help="show all of Triton's log")

    sub = command("init", _init, "write a model repository for a stock tritonserver")
    _add_model_flags(sub)
    sub.add_argument("-o", "--output", type=Path, required=True, metavar="REPO")
    sub.add_argument(
        "--from-vllm",
        type=Path,
        metavar="DIR",
        help="in place of MODEL, a model of Triton's vLLM backend, for its clients to call",
    )

    sub = command("gateway", gateway.from_flags, "serve OpenAI's API in front of a remote Triton")
    gateway.add_flags(sub)

    top.add_flags(command("top", top.top, "show a running server's metrics, live"))

    command("tritonserver", None, "run tritonserver with these arguments, set up for Loraplex")

    sub = command("generate", ask.generate, "stream an answer from a running server")
    sub.add_argument("prompt", help="a user's message, or - to read it from standard input")
    sub.add_argument("-a", "--adapter", metavar="NAME", help="default: the base model")
    sub.add_argument(
        "--image",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="show it before the prompt. May be repeated",
    )
    form = sub.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="a system message")
    form.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    sub.add_argument("--max-tokens", type=int, metavar="N")
    sub.add_argument("--temperature", type=float, metavar="T")
    sub.add_argument("--seed", type=int, metavar="N")
    sub.add_argument("--sampling", default="{}", metavar="JSON", help="any other sampling keys")
    _add_server_flags(sub)

    sub = command("adapters", ask.list_adapters, "list a server's adapters, or change them")
    sub.add_argument("--json", action="store_true", help="print the server's whole answer")
    _add_server_flags(sub)
    manage.add_commands(sub)

    usage.add_flags(command("usage", usage.usage, "count requests and tokens, for billing"))

    sub = command("models", ask.list_models, "list a running server's base models")
    sub.add_argument("--load", metavar="NAME", help="first load this one (needs --model-control)")
    sub.add_argument("--unload", metavar="NAME", help="first unload this one")
    _add_url_flags(sub)

    sub = command("bench", bench.bench, "measure a running server under load")
    bench.add_flags(sub)
    _add_server_flags(sub)

    sub = command("batch", _batch, "answer a file of requests, in OpenAI's batch format")
    sub.add_argument("input", metavar="INPUT", help="a file of JSON lines, or - for standard input")
    sub.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="which a second run completes",
    )
    sub.add_argument("--url", help="a gateway. Without it, the command runs an engine of its own")
    sub.add_argument("--api-key", metavar="KEY", help="for --url (default: $LORAPLEX_API_KEY)")
    sub.add_argument(
        "--concurrency",
        type=bench.count,
        default=128,
        metavar="N",
        help="open requests (%(default)s)",
    )
    sub.add_argument(
        "--model", dest="model_flag", metavar="MODEL", help="another spelling of MODEL"
    )
    _add_model_flags(sub)

    sub = command("check", _check, "say whether an adapter can be served, with no server")
    sub.add_argument("adapter", metavar="ADAPTER", help="a folder or a hub id")
    sub.add_argument(
        "--model", help="a hub id or a folder (default: the one that the adapter names)"
    )
    sub.add_argument("--quantize", metavar="FORMAT", help="as for serve")
    sub.add_argument("--baichuan-version", metavar="1|2", help="as for serve")
    sub.add_argument("--trust-remote-code", action="store_true", help="as for serve")
    sub.add_argument("--verify", action="store_true", help="also compare its answers with PEFT's")
    return parser


class _Setting(argparse.Action):
    """Stores the value, and warns of two slips that would go unseen."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        if flag and value == "":
            ignored.warn(f"{flag} is empty, so it has its default")
        elif self.dest == "adapters" and args.adapters not in (None, value):
            ignored.warn(
                f"--adapters takes one folder, so {args.adapters} is not served. "
                "Link to it from the other, or name its adapters with --adapter"
            )
        setattr(args, self.dest, value)


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    for setting in fields(Settings):
        flag = setting.name if setting.default is MISSING else f"--{setting.name.replace('_', '-')}"
        if setting.default is False:
            parser.add_argument(
                flag, action="store_const", const=True, help=setting.metadata["help"]
            )
            continue
        parser.add_argument(
            flag,
            action="append" if setting.default == () else _Setting,
            nargs="?" if setting.default is MISSING else None,
            metavar=setting.metadata["metavar"],
            help=setting.metadata["help"],
        )
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="in place of MODEL, a TOML file with several models. Flags win over it, for each one",
    )
    parser.add_argument("--name", help=f"in Triton (default: {DEFAULT_MODEL})")
    parser.add_argument(
        "--device",
        help="auto (every GPU, else the CPU), cpu, cuda (every GPU), or a list such as cuda:0,1",
    )
    parser.add_argument("--instances", metavar="N", help="engines on each device (default: 1)")
    parser.add_argument(
        "--queue-delay-ms",
        metavar="MS",
        help="how long Triton's batcher waits to group arrivals (default: 0)",
    )


def _add_server_flags(parser: argparse.ArgumentParser) -> None:
    _add_url_flags(parser)
    parser.add_argument("--name", default=DEFAULT_MODEL, help="the model's name in Triton")


def _add_url_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", default=DEFAULT_URL, help="a gateway, or Triton's grpc:// or http:// (%(default)s)"
    )
    parser.add_argument(
        "--api-key", metavar="KEY", help="for a gateway (default: $LORAPLEX_API_KEY)"
    )


def _given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def _model_flags(args: argparse.Namespace) -> dict[str, Any]:
    return _given(args, [*OPTIONS, *(setting.name for setting in fields(Settings))])


def _read_models(args: argparse.Namespace) -> tuple[list[TritonModel], dict[str, Any]]:
    """The models, and what a config file says of the server."""
    flags = _model_flags(args)
    if args.config is None and args.model is None and (args.adapters or args.adapter):
        flags["model"] = args.model = _find_base(flags)
    if (args.config is None) == (args.model is None) or (args.config and args.name):
        raise InvalidArgumentError(
            "give either MODEL or --adapters DIR, perhaps with --name, or --config FILE"
        )
    if args.model and args.model.endswith(".toml") and Path(args.model).is_file():
        raise InvalidArgumentError(f"MODEL is a folder or a hub id. Give --config {args.model}")
    if args.config is None:
        name = DEFAULT_MODEL if args.name is None else args.name
        return [TritonModel.from_options(name, flags, Path.cwd())], {}
    # A flag's paths start here, and the file's own start at its folder.
    own = {name: value for name, value in flags.items() if name not in OPTIONS}
    here = Settings.from_parameters(own | {"model": "."}).anchored(Path.cwd())
    return read_config_file(args.config, flags | {name: getattr(here, name) for name in own})


def _find_base(flags: dict[str, Any]) -> str:
    from loraplex.launch.base_model import SeveralBasesError, find_base  # which brings torch

    settings = TritonModel.from_options(DEFAULT_MODEL, flags | {"model": "."}, Path.cwd()).settings
    try:
        base = find_base(settings)
    except SeveralBasesError as error:
        print(error.config, flush=True)
        raise
    print(f"The base model is {shown(base)}, as the adapters' configs say", file=sys.stderr)
    return base


def _serve(args: argparse.Namespace) -> None:
    models, options = _read_models(args)
    options |= _given(args, (option.name for option in fields(ServerOptions)))
    serve(models, ServerOptions.from_options(options), verbose=args.verbose)


def _batch(args: argparse.Namespace) -> None:
    from loraplex.launch.batch.command import batch  # which brings FastAPI

    args.model = args.model or args.model_flag
    if args.url and (given := [*_model_flags(args), *_given(args, ("config", "name"))]):
        raise InvalidArgumentError(f"{given[0]} is for an engine of its own, so leave out --url")
    batch(args, [] if args.url else _read_models(args)[0])


def _tritonserver(arguments: list[str]) -> None:
    command = triton_command(arguments)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("http", "grpc"):
        parser.add_argument(f"--{name}-address", default="0.0.0.0")  # as in Triton
    addresses = vars(parser.parse_known_args(arguments)[0]).values()
    if command.is_embedded and arguments and "--help" not in arguments:
        warnings = (old_triton_warning(EMBEDDED_VERSION, x.strip("[]")) for x in addresses)
        if warning := next(filter(None, warnings), None):
            ignored.warn(warning)
    os.execve(command.argv[0], command.argv, command.env)


def _check(args: argparse.Namespace) -> None:
    from loraplex.launch.check import check  # which brings torch

    check(
        args.adapter,
        Settings(
            args.model or ".",
            quantize=args.quantize,
            baichuan_version=args.baichuan_version,
            trust_remote_code=args.trust_remote_code,
        ),
        verify=args.verify,
        finds_model=not args.model,
    )


def _init(args: argparse.Namespace) -> None:
    server: dict[str, Any] = {}
    if args.from_vllm is None:
        models, server = _read_models(args)
    elif args.config:
        raise InvalidArgumentError("give either --from-vllm or --config")
    else:
        name, options, left_out = read_vllm_model(args.from_vllm, _model_flags(args))
        model = TritonModel.from_options(args.name or name, options, Path.cwd())
        models = [replace(model, dialect="vllm")]
        print(*(f"Not carried over: {line}\n" for line in left_out), sep="", end="")
    for warning in dict.fromkeys(ignored.by_init(models, server)):
        ignored.warn(warning)
    configs = ", ".join(str(write_model(args.output, model)) for model in models)
    print(f"Wrote {configs}. Serve it with: loraplex tritonserver --model-repository {args.output}")
