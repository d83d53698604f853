"""Reads the body of an OpenAI request as a prompt and sampling keys."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from loraplex_client.errors import InvalidArgumentError
from loraplex_client.gateway.answers.events import Toolset
from loraplex_client.gateway.answers.syntaxes import MARKERS
from loraplex_client.gateway.body import Body, FieldError
from loraplex_client.gateway.call_schemas import call_schema
from loraplex_client.gateway.messages import read_messages, read_tool_choice, read_tools

_MAX_PROMPTS, _COMPLETION_TOKENS = 256, 16
_MAX_FORCED_CALLS = 16
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_MAX_OPTION_BYTES = 16 * 2**20  # over all the prompts, since each is sent with its own copy
# Passed on as they are. The engine checks them.
SAMPLING = {
    *("temperature", "top_p", "stop", "seed", "logit_bias"),
    *("presence_penalty", "frequency_penalty"),
    *("top_k", "min_p", "min_tokens", "repetition_penalty", "stop_token_ids", "ignore_eos"),
    *("timeout_s", "cache_salt", "json_schema", "regex", "choice"),
    *("skip_special_tokens", "use_generation_config", "truncate"),
    # transformers' keys, by which a request overrides generation_config.json.
    *("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "encoder_repetition_penalty"),
    *("exponential_decay_length_penalty", "forced_bos_token_id", "forced_eos_token_id"),
    *("top_h", "typical_p", "epsilon_cutoff", "eta_cutoff", "max_time"),
    *("num_beams", "guidance_scale", "assistant_ensemble_weight", "penalty_alpha", "dola_layers"),
    *("constraints", "force_words_ids", "token_healing", "watermarking_config", "is_assistant"),
    "cache_implementation",
}
# vLLM's spellings.
_GUIDES = {"json": "json_schema", "regex": "regex", "choice": "choice"}
# They say who asks or how to bill, and change no answer.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "request_id"),
}
# Not implemented, but for the values at which they do nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "audio": (),
    "bad_words": ([],),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "moderation": (),
    "priority": (0,),
    "reasoning_effort": ("none",),
    "spaces_between_special_tokens": (True,),
    "suffix": ("",),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}


@dataclass
class CompletionRequest:
    """A parsed completion or chat request."""

    model: str | None
    prompts: list[Any]
    options: dict[str, Any]  # for the client: sampling keys, and the tools
    stream: bool
    wants_usage: bool  # at the end of a stream
    wants_running_usage: bool  # in each of its chunks
    num_bytes: int  # of the request
    echo: bool = False
    only_echo: bool = False
    tools: Toolset = Toolset()  # noqa: RUF009
    shows_thinking: bool = True
    user: str | None = None
    shows_token_ids: bool = False
    spells_ids: bool = False  # a scored token is given as token_id:N
    shows_prompt_scores: bool = False


def read_completion(body: Body) -> CompletionRequest:
    prompt = body.take("prompt", str, list, required=True)
    prompts = [prompt] if isinstance(prompt, str) or _are_tokens(prompt) else prompt
    if not 0 < len(prompts) <= _MAX_PROMPTS or not all(
        isinstance(each, str) or _are_tokens(each) for each in prompts
    ):
        raise FieldError("prompt", f"must be text or token ids, or up to {_MAX_PROMPTS} of either")
    asked = _read_shared(body, prompts)
    options = asked.options
    asked.echo, count = bool(body.take("echo", bool)), body.take("logprobs", int, bool)
    options["logprobs"] = None if count is False else count and int(count)
    if asked.echo:
        if asked.shows_prompt_scores and options["logprobs"] not in (
            None,
            options["prompt_logprobs"],
        ):
            raise FieldError("prompt_logprobs", "must equal logprobs, with echo")
        if not asked.shows_prompt_scores:
            options["prompt_logprobs"] = options["logprobs"]
        asked.only_echo = options["max_tokens"] == 0
    if asked.only_echo or options["max_tokens"] is None:
        options["max_tokens"] = 1 if asked.only_echo else _COMPLETION_TOKENS
    options["add_special_tokens"] = body.take("add_special_tokens", bool) and None
    finish(body)
    return asked


def read_chat(body: Body, *, separates_thinking: bool = False) -> CompletionRequest:
    """`separates_thinking` is the server's default."""
    asked = _read_shared(body, [read_messages(body)])
    options = asked.options
    options["fill_context"] = True
    options["chat_template_kwargs"] = body.take("chat_template_kwargs", dict) or None
    wanted, count = body.take("logprobs", bool), body.take("top_logprobs", int)
    if count and not wanted:
        raise FieldError("top_logprobs", "needs logprobs to be true")
    options["logprobs"] = count or 0 if wanted else None
    _read_tool_use(body, asked)
    _read_thinking(body, asked, separates_thinking)
    options |= _read_template_flags(body)
    finish(body)
    return asked


