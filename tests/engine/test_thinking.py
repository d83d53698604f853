"""Thinking is told from the answer, and a grammar applies only after it."""

import random

import numpy as np
import pytest

from loraplex import Request
from loraplex.inputs.chat import chat_chunks
from loraplex.inputs.thinking_guide import ThinkingGuide
from loraplex.sampling.params import SamplingParams
from loraplex.text.answer_format import thinking_marks
from loraplex.text.thinking import Thinking, ThinkingSplitter
from loraplex.text.tokenizer import TextRules, Tokenizer
from tests.support.tiny import EOS

pytest.importorskip("llguidance")  # `make gpu-check` runs with nothing installed

HARMONY = "<|channel|>analysis<|message|>%s<|end|><|start|>assistant<|channel|>final<|message|>%s"
SPELLINGS = [
    "<think>\n%s\n</think>\n\n%s",
    "[THINK]%s[/THINK]%s",
    "<|channel>thought\n%s<channel|>%s",
    HARMONY,
]


def split(parts, template, is_open=False):
    splitter = ThinkingSplitter(Thinking(thinking_marks(template), is_open, True))
    pairs = [*map(splitter.add, parts), splitter.add("", last=True)]
    return tuple(map("".join, zip(*pairs, strict=True)))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_split_does_not_depend_on_the_cuts(spelling):
    text = spelling % ("a < b\n\n[so]", f"Yes {spelling}")
    assert split([text], spelling) == ("a < b\n\n[so]", f"Yes {spelling}")
    for end in range(len(text)):
        assert split(text[:end], spelling) == split([text[:end]], spelling)


@pytest.mark.parametrize(
    ("text", "is_open", "expected"),
    [
        ("hm</think> yes", True, ("hm", "yes")),
        (" <thing> a", False, ("", " <thing> a")),
        ("<thi", False, ("", "<thi")),
        ("<think>cut </th", False, ("cut </th", "")),
    ],
)
def test_the_edges_of_thinking(text, is_open, expected):
    assert split(text, "</think>", is_open) == expected


@pytest.mark.parametrize(
    ("ending", "expected"),
    [("<think>\n", (True, True)), ("</think>\n\n", (False, False)), (":", (False, True))],
)
def test_the_prompt_may_open_the_thinking_or_rule_it_out(tiny, ending, expected):
    (tokenizer := Tokenizer(tiny.model)).set_template("</think>")
    prompt = tokenizer.encode(f"<think> is a tag. assistant{ending}", special=True)
    assert Thinking.after(prompt, tokenizer, is_continued=False)[1:] == expected


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_walk_that_the_guide_allows_ends_in_the_grammar(tiny, spelling):
    from loraplex.inputs.grammar import Grammars

    tokenizer, ends, draw = Tokenizer(tiny.model), frozenset([EOS]), random.Random(0)
    inner = Grammars().compile(SamplingParams(regex="yes|no"), tokenizer, tokenizer.size, ends)
    thoughts = set()
    for is_open in (False, True) * 20:
        thinking = Thinking(thinking_marks(spelling), is_open, True)
        guide = ThinkingGuide(inner, thinking, 5, tokenizer, tokenizer.size, ends).copy()
        token_ids = []
        while not guide.is_complete:
            token_ids.append(int(draw.choice(np.flatnonzero(guide.allowed))))
            guide.consume(token_ids[-1])
        thought, answer = split([tokenizer.decode(token_ids, special=True)], spelling, is_open)
        assert (answer in ("yes", "no"), EOS in token_ids, len(token_ids) < 99) == (
            True,
            False,
            True,
        )
        thoughts.add(thought)
    assert len(thoughts) > 20


def test_an_engine_thinks_within_its_budget_and_then_follows_the_grammar(engine):
    sampling = {"separate_thinking": True, "thinking_budget": 6, "regex": "yes|no", "seed": 1}
    chat = [{"role": "assistant", "content": "<think>the"}]
    ((answer,),) = engine.generate(
        [Request(messages=chat, continue_final_message=True, sampling=sampling)]
    )
    assert (answer.text in ("yes", "no"), bool(answer.thinking)) == (True, True)
    assert 6 < answer.num_thinking_tokens < len(answer.token_ids)


def test_earlier_thinking_and_calls_are_spelt_as_the_template_reads_them(tiny):
    rules = TextRules.read(tiny.model)
    rules.tokenizer.set_template(
        "{% for m in messages %}{{ m.thinking }};{{ m.content }};{% for c in m.tool_calls %}"
        "{{ c.function.name + c.function.arguments }}{% endfor %}{% endfor %}"
    )
    call = {"function": {"name": "f", "arguments": {"a": "é"}}}
    chat = [{"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call]}]
    (((chunk, _),), _) = chat_chunks(rules, Request(messages=chat))
    assert chunk.data == 'hm;;f{"a": "é"}'
