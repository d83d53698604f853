"""Prompts in, text out."""

from loraplex.engine.loop import Engine
from loraplex.inputs.chunks import Chunk
from loraplex.inputs.request import Output, Request, Update

__all__ = ["Chunk", "Engine", "Output", "Request", "Update"]
