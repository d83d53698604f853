"""Warns of a Triton with known holes on an address that other machines reach."""

import re

from loraplex_client.gateway.options import bracketed
from loraplex_client.inputs import is_loopback

# Containers 25.07 and 25.08 closed remote code execution in the Python backend (CVE-2025-23319,
# CVE-2025-23316), and 26.03, which is this version, a bypass of authentication (CVE-2026-24207).
_FIXED = (2, 67)


def old_triton_warning(version: str, address: str) -> str | None:
    numbers = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if numbers >= _FIXED or is_loopback(bracketed(address)):
        return None
    return (
        f"Triton {version} listens on {address}, and is older than NVIDIA's fixes for remote code "
        "execution. Keep its ports on 127.0.0.1, or run the Triton of NVIDIA's container 26.03 "
        "or later"
    )
