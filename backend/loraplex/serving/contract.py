"""The model's tensors, which config.pbtxt is written from. docs/api.md says what they mean."""

from typing import NamedTuple


class Tensor(NamedTuple):
    name: str
    data_type: str
    length: int  # -1 for any


INPUTS = (
    Tensor("text_input", "STRING", 1),
    Tensor("input_ids", "INT32", -1),
    Tensor("messages", "STRING", 1),
    Tensor("chunks", "STRING", -1),
    Tensor("chunk_types", "STRING", -1),
    Tensor("control", "STRING", 1),
    Tensor("adapter_id", "STRING", 1),
    Tensor("tools", "STRING", 1),
    Tensor("stream", "BOOL", 1),
    Tensor("sampling_parameters", "STRING", 1),
    Tensor("exclude_input_in_output", "BOOL", 1),
    Tensor("task", "STRING", 1),
    Tensor("text_pair", "STRING", 1),
)

OUTPUTS = (
    Tensor("text_output", "STRING", -1),
    Tensor("token_ids", "INT32", -1),
    Tensor("token_logprobs", "FP32", -1),
    Tensor("logprobs", "STRING", -1),
    Tensor("prompt_logprobs", "STRING", -1),
    Tensor("index", "INT32", 1),
    Tensor("adapter_digest", "STRING", 1),
    Tensor("finish_reason", "STRING", -1),
    Tensor("num_input_tokens", "UINT32", 1),
    Tensor("num_cached_tokens", "UINT32", 1),
    Tensor("num_output_tokens", "UINT32", -1),
    Tensor("embedding", "FP32", -1),
    Tensor("logits", "FP32", -1),
    Tensor("probs", "FP32", -1),
    Tensor("labels", "STRING", -1),
    Tensor("offsets", "INT32", -1),
    Tensor("adapter_version", "STRING", 1),
    Tensor("prompt_token_ids", "INT32", -1),
    Tensor("thinking", "STRING", -1),
    Tensor("num_thinking_tokens", "UINT32", -1),
    Tensor("stop_string", "STRING", -1),
    Tensor("call_format", "STRING", 1),
)

# Those of Triton's vLLM backend, for a model that `init --from-vllm` writes.
VLLM_OUTPUTS = (
    Tensor("text_output", "STRING", -1),
    Tensor("finish_reason", "STRING", -1),
    Tensor("cumulative_logprob", "FP32", -1),
    Tensor("logprobs", "STRING", -1),
    Tensor("num_input_tokens", "UINT32", 1),
    Tensor("num_output_tokens", "UINT32", -1),
)
VLLM_INPUTS = (
    Tensor("text_input", "STRING", 1),
    Tensor("image", "STRING", -1),
    Tensor("stream", "BOOL", 1),
    Tensor("sampling_parameters", "STRING", 1),
    Tensor("exclude_input_in_output", "BOOL", 1),
    *(Tensor(f"return_{output.name}", "BOOL", 1) for output in VLLM_OUTPUTS[1:]),
)

# Starts each line that the engine writes to Triton's standard error, so that `serve` can show it.
LOG_PREFIX = "loraplex: "
# `serve` shows these two messages only after start-up, when they are news.
LOADED, UNLOADING = "loaded", "unloading"
