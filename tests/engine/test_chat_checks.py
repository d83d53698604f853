"""What a chat template would silently leave out is refused."""

import pytest

from loraplex import InvalidArgumentError, Request
from loraplex.engine.chat import chat_chunks
from loraplex.models.tokenizer import TextRules
from loraplex_client.gateway import fields

PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
TWO_ROLES = (
    "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content | upper }};{% endfor %}"
)
FIRST_SYSTEM = (
    "{% for m in messages if m.role != 'system' or m == messages[0] %}{{ m.content }};{% endfor %}"
)
# Like Qwen3's and Llama 3's: reasoning is cut off, and a call has no text beside it.
FULL = (
    "{{ tools | tojson if tools }}{% for m in messages %}{% if m.tool_calls %}"
    "call {{ m.tool_calls[0].function.name }};{% else %}{{ m.content.split('</think>')[-1] }}"
    "{{ m['mood'] }};{% endif %}{% endfor %}{{ 'quick' if enable_thinking is false }} weight"
)
TOOLS = [{"type": "function", "function": {"name": "now"}}]
CALL = {"id": "1", "type": "function", "function": {"name": "now", "arguments": {"a": "é"}}}
USER, SYSTEM = {"role": "user", "content": "42"}, {"role": "system", "content": "42"}
CALLER = {"role": "assistant", "content": "Wait.", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "1", "name": "now", "content": "42"}


@pytest.fixture(scope="module")
def render(tiny):
    rules = TextRules.read(tiny.model)

    def render(template, messages=(USER,), **request):
        rules.tokenizer.set_template(template)
        (((chunk, _),), _) = chat_chunks(rules, Request(messages=messages, **request))
        return chunk.data

    return render


def through_gateway(**body):
    options = fields.read_chat(fields.Body({"messages": [USER], "tools": TOOLS} | body)).options
    return {"tools": options.pop("tools", None), "sampling": options}


@pytest.mark.parametrize(
    ("template", "request_", "message"),
    [
        (PLAIN, {"tools": TOOLS}, "tools would be ignored"),
        (PLAIN + "{# tools #} tools", through_gateway(), "tools would be ignored"),
        (PLAIN, through_gateway(response_format={"type": "json_object"}), "tools would be ignored"),
        (TWO_ROLES, {"messages": [SYSTEM, USER]}, r"messages\[0\], with the role 'system'"),
        (TWO_ROLES, {"messages": [USER, CALLER, RESULT]}, r"messages\[2\], with the role 'tool'"),
        (TWO_ROLES, {"messages": [{"role": "Human", "content": "a"}]}, "the role 'Human'"),
        (FIRST_SYSTEM, {"messages": [SYSTEM, USER, SYSTEM | {"content": "4"}]}, r"messages\[2\]"),
        (FULL, {"messages": [CALLER | {"tool_calls": [CALL] * 2}]}, r"tool_calls\[1\]"),
        (FULL, {"messages": [USER | {"weight": 2}]}, r"messages\[0\] has the field 'weight'"),
        (FULL, {"messages": [CALLER | {"tool_calls": [{}]}]}, "each with a function's name"),
        (
            PLAIN,
            {"messages": [USER | {"content": [{"type": "text", "text": "a", "bold": True}]}]},
            "unknown field 'bold'",
        ),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_would_be_dropped_is_refused(render, template, request_, message):
    with pytest.raises(InvalidArgumentError, match=message):
        render(template, **request_)


def test_a_forced_call_needs_no_template_for_tools(render):
    assert render(PLAIN, **through_gateway(tool_choice="required")) == "user: 42;"


def test_what_a_template_leaves_out_by_design_is_accepted(render):
    thought = {"role": "assistant", "content": "hm</think>yes", "reasoning_content": "hm"}
    messages = [SYSTEM, USER | {"mood": "!", "note": None}, thought, USER, CALLER, RESULT]
    text = render(FULL, messages, chat_template_kwargs={"enable_thinking": True, "unread": 1})
    assert text == "42;42!;yes;42;call now;42; weight"
    assert "2" in render("{{ messages | tojson }}", [{"role": "user", "content": "a", "n": 2}])


def test_a_template_that_knows_no_calls_gets_them_as_text(render):
    assert render(PLAIN, [USER, CALLER, RESULT]) == (
        'user: 42;assistant: Wait.\n{"name": "now", "arguments": {"a": "é"}};tool: 42;'
    )
