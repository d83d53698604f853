"""Pushes to a store, with a stand-in for the engine's check."""

import asyncio

from loraplex.registry.files import CONFIG_FILE
from loraplex.registry.staging import copy_adapter


async def accept(upload):
    return {"digest": "d", "warnings": []}


def push(store, name, source, check=accept):
    """`source` is an adapter's folder, or the text of a config. Returns the new version."""

    async def fill(folder):
        if isinstance(source, str):
            (folder / CONFIG_FILE).write_text(source)
        else:
            copy_adapter(source, folder)

    return asyncio.run(store.push(name, fill, check))["version"]


def roll_back(store, name, number=None):
    return asyncio.run(store.roll_back(name, number, accept)).version


def set_alias(store, name, targets):
    asyncio.run(store.set_alias(name, targets))