def read_tokenize(body: Body) -> tuple[str | None, dict[str, Any]]:
    """The model, and the arguments of the engine's `tokenize`."""
    model, text = body.take("model", str), body.take("prompt", str)
    messages, tools = read_messages(body, required=False), [*read_tools(body).values()]
    variables = body.take("chat_template_kwargs", dict)
    if messages is None:
        flags = {"add_special_tokens": body.take("add_special_tokens", bool) and None}
    else:
        flags = _read_template_flags(body)
    finish(body, return_token_strs=False)
    if (text is None) == (messages is None):
        raise FieldError("prompt", "or messages is required, and not both")
    chat = {"messages": messages, "tools": tools or None, "chat_template_kwargs": variables or None}
    return model, {"text": text, **chat, **flags}


def read_detokenize(body: Body) -> tuple[str | None, dict[str, Any]]:
    """The model, and the arguments of the engine's `detokenize`."""
    model, tokens = body.take("model", str), body.take("tokens", list, required=True)
    finish(body, skip_special_tokens=False)
    if tokens and not _are_tokens(tokens):
        raise FieldError("tokens", "must be a list of token ids")
    return model, {"token_ids": tokens}


def finish(body: Body, **own: Any) -> None:
    """Refuses the fields that nobody took.

    `own` gives this route's unimplemented fields, each with its one accepted value.
    """
    body.finish(_IGNORED, _NEUTRAL | {name: (value,) for name, value in own.items()})


def _read_template_flags(body: Body) -> dict[str, bool | None]:
    """Each is None at its default."""
    continues = body.take("continue_final_message", bool)
    if (opens := body.take("add_generation_prompt", bool)) and continues:
        raise FieldError("continue_final_message", "needs add_generation_prompt to be false")
    return {
        "continue_final_message": continues or None,
        "add_generation_prompt": opens and None,
        "add_special_tokens": body.take("add_special_tokens", bool) or None,
    }


def _read_thinking(body: Body, asked: CompletionRequest, separates: bool) -> None:
    options, effort = asked.options, body.take("reasoning_effort", str)
    if effort is not None:
        if effort not in _EFFORTS:
            raise FieldError("reasoning_effort", f"must be {' or '.join(_EFFORTS)}")
        variables = thinking_variables(effort != "none", None if effort == "none" else effort)
        options["chat_template_kwargs"] = variables | (options["chat_template_kwargs"] or {})
    options["thinking_budget"] = body.take("thinking_token_budget", int)
    shown, wanted = (body.take(name, bool) for name in ("include_reasoning", "separate_reasoning"))
    is_asked = (
        shown is not None or options["thinking_budget"] is not None or effort not in (None, "none")
    )
    if wanted is False and options["thinking_budget"] is not None:
        raise FieldError("thinking_token_budget", "needs separate_reasoning")
    options["separate_thinking"] = (separates or is_asked if wanted is None else wanted) or None
    asked.shows_thinking = shown is not False


def thinking_variables(is_on: bool, effort: str | None = None) -> dict[str, Any]:
    """By the names that the templates of Qwen and GLM, of DeepSeek and of gpt-oss read."""
    return {"enable_thinking": is_on, "thinking": is_on} | (
        {"reasoning_effort": effort} if effort else {}
    )


