"""`loraplex usage`: adds up the usage of one or more replicas."""

import argparse
import contextlib
import csv
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loraplex.launch.ask import print_table
from loraplex.launch.manage import admin_key
from loraplex.runtime.errors import InvalidArgumentError
from loraplex_client.gateway_http import DEFAULT_GATEWAY, call_gateway, client_options
from loraplex_client.usage import COUNTS, FILTERS, KEYS, UsageStore

Row = dict[str, Any]
# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--url", action="append", default=[], help=f"a gateway. May be repeated ({DEFAULT_GATEWAY})"
    )
    add(
        "--state",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help="a server's, likewise",
    )
    add("--admin-key", metavar="KEY", help="default: $LORAPLEX_ADMIN_KEY")
    add("--api-key", metavar="KEY", help="a tenant's, which reads that tenant's usage")
    add("--tenant", metavar="NAME", help="only this tenant")
    add("--model", metavar="NAME", help="only this adapter, alias or base model")
    add("--since", metavar="DAY", help="from this day, in UTC, such as 2026-01-01")
    add("--until", metavar="DAY", help="up to and including this day")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--csv", nargs="?", const="-", metavar="FILE", help="write CSV, or print it")
    form.add_argument("--json", action="store_true", help="print JSON")


def usage(args: argparse.Namespace) -> None:
    sums: dict[tuple[str, ...], Row] = {}
    for row in _rows(args):
        if (total := sums.setdefault(tuple(row[key] for key in KEYS), row)) is not row:
            total.update({name: total[name] + row[name] for name in COUNTS})
    rows, columns = [sums[key] for key in sorted(sums)], KEYS + COUNTS
    if args.json:
        print(json.dumps(rows, indent=2))
    elif args.csv:
        _write_csv(args.csv, [columns, *([_as_text(row[x]) for x in columns] for row in rows)])
    else:
        totals = ["total", "", "", *(str(sum(row[name] for row in rows)) for name in COUNTS)]
        cells = ([str(row[name]) for name in columns] for row in rows)
        print_table([[name.upper() for name in columns], *cells, totals])


def _rows(args: argparse.Namespace) -> Iterator[Row]:
    """A replica that cannot be read is an error, since the bill would be short."""
    filters = {name: value for name in FILTERS if (value := getattr(args, name)) is not None}
    for folder in dict.fromkeys(folder.resolve() for folder in args.state):
        with contextlib.closing(UsageStore(folder, create=False)) as store:
            yield from store.rows(filters)
    urls = args.url or [DEFAULT_GATEWAY] * (not args.state)
    for url in dict.fromkeys(client_options(url, None)["base_url"] for url in urls):
        yield from call_gateway("GET", url, admin_key(args), "/admin/usage", params=filters)["data"]


def _as_text(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell


def _write_csv(path: str, rows: list[Any]) -> None:
    """All text is quoted, since some locales split a line at its semicolons."""
    try:
        with contextlib.ExitStack() as stack:
            file = sys.stdout
            if path != "-":
                file = stack.enter_context(Path(path).open("w", encoding="utf-8", newline=""))
            csv.writer(file).writerow(rows[0])
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(rows[1:])
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {path}: {error.strerror}") from None
