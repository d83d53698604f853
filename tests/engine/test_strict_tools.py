"""Strict tools: text is free, and a call that has started must fit its tool's schema."""

import json
import random

import numpy as np
import pytest
import transformers

from loraplex import InvalidArgumentError, Request
from loraplex.inputs.chat import with_strict_tools
from loraplex.sampling.params import SamplingParams, parse_sampling
from loraplex.text.tokenizer import Tokenizer
from loraplex_client.gateway import fields
from loraplex_client.gateway.answers.events import Toolset
from loraplex_client.gateway.answers.json_calls import MARKERS
from tests.support.answers import read_answer
from tests.support.tiny import EOS

pytest.importorskip("llguidance")  # `make gpu-check` runs with nothing installed
jsonschema = pytest.importorskip("jsonschema")

UNITS = {
    "type": "object",
    "properties": {"u": {"$ref": "#/$defs/U"}},
    "required": ["u"],
    "additionalProperties": False,
    "$defs": {"U": {"enum": ["C", "é"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "w", "parameters": UNITS, "strict": True}},
    {"type": "function", "function": {"name": "now", "strict": True}},
    {"type": "function", "function": {"name": "lax", "parameters": UNITS}},
]
STRICT = Toolset({"w": UNITS}, frozenset("w"))
CHAT = [{"role": "user", "content": "fox"}]
# As in real vocabularies, these span the edges of a call.
STRADDLING = ['":{"', '":{}', '"}}\n', ">\n", '>{"']


def sampling(tools=TOOLS):
    """What the gateway sends."""
    asked = fields.read_chat(fields.Body({"messages": CHAT, "tools": tools}))
    return {"json_schema": asked.options["json_schema"]}


@pytest.fixture(scope="module", params=["spelt", "added", "special"])
def guided(request, tiny, tmp_path_factory):
    """A tokenizer that has the markers in that way, and a guide for it."""
    from loraplex.inputs.grammar import Grammars

    folder = tmp_path_factory.mktemp("markers")
    own = transformers.AutoTokenizer.from_pretrained(tiny.model)
    own.add_tokens(STRADDLING)
    if request.param != "spelt":
        own.add_tokens(list(MARKERS), special_tokens=request.param == "special")
    own.save_pretrained(folder)
    (folder / "config.json").write_bytes((tiny.model / "config.json").read_bytes())
    tokenizer, params = Tokenizer(folder), SamplingParams(**parse_sampling(sampling()))
    return tokenizer, Grammars().compile(params, tokenizer, len(own), frozenset([EOS]))


def accepted(guided, text):
    """How much of the text the guide lets a model write, and whether it is then free."""
    tokenizer, guide = guided[0], guided[1].copy()
    token_ids = tokenizer.encode(text, special=False)
    for count, token in enumerate(token_ids):
        if guide.allowed is not None and not guide.allowed[token]:
            return tokenizer.decode(token_ids[:count], special=True), False
        guide.consume(token)
    return text, guide.allowed is None


@pytest.mark.parametrize(
    "text",
    [
        'Any <s> text, <tool <b> {"a": 1} 日本',
        '{"name": "w", "about": "a tool", "arguments_x": 1}',
        'So <tool_call>\n{"name": "w", "arguments": {"u": "é"}}\n</tool_call> and so',
        '<tool_call>{"name": "now", "arguments": {}}</tool_call>' * 2,
        '<tool_call>{"name": "lax", "arguments": {"any": [1]}}</tool_call>',
        '<|python_tag|>{"name": "w", "parameters": {"u": "C"}}; {"name": "now", "parameters": {}}',
    ],
)
def test_free_text_and_good_calls_pass(guided, text):
    assert accepted(guided, text) == (text, True)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ('<tool_call>\n{"name": "w", "arguments": {"u": "', 'K"}}'),
        ('<tool_call>\n{"name": "w", "arguments": {', "}}"),
        ('<tool_call>{"name": "', 'other", "arguments": {}}'),
        ('<tool_call>{"', 'arguments": {}, "name": "w"}'),
        ("<tool_<s>call>", "</s>"),
        ('{"name": "now", "parameters": {', '"a": 1}}'),
        ('{"name": "w", "arguments', '":{}}'),
        ('{\n  "type": "function",\n  "name" : "w",\n  "parameters": ', '"{}"}'),
        ('{"name": "now", "arguments": {}', ', "arguments": {"a": 1}}'),
        ('{"name": "now", "parameters": {}}; {"name": "w", "parameters": {', "}}"),
    ],
)
def test_a_bad_call_is_stopped_where_it_goes_wrong(guided, good, bad):
    assert accepted(guided, good + bad) == (good, False)