def _read_tool_use(body: Body, asked: CompletionRequest) -> None:
    options, tools = asked.options, read_tools(body)
    mode, allowed = read_tool_choice(body, tools)
    is_parallel = body.take("parallel_tool_calls", bool)
    if mode == "none" or not allowed:
        return
    functions = {name: tool["function"] for name, tool in allowed.items()}
    # Unless a call is forced, only the prompt keeps the model from the tools that are not allowed.
    options["tools"] = [*(allowed if mode == "auto" else tools).values()]
    options["keep_special_tokens"] = [*(options["keep_special_tokens"] or ()), *MARKERS]
    schemas = {name: function.get("parameters") for name, function in functions.items()}
    is_held = mode != "auto" or options["json_schema"] is not None
    asked.tools = Toolset(schemas, max_calls=1 if is_parallel is False else None, is_held=is_held)
    if mode != "auto":
        options |= dict.fromkeys(_GUIDES.values())
        options |= {"json_schema": call_schema(functions), "stop": []}
        if mode == "required" if is_parallel is None else is_parallel:
            options["max_values"] = _MAX_FORCED_CALLS
    elif options["json_schema"] is not None:
        options["json_schema"] = call_schema(functions, _as_object(options["json_schema"]))
    elif strict := frozenset(name for name in functions if functions[name].get("strict")):
        for guide in ("regex", "choice"):
            if options[guide] is not None:
                raise FieldError(guide, "cannot be combined with a strict tool")
        options["json_schema"] = {"x-tool-calls": options["tools"]}
        asked.tools = asked.tools._replace(strict=strict)


def _read_shared(body: Body, prompts: list[Any]) -> CompletionRequest:
    options = {name: body.take(name) for name in SAMPLING}
    options["n"] = body.take("n", int)
    options["keep_special_tokens"] = body.take("keep_special_tokens", list)
    if body.take("best_of", int) not in (None, 1, options["n"]):
        raise FieldError("best_of", "is implemented only as equal to n")
    if isinstance(options["stop"], list):
        options["stop"] = [text for text in options["stop"] if text != ""]
    options["stop"] = options["stop"] or None
    if options["top_p"] == 0:  # to OpenAI, only the likeliest token
        options |= {"top_p": None, "temperature": 0}
    limits = [body.take(name, int) for name in ("max_completion_tokens", "max_tokens")]
    options["max_tokens"] = min((limit for limit in limits if limit is not None), default=None)

    structured = body.take_object("structured_outputs")
    guides = [("json_schema", _read_format(body.take_object("response_format")))]
    for theirs, ours in _GUIDES.items():
        guides += [(ours, body.take(f"guided_{theirs}")), (ours, structured.take(theirs))]
    structured.finish()
    for name, guide in guides:
        if guide is not None and options[name] is not None:
            raise FieldError(name, "is given twice")
        options[name] = options[name] if guide is None else guide
    if len(prompts) * len(json.dumps(options)) > _MAX_OPTION_BYTES:
        raise InvalidArgumentError(
            f"the sampling fields, counted once for each prompt, are over {_MAX_OPTION_BYTES} bytes"
        )

    streaming = body.take_object("stream_options")
    at_end, running = (_flag(streaming, x) for x in ("include_usage", "continuous_usage_stats"))
    streaming.finish(neutral={"include_obfuscation": (False,)})
    model, stream = body.take("model", str) or None, bool(body.take("stream", bool))
    asked = CompletionRequest(
        model, prompts, options, stream, at_end or running, running, body.num_bytes
    )
    asked.user = body.take("user", str)
    asked.shows_token_ids = bool(body.take("return_token_ids", bool))
    asked.spells_ids = bool(body.take("return_tokens_as_token_ids", bool))
    options["return_prompt_ids"] = asked.shows_token_ids or None
    options["prompt_logprobs"] = body.take("prompt_logprobs", int)
    asked.shows_prompt_scores = options["prompt_logprobs"] is not None
    return asked


def _flag(body: Body, name: str) -> bool:
    """Load tools send these as text."""
    if (value := body.take(name)) not in (None, True, False, "true", "false"):
        raise body.error(name, "must be true or false")
    return value in (True, "true")


def _as_object(schema: Any) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        schema = json.loads(schema) if isinstance(schema, str) else schema
    if not isinstance(schema, dict):
        raise FieldError("json_schema", "must be a JSON object")
    return schema


def _read_format(form: Body) -> Any:
    kind, schema = form.take_one_of("type", "text", "json_object", "json_schema"), None
    if kind == "json_schema":
        named = form.take_object("json_schema", required=True)
        schema = named.take("schema")
        named.finish(("name", "description", "strict"))  # every schema is followed strictly
    form.finish()
    return {"type": "object"} if schema is None and kind != "text" else schema


def _are_tokens(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(type(x) is int for x in prompt)
