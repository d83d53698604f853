"""Streams an adapter's answer with NVIDIA's tritonclient, and nothing of Loraplex's."""

import argparse
import json
import queue

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype


def tensor(name: str, value: str | bool) -> triton.InferInput:
    """The model batches, so even a single value has the shape [1, 1]."""
    array = np.array([[value]], dtype=bool if isinstance(value, bool) else object)
    result = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    result.set_data_from_numpy(array)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="Triton's gRPC address, such as localhost:8001")
    parser.add_argument("--adapter", default="pirate", help="(default: %(default)s)")
    parser.add_argument("--prompt", default="What is a black hole?")
    args = parser.parse_args()
    inputs = [
        tensor("messages", json.dumps([{"role": "user", "content": args.prompt}])),
        tensor("adapter_id", args.adapter),
        tensor("sampling_parameters", json.dumps({"max_tokens": 48, "temperature": 0})),
        tensor("stream", True),
    ]
    responses: queue.SimpleQueue = queue.SimpleQueue()
    with triton.InferenceServerClient(args.url) as client:
        # The callback runs on the client's own thread.
        client.start_stream(lambda result, error: responses.put((result, error)))
        client.async_stream_infer("loraplex", inputs)
        while True:
            result, error = responses.get()
            if error:
                raise SystemExit(error.message())
            print(result.as_numpy("text_output").item().decode(), end="", flush=True)
            if result.get_response().parameters["triton_final_response"].bool_param:
                break
    print()


if __name__ == "__main__":
    main()
