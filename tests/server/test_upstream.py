"""The gateway's parts that need no Triton."""

import asyncio
import socket

from loraplex_client import UnavailableError
from loraplex_client.gateway import upstream
from loraplex_client.gateway.metrics import relay
from loraplex_client.gateway.offsets import Offsets


def test_callers_share_one_wait_for_a_silent_server(monkeypatch):
    monkeypatch.setattr(upstream, "_ASK_SECONDS", 0.2)
    asked, index = [], upstream.AsyncGrpcTransport.index
    monkeypatch.setattr(
        upstream.AsyncGrpcTransport, "index", lambda self: asked.append(1) or index(self)
    )

    async def run(port):
        server = upstream.Upstream(f"grpc://127.0.0.1:{port}")
        errors = await asyncio.gather(*(server.models() for _ in range(3)), return_exceptions=True)
        await server.close()
        return errors

    with socket.create_server(("127.0.0.1", 0)) as silent:
        errors = asyncio.run(run(silent.getsockname()[1]))
    assert ([type(error) for error in errors], len(asked)) == ([UnavailableError] * 3, 1)


def test_with_several_models_the_router_gets_the_names_that_callers_send():
    labels = 'max_lora="4",running_lora_adapters="x",waiting_lora_adapters=""'
    page = "".join(f'loraplex_lora_requests_info{{model="{x}",{labels}}} 1\n' for x in "ab")
    assert b'running_lora_adapters="a/x,b/x"' in relay(page, with_names=True)


def test_offsets_survive_a_leading_space_and_a_normalised_letter():
    words = ["<s>", " the", " \u00e9", " the"]
    placed = Offsets().place(
        "the e\u0301 the", [(word, word.encode()) for word in words], last=True
    )
    assert [offset for _, offset in placed] == [0, 0, 3, 6]
