"""Describes the installed Loraplex's Python API and commands, and compares two descriptions."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import os
import pkgutil
import re
import sys
import typing
from unittest import mock

PACKAGES = ("loraplex", "loraplex_client")
_PROTOCOLS = {
    *("__enter__", "__exit__", "__iter__", "__next__"),
    *("__aenter__", "__aexit__", "__aiter__", "__anext__"),
}
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_NAMED = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")


def exports(package):
    module = importlib.import_module(package)
    return {name: getattr(module, name) for name in module.__all__}


def returned_types(values):
    """The project's classes that those classes and functions hand out, however deeply nested."""
    found, pending = set(), [hint for value in values for hint in _result_hints(value)]
    while pending:
        hint = pending.pop()
        pending += hint if isinstance(hint, list) else typing.get_args(hint)
        kind = typing.get_origin(hint) or hint
        if inspect.isclass(kind) and _is_ours(kind) and kind not in found:
            found.add(kind)
            pending += _result_hints(kind)
    return found


def _is_ours(kind):
    return kind.__module__.partition(".")[0] in PACKAGES


def _result_hints(value):
    if not inspect.isclass(value):
        return [typing.get_type_hints(value).get("return")]
    hints = [hint for name, hint in typing.get_type_hints(value).items() if name[0] != "_"]
    for member in _members(value).values():
        function = member.fget if isinstance(member, property) else member
        hints += _result_hints(function) if inspect.isroutine(function) else []
    return hints


def _members(kind):
    names = {name for base in kind.__mro__ if _is_ours(base) for name in vars(base)}
    public = {name for name in names if name[0] != "_" or name in _PROTOCOLS}
    return {name: getattr(kind, name) for name in sorted(public - set(_fields(kind)))}


def _fields(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ()))


def describe_package(package):
    """A type that is returned counts as public, whether or not it is exported."""
    values = exports(package)
    values |= {kind.__name__: kind for kind in returned_types(values.values())}
    return {name: describe(value) for name, value in sorted(values.items())}


def describe(value):
    if not inspect.isclass(value):
        return _describe_member(value)
    visible = (base for base in value.__mro__[1:] if _is_ours(base) or base is Exception)
    facts = {"bases": [base.__name__ for base in visible], "fields": _fields(value)}
    if issubclass(value, tuple):  # a program may unpack it, so it cannot even grow
        facts["length"] = len(value._fields)
    if not issubclass(value, Exception):
        facts |= {"parameters": _parameters(value), "is_hashable": value.__hash__ is not None}
    return facts | {"members": {name: _describe_member(x) for name, x in _members(value).items()}}


def _describe_member(member):
    if not callable(member):
        return {"kind": "property" if isinstance(member, property) else repr(member)}
    kind = "coroutine" if inspect.iscoroutinefunction(member) else "function"
    return {"kind": kind, "parameters": _parameters(member)}


def _parameters(function):
    return [
        {"name": p.name, "kind": p.kind.name}
        | ({} if p.default is p.empty else {"default": repr(p.default)})
        for p in inspect.signature(function).parameters.values()
    ]


def api_breaks(old, new):
    """What a program that uses `old`, a class or a member, would find changed in `new`."""
    for key in ("kind", "length"):
        if key in old and old[key] != new.get(key):
            yield f"its {key} was {old[key]}"
    if old.get("is_hashable") and not new.get("is_hashable"):
        yield "it was hashable"
    for key in ("bases", "fields"):
        yield from (f"{key} lacks {x}" for x in old.get(key, ()) if x not in new.get(key, ()))
    if "parameters" in old:
        yield from _call_breaks(old["parameters"], new.get("parameters", []))
    for name, member in old.get("members", {}).items():
        now = new.get("members", {}).get(name)
        yield from (f"{name}: {x}" for x in (api_breaks(member, now) if now else ["it is gone"]))


def _call_breaks(old, new):
    """Every call that fitted `old` must fit `new`, and bind the same values."""
    by_place = dict(enumerate(p for p in new if p["kind"] in _POSITIONAL))
    by_name = {p["name"]: p for p in new if p["kind"] in _NAMED}
    matched = []
    for place, was in enumerate(old):
        name, kind = was["name"], was["kind"]
        if kind.startswith("VAR_"):
            now = next((p for p in new if p["kind"] == kind), None)
        else:
            now = by_name.get(name) if kind in _NAMED else by_place.get(place)
        matched.append(now)
        if now is None:
            yield f"{name} is gone"
        elif kind in _POSITIONAL and by_place.get(place) is not now:
            yield f"{name} has moved"
        elif "default" in was and was["default"] != now.get("default"):
            yield f"the default of {name} was {was['default']}"
    for now in new:
        if now not in matched and "default" not in now and not now["kind"].startswith("VAR_"):
            yield f"{now['name']} is new and required"


def describe_commands(scripts):
    """`scripts` maps each program to its entry point, as pyproject.toml does."""
    commands = {}
    for program, entry in scripts.items():
        commands |= _describe_parser(program, _parser_of(pkgutil.resolve_name(entry)))
    return commands


def _parser_of(main):
    """Taken from the entry point as it runs, so that it does not matter which module builds it."""
    with (
        mock.patch.object(
            argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
        ) as parse,
        mock.patch.object(sys, "argv", ["program"]),
        mock.patch.dict(os.environ, clear=True),  # or a key would show as a default
        contextlib.suppress(SystemExit),
    ):
        main()
    return parse.call_args.args[0]


def _describe_parser(command, parser):
    arguments, below, places = {}, {}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                below |= _describe_parser(f"{command} {name}", child)
            continue
        places += not action.option_strings
        for name in action.option_strings or [f"argument {places}"]:
            arguments[name] = {
                "values": action.nargs,
                "repeats": isinstance(action, argparse._AppendAction),
                "is_required": action.required,
                "choices": action.choices and list(action.choices),
                "default": repr(action.default) if action.default and action.nargs != 0 else None,
                "variables": re.findall(r"\$(\w+)", action.help or ""),
            }
    return {command: arguments} | below


def command_breaks(old, new):
    """What a script that runs one command would find changed."""
    for name, was in old.items():
        if (now := new.get(name)) is None:
            yield f"{name} is gone"
            continue
        if was["values"] != now["values"] and (was["values"], now["values"]) != (None, "?"):
            yield f"{name} takes another number of values"
        if was["repeats"] and not now["repeats"]:
            yield f"{name} no longer repeats"
        if now["choices"] and not set(was["choices"] or [None]) <= set(now["choices"]):
            yield f"{name} has lost a choice"
        if was["default"] not in (None, now["default"]):
            yield f"the default of {name} was {was['default']}"
        yield from (f"{name} does not read ${x}" for x in {*was["variables"]} - {*now["variables"]})
    for name, now in new.items():
        if now["is_required"] and not old.get(name, {}).get("is_required"):
            yield f"{name} has become required"
