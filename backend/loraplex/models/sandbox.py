"""Renders chat templates in another process, with bounded time and memory.

A template is a program, and an adapter may bring one. Jinja's sandbox keeps it from Python, but not
from looping or allocating for ever. Run as a module, this file is that process.
"""

import contextlib
import json
import os
import queue
import resource
import signal
import subprocess
import sys
import time
from functools import lru_cache
from typing import Any

import jinja2

from loraplex.errors import InvalidArgumentError

CPU_SECONDS, _MEMORY_BYTES, _MAX_CHARACTERS = 2, 2**30, 32 * 2**20
# A template that overruns on so little is itself at fault, and is not tried again for a while.
_SMALL_BYTES, _BAN_SECONDS = 16 * 2**10, 60
# A new process takes a second or two, and a busy one is usually free in a millisecond.
_MAX_IDLE, _WAIT_SECONDS = 4, 0.1
_OVERRAN = f"the chat template took more than {CPU_SECONDS} s"

_idle: queue.LifoQueue[subprocess.Popen[bytes]] = queue.LifoQueue()
_banned: dict[int, float] = {}  # until when, by the template's hash


def render(template: str, messages: Any, tools: Any, variables: dict[str, Any]) -> str:
    """Safe to call from any thread."""
    return _ask(template, messages, tools, variables)


@lru_cache(32)
def words_in(template: str) -> frozenset[str]:
    """The names and strings in a template's code, by which it may read a message's field."""
    return frozenset(_ask(template))


def _ask(template: str, *chat: Any) -> Any:
    """The text of the chat or, with no chat, the template's words."""
    if _banned.get(hash(template), 0) > time.monotonic():
        raise InvalidArgumentError(_OVERRAN)
    try:
        job = json.dumps([template, *chat]).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"the messages and tools must be JSON: {error}") from None
    worker, line = _take_worker(), b""
    assert worker.stdin is not None
    assert worker.stdout is not None
    with contextlib.suppress(BrokenPipeError):
        worker.stdin.write(job)
        worker.stdin.flush()
        line = worker.stdout.readline()
    if line.endswith(b"\n") and _idle.qsize() < _MAX_IDLE:
        _idle.put(worker)
    else:
        worker.communicate()
    if not line.endswith(b"\n"):
        if worker.returncode != -signal.SIGPROF:
            raise RuntimeError(f"the chat template's process ended with status {worker.returncode}")
        if len(job) - len(json.dumps(template)) < _SMALL_BYTES:
            _banned[hash(template)] = time.monotonic() + _BAN_SECONDS
        raise InvalidArgumentError(_OVERRAN)
    text, fault = json.loads(line)
    if fault is not None:
        raise InvalidArgumentError(f"the chat template rejects the messages: {fault}")
    return text


def _take_worker() -> subprocess.Popen[bytes]:
    with contextlib.suppress(queue.Empty):
        while (worker := _idle.get(timeout=_WAIT_SECONDS)).poll() is not None:
            worker.communicate()
        return worker
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        env=os.environ
        | {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "TRANSFORMERS_VERBOSITY": "error",
        },
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


def _work() -> None:
    """Until its input closes, as it does when the parent ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies, sys.stdout = sys.stdout, sys.stderr
    sys.modules["torch"] = None  # type: ignore[assignment]  # or transformers would import it
    import psutil
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase

    bare = PreTrainedTokenizerBase()
    limit = psutil.Process().memory_info().vms + _MEMORY_BYTES
    with contextlib.suppress(ValueError):  # there is a lower limit already
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for line in sys.stdin.buffer:
        template, *chat = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            reply: list[Any] = [_apply(bare, template, *chat) if chat else _scan(template), None]
        except Exception as error:  # a template may raise anything
            reply = [None, str(error)[:1000] or type(error).__name__]
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), file=replies, flush=True)


def _apply(bare: Any, template: str, messages: Any, tools: Any, variables: dict[str, Any]) -> str:
    options = {"add_generation_prompt": True, "tokenize": False, **variables}
    text = bare.apply_chat_template(messages, tools, chat_template=template, **options)
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"it wrote more than {_MAX_CHARACTERS} characters")
    return text


def _scan(template: str) -> list[str]:
    """By Jinja's lexer, which unlike its parser needs none of transformers' extensions."""
    tokens = jinja2.Environment().lex(template)
    return [*{text.strip("'\"") for _, kind, text in tokens if kind in ("name", "string")}]


if __name__ == "__main__":
    _work()
