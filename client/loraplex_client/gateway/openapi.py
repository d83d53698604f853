"""The OpenAPI description of the routes that a gateway has."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from fastapi.routing import APIRoute

Json = dict[str, Any]
_TYPES = {"s": "string", "i": "integer", "n": "number", "b": "boolean", "a": "array", "o": "object"}
_TYPES["z"] = "null"


class _Route(NamedTuple):
    """A field is `name:types`, with a letter of `_TYPES` for each. `!` marks a required one."""

    summary: str
    body: str = ""
    answer: str = ""
    query: str = ""


_SAMPLING = "model:s stream:b temperature:n top_p:n top_k:i seed:i timeout_s:n cache_salt:s"
_COMPLETION = (
    f"{_SAMPLING} max_tokens:i n:i stop:sa presence_penalty:n frequency_penalty:n logit_bias:o "
    "repetition_penalty:n min_p:n response_format:o stream_options:o user:s prompt_logprobs:i "
    "return_token_ids:b return_tokens_as_token_ids:b add_special_tokens:b skip_special_tokens:b"
)
_CHOICES = "!id:s !model:s !choices:a usage:o system_fingerprint:sz adapter_version:s"
_CHAT = "tools:a chat_template_kwargs:o add_generation_prompt:b continue_final_message:b"
_MESSAGE = "!messages:a system:sa tools:a tool_choice:o thinking:o output_config:o"
_RESPONSE = "!id:s !status:s !model:s !output:a usage:o adapter_version:s"
_LIST, _GONE = "!object:s !data:a", "!deleted:b"
_ROUTES = {
    "GET /": _Route("A page to compare adapters"),
    "GET /page/{name}": _Route("The files of that page"),
    "GET /openapi.json": _Route("This description", answer="!openapi:s !paths:o"),
    "GET /health": _Route("Whether a model is ready", answer="!status:s"),
    "GET /metrics": _Route("Prometheus metrics"),
    "GET /v1/models": _Route("List base models and adapters", answer=_LIST),
    "GET /v1/models/{name}": _Route("Describe one", answer="!id:s !max_model_len:i parent:sz"),
    "GET /v1/adapters": _Route(
        "Search adapters", "", f"{_LIST} !total:i !models:a", "search:s limit:i"
    ),
    "POST /v1/completions": _Route(
        "Continue a prompt", f"!prompt:sa {_COMPLETION} echo:b logprobs:ib", _CHOICES
    ),
    "POST /v1/chat/completions": _Route(
        "Answer a chat",
        f"!messages:a {_COMPLETION} {_CHAT} max_completion_tokens:i tool_choice:so logprobs:b "
        "top_logprobs:i parallel_tool_calls:b reasoning_effort:s separate_reasoning:b "
        "include_reasoning:b thinking_token_budget:i",
        _CHOICES,
    ),
    "POST /v1/responses": _Route(
        "Answer in OpenAI's Responses API",
        f"input:sa {_SAMPLING} instructions:s max_output_tokens:i tools:a tool_choice:so text:o "
        "parallel_tool_calls:b reasoning:o store:b previous_response_id:s metadata:o user:s "
        "thinking_token_budget:i",
        _RESPONSE,
    ),
    "GET /v1/responses/{name}": _Route("Read a stored response", answer=_RESPONSE),
    "DELETE /v1/responses/{name}": _Route("Delete a stored response", answer=_GONE),
    "POST /v1/messages": _Route(
        "Answer in Anthropic's Messages API",
        f"{_MESSAGE} !max_tokens:i {_SAMPLING} stop_sequences:a metadata:o",
        "!id:s !content:a !stop_reason:s !usage:o adapter_version:s",
    ),
    "POST /v1/messages/count_tokens": _Route(
        "Count a message's input", f"model:s {_MESSAGE}", "!input_tokens:i"
    ),
    "POST /v1/embeddings": _Route(
        "Embed texts", "model:s !input:sa encoding_format:s dimensions:i truncate:b", _LIST
    ),
    "POST /v1/rerank": _Route(
        "Rank documents", "model:s !query:s !documents:a top_n:i", "!results:a"
    ),
    "POST /classify": _Route("Classify or score", "model:s input:sa messages:a truncate:b", _LIST),
    "POST /tokenize": _Route(
        "Turn text into tokens", f"model:s prompt:s messages:a {_CHAT}", "!tokens:a !count:i"
    ),
    "POST /detokenize": _Route("Turn tokens into text", "model:s !tokens:a", "!prompt:s"),
    "GET /admin/usage": _Route(
        "Count requests and tokens", "", _LIST, "tenant:s model:s since:s until:s"
    ),
    "PUT /admin/adapters/{name}": _Route("Push a version, as a tar", answer="!version:i !digest:s"),
    "DELETE /admin/adapters/{name}": _Route("Remove an adapter and its versions", answer=_GONE),
    "GET /admin/adapters/{name}/versions": _Route("List an adapter's versions", answer=_LIST),
    "POST /admin/adapters/{name}/rollback": _Route("Restore a version", "version:i", "!version:i"),
    "PUT /admin/aliases/{name}": _Route("Set an alias", "!targets:o", "!targets:o"),
    "DELETE /admin/aliases/{name}": _Route("Remove an alias", answer=_GONE),
    "POST /v1/load_lora_adapter": _Route(
        "Load a checkpoint", "!lora_name:s !lora_path:s load_inplace:b"
    ),
    "POST /v1/unload_lora_adapter": _Route("Unload a checkpoint", "!lora_name:s"),
    "GET /server_info": _Route("Describe the server to a trainer", answer="!vllm_config:o"),
    "POST /pause": _Route("Change nothing, since a load needs no pause", answer="!status:s"),
    "POST /resume": _Route("Change nothing", answer="!status:s"),
}


def describe_routes(routes: Iterable[APIRoute]) -> Json:
    paths: dict[str, Json] = {}
    for route in routes:
        method, path = min(route.methods or ()), route.path_format
        paths.setdefault(path, {})[method.lower()] = _operation(method, path)
    schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Loraplex", "version": "1", "description": "It lists the common fields."},
        "paths": paths,
        "components": {"securitySchemes": schemes},
        "security": [{"bearer": []}, {"key": []}, {}],
    }


def _operation(method: str, path: str) -> Json:
    route = _ROUTES[f"{method} {path}"]
    places = [("path", "name:s" * ("{name}" in path)), ("query", route.query)]
    answer: Json = (
        {"application/json": {"schema": _object(route.answer)}} if route.answer else {"*/*": {}}
    )
    if "stream:b" in route.body:
        answer["text/event-stream"] = {"schema": {"type": "string"}}
    error = {"application/json": {"schema": _object("!error:o")}}
    operation: Json = {
        "summary": route.summary,
        "parameters": [
            {"name": name, "in": place, "required": place == "path", "schema": schema}
            for place, fields in places
            for name, schema in _object(fields)["properties"].items()
        ],
        "responses": {
            "200": {"description": "The answer", "content": answer},
            "default": {"description": "An error, with its cause", "content": error},
        },
    }
    if route.body:
        operation["requestBody"] = {
            "content": {"application/json": {"schema": _object(route.body)}}
        }
    elif method == "PUT":
        operation["requestBody"] = {"content": {"application/x-tar": {}}}
    return operation


def _object(fields: str) -> Json:
    pairs = [field.split(":") for field in fields.split()]
    return {
        "type": "object",
        "properties": {
            name.lstrip("!"): {"type": [_TYPES[x] for x in kinds] if kinds[1:] else _TYPES[kinds]}
            for name, kinds in pairs
        },
        "required": [name[1:] for name, _ in pairs if name.startswith("!")],
    }
