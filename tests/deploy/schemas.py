"""Strict validation of manifests, from the schemas of kubernetes-validate and KServe's SDK.

The SDK has no JSON schema, but its classes are generated from the same types as KServe's CRDs. They
give each field's name and type. They do not give the CRDs' enums and ranges.
"""

import ast
import functools
import json
import re
import sys
from importlib.resources import files
from pathlib import Path

import jsonschema
import kubernetes_validate

KUBERNETES = "1.32"
_SDK = Path(sys.prefix, "kserve/kserve/models")
_PLAIN = {"str": "string", "int": "integer", "bool": "boolean"}


def validate(manifest):
    """Raises jsonschema.ValidationError."""
    group, _, version = manifest["apiVersion"].rpartition("/")
    if group == "serving.kserve.io":
        schema = _schema(version.capitalize() + manifest["kind"], manifest)
        jsonschema.Draft202012Validator(schema | {"$defs": _core()}).validate(manifest)
    else:
        kubernetes_validate.validate(manifest, KUBERNETES, strict=True)


def _schema(kind, value):
    """Of an SDK type, as far down as `value` goes. Fails on a type that it does not know."""
    if kind in _PLAIN:
        return {"type": _PLAIN[kind]}
    if match := re.fullmatch(r"list\[(.+)]", kind):
        items = value if isinstance(value, list) else []
        return {"type": "array", "prefixItems": [_schema(match[1], item) for item in items]}
    if match := re.fullmatch(r"dict\(str, (.+)\)", kind):
        return {"type": "object", "additionalProperties": _schema(match[1], None)}
    if kind not in _sdk():
        pattern = rf"io\.k8s\..*\.(core|meta)\.v1\.{kind.removeprefix('V1')}"
        [name] = (name for name in _core() if re.fullmatch(pattern, name))
        return {"$ref": f"#/$defs/{name}"}
    fields, required = _sdk()[kind]
    given = value if isinstance(value, dict) else {}
    return {
        "type": "object",
        "properties": {name: _schema(fields[name], given[name]) for name in fields.keys() & given},
        "required": required,
        "additionalProperties": False,
    }


@functools.cache
def _core():
    folder = files(kubernetes_validate) / f"kubernetes-json-schema/v{KUBERNETES}.0-local-strict"
    return json.loads((folder / "_definitions.json").read_text())["$defs"]


@functools.cache
def _sdk():
    """Each class's fields with their types, and the required ones. Read, and never imported."""
    assert _SDK.is_dir(), "KServe's SDK is missing: run `make .venv/deploy-tools`"
    found = {}
    for path in _SDK.glob("v1*.py"):
        source = path.read_text()
        types, names = (
            ast.literal_eval(re.search(rf"{table} = (\{{.*?\}})", source, re.DOTALL)[1])
            for table in ("openapi_types", "attribute_map")
        )
        required = re.findall(r"`(\w+)`, must not be `None`", source)
        found[re.search(r"^class (\w+)", source, re.MULTILINE)[1]] = (
            {names[name]: kind for name, kind in types.items()},
            [names[name] for name in required],
        )
    return found
