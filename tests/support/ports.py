"""Ports that stay free until a server listens on them, which may be long after it starts."""

import atexit
import contextlib
import socket

# Below those that Linux gives to outgoing connections and to listeners on port 0.
_CANDIDATES = iter(range(20000, 32768))


def reserve_port():
    for port in _CANDIDATES:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            # Holding the UDP port of that number keeps other test processes from choosing it.
            claim = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
            atexit.register(stack.pop_all().close)
            return port
    raise RuntimeError("no port is free")
