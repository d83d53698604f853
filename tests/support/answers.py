"""Reads text as the gateway reads an answer."""

from loraplex_client import Completion
from loraplex_client.gateway.answers.events import Toolset
from loraplex_client.gateway.answers.reader import AnswerReader

TOOLS = Toolset({"f": None, "g": None})


def read_answer(parts, call_format="json", tools=TOOLS, *, only_whole=False):
    """The content, and each call's name and arguments."""
    reader, content, calls = AnswerReader(tools), "", []
    for text, reason in [*((part, None) for part in parts), ("", "stop")]:
        piece = Completion(text, [], 0, reason, None, None, None, "", 0, 0, call_format=call_format)
        for event in reader.read(piece):
            if event.kind == "text":
                content += event.text
            elif event.kind == "call":
                calls.append([event.text, ""])
            else:
                calls[-1][1] += event.text
    return content, calls[:-1] if only_whole and not reader.has_whole_calls else calls
