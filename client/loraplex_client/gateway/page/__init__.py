"""The page at /. Its files hold no data, so they need no key."""

from importlib.resources import files

from fastapi import HTTPException, Response

_TYPES = {
    "index.html": "text/html",
    "page.css": "text/css",
    **dict.fromkeys(("api.js", "adapters.js", "compare.js", "page.js"), "text/javascript"),
}
_HEADERS = {
    # So that even a slip in the scripts could neither run a model's words nor send the key away.
    "content-security-policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def index() -> Response:
    return await file("index.html")


async def file(name: str) -> Response:
    if name not in _TYPES:
        raise HTTPException(404)
    return Response((files(__name__) / name).read_bytes(), 200, _HEADERS, _TYPES[name])