def test_whatever_the_gateway_reads_as_a_strict_call_fits(guided):
    """A model that wants to write scraps of calls, and takes any allowed token when it cannot."""
    tokenizer, draw, found = guided[0], random.Random(0), 0
    scraps = [
        *MARKERS,
        *STRADDLING,
        "{",
        "}",
        ",",
        ";",
        " ",
        "<s>",
        '"name": "w"',
        '"{}"',
        '{"u": 1}',
    ]
    scraps += ['{"name": "w", "parameters": ', '{"arguments": {}, "name": "w"}', '"arguments": ']
    for _ in range(600):
        guide, text = guided[1].copy(), b""
        for wish in tokenizer.encode("".join(draw.choices(scraps, k=8)), special=False):
            is_allowed = guide.allowed is None or guide.allowed[wish]
            token = wish if is_allowed else int(draw.choice(np.flatnonzero(guide.allowed)))
            guide.consume(token)
            text += tokenizer.raw_bytes(token)
        parts = [text.decode(errors="replace").replace("<s>", "")]
        for _, arguments in read_answer(parts, tools=STRICT, only_whole=True)[1]:
            jsonschema.validate(json.loads(arguments), UNITS)
            found += 1
    assert found > 30


@pytest.mark.parametrize(
    ("name", "head", "ending"),
    [
        ("mistral", "[TOOL_CALLS]w<s>[ARGS]", ""),
        ("harmony", "<|channel|>commentary to=functions.w <|constrain|>json<|message|>", ""),
        ("gemma", "<|tool_call>call:w", "<tool_call|>"),
        ("deepseek", '<\uff5cDSML\uff5cinvoke name="w">\n', "\n</\uff5cDSML\uff5cinvoke>"),
        ("pythonic", "[w(", ")]"),
    ],
)
def test_a_strict_call_fits_in_a_format_that_names_it_outside_json(tiny, name, head, ending):
    from loraplex.inputs.grammar import Grammars

    tokenizer, params = Tokenizer(tiny.model), SamplingParams(**parse_sampling(sampling()))
    tokenizer.set_template("<|header_start|>" if name == "pythonic" else head)
    guided = tokenizer, Grammars().compile(params, tokenizer, tokenizer.size, frozenset([EOS]))
    good = head + '{"u": "C"}' + ending
    assert accepted(guided, good) == (good, True)
    assert accepted(guided, good.replace('"C"', '"K"')) == (head + '{"u": "', False)
    assert read_answer([good.replace("<s>", "")], name, STRICT) == ("", [["w", '{"u": "C"}']])


def test_tritons_own_clients_get_the_guide_that_the_gateway_sends():
    assert with_strict_tools(Request(messages=CHAT, tools=TOOLS)) == sampling()
    for given in ({"tools": TOOLS[2:]}, {"tools": TOOLS, "sampling": {"regex": "a"}}, {"tools": 5}):
        assert with_strict_tools(Request(messages=CHAT, **given)) == given.get("sampling", {})


def test_an_answer_with_no_call_is_the_free_answer(engine):
    def ask(**extra):
        options = {"seed": 3, "max_tokens": 30, "n": 3} | extra
        return Request(input_ids=[5], adapter="full", sampling=options)

    free, strict = engine.generate([ask(), ask(**sampling())])
    assert [x.token_ids for x in strict] == [x.token_ids for x in free]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (
            sampling([{"function": {"name": "f", "strict": True, "parameters": {"not": {}}}}]),
            "strict tool's parameters cannot be followed",
        ),
        ({"json_schema": {"x-tool-calls": [5]}}, "x-tool-calls must"),
    ],
)
def test_a_schema_that_cannot_be_followed_is_named(engine, schema, message):
    with pytest.raises(InvalidArgumentError, match=message):
        engine.generate([Request(input_ids=[5], sampling=schema)])
