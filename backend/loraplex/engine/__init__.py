"""Prompts in, text out."""

from loraplex.engine.chunks import Chunk
from loraplex.engine.loop import Engine
from loraplex.engine.request import Output, Request, Update

__all__ = ["Chunk", "Engine", "Output", "Request", "Update"]
