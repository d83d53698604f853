"""The lines of a batch that are still to do. They wait on the disk, so memory stays flat."""

import contextlib
import fcntl
import hashlib
import io
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from loraplex.runtime.errors import InvalidArgumentError, shown

ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/v1/rerank", "/classify"),
)
MAX_LINE_CHARACTERS, _MAX_ID_CHARACTERS = 64 * 2**20, 1024
_FIELDS = ("custom_id", "method", "url", "body")


class Line(NamedTuple):
    id: str  # from its number and its text, so that a resumed run knows it
    number: int
    custom_id: Any
    route: str
    body: str
    fault: str | None


class Lines:
    def __init__(self, source: BinaryIO) -> None:
        self._db = sqlite3.connect("")  # a temporary file, which even a kill leaves no trace of
        self._db.execute("PRAGMA journal_mode = OFF")
        self._db.executescript(
            "CREATE TABLE lines (number INTEGER PRIMARY KEY, custom_id, route, body, fault);"
            "CREATE TABLE todo (id PRIMARY KEY, number, model, is_done) WITHOUT ROWID;"
            "CREATE TABLE seen (custom_id PRIMARY KEY) WITHOUT ROWID"
        )
        self.total = 0
        for number, text in enumerate(_texts(source), 1):
            if text is None or text.strip():
                self._add(number, text)

    def mark_done(self, line_id: str) -> bool:
        """False unless that is a line of this input that was still to do."""
        done = self._db.execute(
            "UPDATE todo SET is_done = 1 WHERE id = ? AND NOT is_done", [line_id]
        )
        return done.rowcount == 1

    def __iter__(self) -> Iterator[Line]:
        """By adapter, so that each is loaded once and its requests share their steps."""
        order = "SELECT id, number FROM todo WHERE NOT is_done ORDER BY model, number"
        for line_id, number in self._db.execute(order):
            query = "SELECT custom_id, route, body, fault FROM lines WHERE number = ?"
            custom_id, *rest = self._db.execute(query, [number]).fetchone()
            yield Line(line_id, number, json.loads(custom_id), *rest)

    def close(self) -> None:
        self._db.close()

    def _add(self, number: int, text: str | None) -> None:
        custom_id, route, body, fault = "null", "", dict[str, Any](), None
        try:
            fields = _parse(text)
            if (
                type(given := fields.get("custom_id")) not in (str, int)
                or len(str(given)) > _MAX_ID_CHARACTERS
            ):
                raise ValueError(
                    f"custom_id must be a string of up to {_MAX_ID_CHARACTERS} characters"
                )
            custom_id = json.dumps(given)
            if not self._db.execute("INSERT OR IGNORE INTO seen VALUES (?)", [custom_id]).rowcount:
                raise ValueError("an earlier line has the same custom_id")
            route, body = _request(fields)
        except ValueError as error:
            fault = f"line {number}: {error}"
        digest = hashlib.sha256(ascii(text and text.strip()).encode()).hexdigest()[:16]
        row = number, custom_id, route, json.dumps(body), fault
        self._db.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?)", row)
        todo = f"batch_req_{number}_{digest}", number, ascii(body.get("model"))[:512]
        self._db.execute("INSERT INTO todo VALUES (?, ?, ?, 0)", todo)
        self.total += 1


def _texts(source: BinaryIO) -> Iterator[str | None]:
    """None for a line that is too long."""
    buffered = io.BufferedReader(source)  # type: ignore[type-var]
    encoding = json.detect_encoding(buffered.peek(4)[:4])
    file = io.TextIOWrapper(buffered, encoding, errors="surrogateescape")
    while text := file.readline(MAX_LINE_CHARACTERS + 1):
        is_whole = len(text) <= MAX_LINE_CHARACTERS
        yield text.removeprefix("\ufeff") if is_whole else None  # joined files have several marks
        while not is_whole and text and not text.endswith("\n"):
            text = file.readline(2**20)
    file.detach().detach()


def _parse(text: str | None) -> dict[str, Any]:
    if text is None:
        raise ValueError(f"it has over {MAX_LINE_CHARACTERS} characters")
    try:
        fields = json.loads(text.encode())
    except UnicodeError:
        raise ValueError("it is not valid UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"it is not valid JSON: {getattr(error, 'msg', 'it is too large')}"
        ) from None
    if not isinstance(fields, dict):
        raise ValueError("it must be a JSON object")
    return fields


def _request(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    for name in fields:
        if name not in _FIELDS:
            raise ValueError(f"{shown(name)} is none of the fields {', '.join(_FIELDS)}")
    if str(fields.get("method", "POST")).upper() != "POST":
        raise ValueError("method must be POST")
    if fields.get("url") not in ROUTES:
        raise ValueError(f"url must be one of {', '.join(ROUTES)}")
    if not isinstance(body := fields.get("body"), dict):
        raise ValueError("body must be an object")
    if body.get("stream"):
        raise ValueError("a batch cannot stream")
    return fields["url"], body


class Results:
    """The output file. A line counts as done once its line break is written."""

    def __init__(self, path: Path, lines: Lines) -> None:
        self.num_done = self.num_failed = 0
        self._path = path
        with self._failures():
            self._file = path.open("ab")
            if path.is_file():
                self._resume(lines)

    def add(self, line: Line, response: dict[str, Any] | None) -> None:
        error = {"code": "invalid_request", "message": line.fault} if line.fault else None
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        with self._failures():
            self._file.write(json.dumps(result).encode() + b"\n")
            self._file.flush()
        self._count(result)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `add` has reported it
            self._file.close()

    def _resume(self, lines: Lines) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidArgumentError(f"another batch is writing {self._path}") from None
        end = 0
        with self._path.open("rb") as file:
            for number, data in enumerate(file, 1):
                if not data.endswith(b"\n") and b'{"id": "batch_req_'.startswith(data[:18]):
                    break  # a kill cut it short
                if not self._take_back(data, lines):
                    raise InvalidArgumentError(
                        f"line {number} of {self._path} answers no line of this input. "
                        "Remove the file, or choose another --output"
                    )
                end += len(data)
        self._file.truncate(end)

    def _take_back(self, data: bytes, lines: Lines) -> bool:
        with contextlib.suppress(ValueError, TypeError, KeyError, sqlite3.Error):
            self._count(result := json.loads(data))
            return lines.mark_done(result["id"])
        return False

    def _count(self, result: dict[str, Any]) -> None:
        self.num_done += 1
        self.num_failed += not result["response"] or result["response"]["status_code"] != 200

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InvalidArgumentError(f"cannot write {self._path}: {error.strerror}") from None
