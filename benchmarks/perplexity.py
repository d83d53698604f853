"""What rounding the weights or the KV cache costs in perplexity, on Python's language reference."""

import math
import statistics
from pydoc_data.topics import topics

from benchmarks.workload import MODEL
from loraplex import Engine, Request, Settings

PASSAGES, TOKENS = 24, 512
CASES = [
    {},
    *({"quantize": value} for value in ("int8", "w8a8", "nf4")),
    *({"kv_cache_dtype": value} for value in ("bfloat16", "fp8")),
]


def perplexity(engine: Engine, adapter: str | None) -> float:
    texts = (engine.tokenize(Request(text=text[:4000])) for _, text in sorted(topics.items()))
    passages = [tokens[:TOKENS] for tokens in texts if len(tokens) >= TOKENS][:PASSAGES]
    sampling = {"max_tokens": 1, "prompt_logprobs": 0}
    requests = [Request(input_ids=ids, adapter=adapter, sampling=sampling) for ids in passages]
    scores = [
        entry[token]["logprob"]
        for ids, (output,) in zip(passages, engine.generate(requests), strict=True)
        for token, entry in zip(ids[1:], output.prompt_logprobs[1:], strict=True)
    ]
    return math.exp(-statistics.mean(scores))


def main() -> None:
    for case in CASES:
        with Engine(Settings(MODEL, "examples/adapters", **case)) as engine:
            base, pirate = (perplexity(engine, adapter) for adapter in (None, "pirate"))
        print(f"{case or 'as stored'}: {base:.3f}, and {pirate:.3f} with pirate", flush=True)


if __name__ == "__main__":
    main()
