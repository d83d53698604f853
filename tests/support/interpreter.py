"""Spares Triton-lang's interpreter work that changes no result, which is half of its time."""

import dataclasses
import functools

from triton.runtime import interpreter


def speed_up():
    # Overflow is worked out for an assertion that only the debug mode makes.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    interpreter._get_np_dtype = _cached_by_name(interpreter._get_np_dtype)

    # Every call of a device function patches the language again. Once for each launch is enough.
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    @functools.wraps(launch)
    def launch_afresh(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _cached_by_name(convert):
    known = {}

    def cached(dtype):
        if (name := dtype.scalar.name) not in known:
            known[name] = convert(dtype)
        return known[name]

    return cached
