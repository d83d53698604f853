"""The subcommands of `loraplex adapters` that change a server's adapters."""

import argparse
import datetime
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from loraplex.launch.ask import print_table
from loraplex.launch.ignored import warn
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex_client.gateway.options import KEY_VARIABLES
from loraplex_client.gateway_http import DEFAULT_GATEWAY, call_gateway
from loraplex_client.inputs import DEFAULT_MODEL, DEFAULT_URL
from loraplex_client.uploads import admin_route, push_adapter


def add_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(metavar="push|remove|history|rollback|alias")

    def command(name: str, run: Callable[..., None], summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(run=run)
        # Under the same dest, a default would overwrite a flag that came before the subcommand.
        sub.add_argument(
            "--url",
            dest="gateway",
            default=DEFAULT_GATEWAY,
            metavar="URL",
            help="the gateway (%(default)s)",
        )
        sub.add_argument("--admin-key", metavar="KEY", help="default: $LORAPLEX_ADMIN_KEY")
        unset = argparse.SUPPRESS
        sub.add_argument("--api-key", metavar="KEY", default=unset, help="a tenant's, in its place")
        sub.add_argument(
            "--json", action="store_true", default=unset, help="print the whole answer"
        )
        return sub

    sub = command("push", _push, "add an adapter, or a new version of one")
    sub.add_argument("folder", type=Path, metavar="FOLDER")
    sub.add_argument("adapter", nargs="?", metavar="NAME", help="default: the folder's name")
    sub = command("remove", _remove, "delete an adapter, with all its versions")
    sub.add_argument("adapter", metavar="NAME")
    sub = command("history", _history, "list an adapter's versions")
    sub.add_argument("adapter", metavar="NAME")
    sub = command("rollback", _roll_back, "make another version the current one")
    sub.add_argument("adapter", metavar="NAME")
    sub.add_argument(
        "number", nargs="?", type=int, metavar="VERSION", help="default: the one before"
    )
    sub = command("alias", _alias, "point a name at an adapter, or split its traffic")
    sub.add_argument("adapter", metavar="NAME")
    sub.add_argument("targets", nargs="*", metavar="TARGET[=WEIGHT]")
    sub.add_argument("--remove", action="store_true", help="delete the alias")


def admin_key(args: argparse.Namespace) -> str | None:
    """Flags win over variables, and the admin's key over a tenant's."""
    variables = (os.environ.get(KEY_VARIABLES[name]) for name in ("admin_key", "api_key"))
    return next(filter(None, (args.admin_key, args.api_key, *variables)), None)


def _push(args: argparse.Namespace) -> None:
    name = args.adapter or args.folder.resolve().name
    verdict = push_adapter(_gateway(args), _key(args), name, args.folder)
    version = f" as version {verdict['version']}" if "version" in verdict else ""
    warnings = [["warning:", warning] for warning in verdict["warnings"]]
    _show(args, verdict, [["pushed", f"{name} ({verdict['digest'][:12]}){version}"], *warnings])


def _remove(args: argparse.Namespace) -> None:
    _show(args, _call(args, "DELETE", "adapters"), [["removed", args.adapter]])


def _history(args: argparse.Namespace) -> None:
    versions, rows = _call(args, "GET", "adapters", "/versions")["data"], []
    for each in versions:
        created = f"{datetime.datetime.fromtimestamp(each['created'], datetime.UTC):%F %T}"
        digest = (each["digest"] or "-")[:12]
        rows.append([str(each["version"]), digest, created, "current" * each["current"]])
    _show(args, versions, [["VERSION", "DIGEST", "CREATED (UTC)", ""], *rows])


def _roll_back(args: argparse.Namespace) -> None:
    answer = _call(args, "POST", "adapters", "/rollback", json={"version": args.number})
    _show(args, answer, [[f"{args.adapter} is now version {answer['version']}"]])


def _alias(args: argparse.Namespace) -> None:
    if args.remove == bool(args.targets):
        raise InvalidArgumentError("give either targets, as in support@3=0.9, or --remove")
    if args.remove:
        return _show(args, _call(args, "DELETE", "aliases"), [["removed", args.adapter]])
    targets = dict(map(_read_target, args.targets))
    if len(targets) < len(args.targets):
        raise InvalidArgumentError("a target is given twice")
    answer, total = _call(args, "PUT", "aliases", json={"targets": targets}), sum(targets.values())
    rows = [[args.adapter, f"{weight / total:.0%}", name] for name, weight in targets.items()]
    return _show(args, answer, rows)


def _read_target(text: str) -> tuple[str, float]:
    """A name may hold = too, as in lr=0.1, and then needs a weight."""
    name, sign, weight = text.rpartition("=")
    try:
        if sign and not 0 <= float(weight) <= 1e9:
            raise InvalidArgumentError(f"the weight of {shown(name)} must be from 0 to 1e9")
        return (name, float(weight)) if sign else (text, 1)
    except ValueError:
        return text, 1


def _call(
    args: argparse.Namespace, method: str, kind: str, ending: str = "", **options: Any
) -> Any:
    route = admin_route(kind, args.adapter) + ending
    return call_gateway(method, _gateway(args), _key(args), route, **options)


def _show(args: argparse.Namespace, answer: Any, rows: Sequence[Sequence[str]]) -> None:
    if args.json:
        print(json.dumps(answer, indent=2))
    else:
        print_table(rows)


def _gateway(args: argparse.Namespace) -> str:
    """Reads the flags of `adapters` that came before the subcommand."""
    if args.name != DEFAULT_MODEL:
        warn(f"--name does nothing here. With several models, call the adapter {args.name}/NAME")
    if args.url == DEFAULT_URL or args.gateway != DEFAULT_GATEWAY:
        return args.gateway
    if not args.url.startswith(("http://", "https://")):
        raise InvalidArgumentError(
            f"uploads go to the gateway, so --url is such as {DEFAULT_GATEWAY}"
        )
    return args.url


def _key(args: argparse.Namespace) -> str:
    if not (key := admin_key(args)) or not key.isascii():
        raise InvalidArgumentError("give the server's --admin-key, or set LORAPLEX_ADMIN_KEY")
    return key
