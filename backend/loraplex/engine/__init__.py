"""The loop and the life of a request. api.py has the public class, and loop.py the step."""

from loraplex.engine.api import Engine
from loraplex.engine.outputs import Output, Update
from loraplex.inputs.chunks import Chunk
from loraplex.inputs.request import Request

__all__ = ["Chunk", "Engine", "Output", "Request", "Update"]
