"""Tool calls are read the same however the text is cut up."""

import json

import pytest

from loraplex.text.answer_format import call_format
from loraplex_client.gateway.answers.events import Toolset
from tests.support.answers import read_answer

CALL = '<tool_call>\n{"name": "f", "arguments": %s}\n</tool_call>'
TRICKY = '{"a": "}\\"</tool_call>", "b": [1, {"name": "g"}], "c": "\\\\"}'


def read(text, size, *more):
    return read_answer([text[at : at + size] for at in range(0, len(text), size)], *more)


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


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


# `zip` looks like a number, and `note` holds the marks of several formats.
NOTE = 'a "</tool_call>" [b]\n  é'
ARGUMENTS = {"zip": "75001", "n": 2, "note": NOTE, "o": {"k": [True, None]}}
JSON, O = json.dumps(ARGUMENTS), '{"k": [true, null]}'  # noqa: E741
TEXT = {"anyOf": [{"$ref": "#/$defs/T"}, {"type": "null"}]}
SCHEMA = {"properties": {"zip": TEXT, "n": {"type": "integer"}}, "$defs": {"T": {"type": "string"}}}
TOOLS = Toolset({"f": SCHEMA, "g": None})
VALUES = {"zip": "75001", "n": "2", "note": NOTE, "o": O}
XML = "".join(f"<parameter={key}>\n{x}\n</parameter>\n" for key, x in VALUES.items())
GLM = "".join(
    f"<arg_key>{key}</arg_key>\n<arg_value>{x}</arg_value>\n" for key, x in VALUES.items()
)
DSML = "".join(
    f'<|DSML|parameter name="{key}" string="{json.dumps(key in ("zip", "note"))}">'
    f"{x}</|DSML|parameter>\n"
    for key, x in VALUES.items()
)
LIST = f'[{{"name": "f", "arguments": {JSON}}}, {{"name": "g", "arguments": {{}}}}]'
BEGIN, SEP, END = map(deepseek, ("<|tool_call_begin|>", "<|tool_sep|>", "<|tool_call_end|>"))
ALL_BEGIN, ALL_END = map(deepseek, ("<|tool_calls_begin|>", "<|tool_calls_end|>"))
# By family: a part of its template, and how it calls f and then g.
FORMATS = {
    "Qwen3": (
        "<tool_call>",
        f'{CALL % JSON}\n<tool_call>{{"name": "g", "arguments": {{}}}}</tool_call>',
    ),
    "Qwen3-Coder": (
        "<tool_call><function=<parameter=",
        f"<tool_call>\n<function=f>\n{XML}</function>\n</tool_call>\n"
        "<tool_call>\n<function=g>\n</function>\n</tool_call>",
    ),
    "GLM": ("<tool_call><arg_key>", f"<tool_call>f\n{GLM}</tool_call>\n<tool_call>g</tool_call>"),
    "Mistral 7B": ("[TOOL_CALLS]", f"[TOOL_CALLS] {LIST}"),
    "Mistral 3": ("[TOOL_CALLS]", f"[TOOL_CALLS]f[ARGS]{JSON}[TOOL_CALLS]g[CALL_ID]abc[ARGS]{{}}"),
    "Granite 3": ("<|tool_call|>", f"<|tool_call|>{LIST}"),
    "Gemma 4": (
        "<|tool_call>",
        f'<|tool_call>call:f{{zip:<|"|>75001<|"|>,n:2,note:<|"|>{NOTE}<|"|>,o:{{k:[true,null]}}}}'
        "<tool_call|><|tool_call>call:g{}<tool_call|><|tool_response>",
    ),
    "gpt-oss": (
        "<|channel|>",
        f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{JSON}<|call|>"
        "<|start|>assistant to=functions.g<|channel|>commentary json<|message|>{}",
    ),
    "DeepSeek V3": (
        BEGIN,
        f"{ALL_BEGIN}{BEGIN}function{SEP}f\n```json\n{JSON}\n```{END}\n"
        f"{BEGIN}function{SEP}g\n```json\n{{}}\n```{END}{ALL_END}",
    ),
    "DeepSeek V3.1": (BEGIN, f"{ALL_BEGIN}{BEGIN}f{SEP}{JSON}{END}{BEGIN}g{SEP}{{}}{END}{ALL_END}"),
    "DeepSeek V3.2": (
        deepseek("|DSML|"),
        (
            f'<|DSML|function_calls>\n<|DSML|invoke name="f">\n{DSML}</|DSML|invoke>\n'
            '<|DSML|invoke name="g">\n</|DSML|invoke>\n</|DSML|function_calls>'
        ).replace("|", "\uff5c"),
    ),
    "Llama 4": (
        "<|header_start|>",
        f'<|python_start|>[f(zip="75001", n=2, note={NOTE!r}, o={O}), g()]<|python_end|>',
    ),
}


@pytest.mark.parametrize("family", FORMATS)
def test_each_familys_calls_are_read_by_its_template(family):
    template, text = FORMATS[family]
    said = "" if family == "Llama 4" else "One [moment] <please>."
    for size in (1, 7, 10_000):
        content, calls = read(f"{said}\n{text}", size, call_format(template), TOOLS)
        assert content == said
        assert [(name, json.loads(x)) for name, x in calls] == [("f", ARGUMENTS), ("g", {})]


@pytest.mark.parametrize("family", FORMATS)
def test_streamed_and_whole_agree_wherever_an_answer_ends(family):
    template, text = FORMATS[family]
    for end in range(1, len(text), 2):
        whole, streamed = (read(text[:end], x, call_format(template), TOOLS) for x in (end, 3))
        assert whole == streamed


@pytest.mark.parametrize("family", FORMATS)
def test_a_call_of_an_unknown_tool_stays_in_the_content(family):
    template, text = FORMATS[family]
    content, calls = read(text, 5, call_format(template), Toolset({"other": None}))
    assert (calls, "75001" in content) == ([], True)


def test_a_python_call_is_never_run(tmp_path):
    text = f"[f(a=open({str(tmp_path / 'ran')!r}, 'w'))]"
    assert read(text, 4, "pythonic") == (text, [])
    assert not list(tmp_path.iterdir())
