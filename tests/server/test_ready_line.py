"""What `serve` learns from a real Triton once it is up."""

import httpx

from loraplex.launch import triton_binary


def test_a_real_servers_ready_line_and_version(server):
    assert "\nReady. Running on cpu in float32 (native). Try: loraplex generate" in server.log
    assert "warning" not in server.log.partition("Ready")[0]
    version = httpx.get(f"{server.url('http')}/v2", trust_env=False).json()["version"]
    assert (version == triton_binary.EMBEDDED_VERSION) == triton_binary.triton_command(
        []
    ).is_embedded
