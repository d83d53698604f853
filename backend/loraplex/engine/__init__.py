"""Prompts in, text out."""

from loraplex.engine.loop import Engine
from loraplex.engine.request import Output, Request

__all__ = ["Engine", "Output", "Request"]
