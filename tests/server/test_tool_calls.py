"""Tool calls are read the same however the text is cut up."""

import pytest

from loraplex_client.gateway.tool_calls import CallReader

CALL = '<tool_call>\n{"name": "f", "arguments": %s}\n</tool_call>'
TRICKY = '{"a": "}\\"</tool_call>", "b": [1, {"name": "g"}], "c": "\\\\"}'


def read(text, size):
    reader, content, calls = CallReader({"f", "g"}, None), "", []
    for start in range(0, len(text), size):
        said, deltas = reader.read(text[start : start + size], last=start + size >= len(text))
        content += said
        for delta in deltas:
            if "id" in delta:
                calls.append([delta["function"]["name"], ""])
            calls[delta["index"]][1] += delta["function"]["arguments"]
    return content, calls


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (CALL % TRICKY, "", [["f", TRICKY]]),
        (f"Well <b>\n{CALL % '{}'}\n{CALL % '{}'}\n", "Well <b>", [["f", "{}"]] * 2),
        (f"<{CALL % '{}'} Done.", "< Done.", [["f", "{}"]]),
        (CALL % '"{\\"a\\": 1}"', "", [["f", '{"a": 1}']]),
        ('<tool_call>{"arguments": {"a": 1}, "name": "g"}', "", [["g", '{"a": 1}']]),
        ('<tool_call>{"name": "f"}</tool_call>', "", [["f", "{}"]]),
        ('<tool_call>{"name": "f", "arguments": {"a', "", [["f", '{"a']]),
        (
            ' {"name": "f", "parameters": {}}; {"name": "g", "parameters": {}}',
            "",
            [["f", "{}"], ["g", "{}"]],
        ),
        ('<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', "", [["f", "{}"]]),
    ],
)
def test_calls(size, text, content, calls):
    assert read(text, size) == (content, calls)


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    "text",
    [
        "  a < b, and <tool \n",
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        "<tool_call>no JSON</tool_call>",
        '{"name": "f", "about": "a tool"}',
        '{"name": ["f"], "parameters": {}}',
        '{"answer": 42}',
        "{oops: 1}",
        'Call {"name": "f", "parameters": {}} for that',
        '{"name": "f',
    ],
)
def test_what_is_no_call_is_content_to_the_letter(size, text):
    assert read(text, size) == (text, [])
