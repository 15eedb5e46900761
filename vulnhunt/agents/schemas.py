"""JSON Schemas for tools, from msgspec types, without what only costs tokens."""

import re
from collections import Counter
from typing import Any

import msgspec

from vulnhunt.method.contract.schemas import limited

# Servers that compile a schema into a grammar unroll each bound, and refuse large ones. Decoding enforces them anyway.
_SHOWN_UP_TO = {"maxLength": 200, "maxItems": 50}
_NOISE = {"title", "default", "discriminator", "minLength"}
_REFERENCE = re.compile(r'"\$ref":"#/\$defs/([^"]+)"')


def schema_of(shape: type) -> bytes:
    """An object at the root, as every protocol requires. Only types that are used twice stay in `$defs`."""
    (root,), definitions = msgspec.json.schema_components([limited(shape)], ref_template="#/$defs/{name}")
    uses = Counter(_REFERENCE.findall(msgspec.json.encode([root, definitions]).decode()))

    def trim(node: dict[str, Any]) -> dict[str, Any]:
        if uses[name := node.get("$ref", "").rpartition("/")[2]] == 1:
            node = definitions[name] | {key: value for key, value in node.items() if key != "$ref"}
        kept = {
            key: value
            for key, value in node.items()
            if key not in _NOISE and value != [] and not (key in _SHOWN_UP_TO and value > _SHOWN_UP_TO[key])
        }
        if "properties" in kept:
            kept["properties"] = {key: trim(value) for key, value in kept["properties"].items()}
        if "items" in kept:
            kept["items"] = trim(kept["items"])
        if "anyOf" in kept:
            kept["anyOf"] = [trim(each) for each in kept["anyOf"]]
        if "enum" in kept:
            kept["type"] = "string"
        return kept

    shared = {name: trim(node) for name, node in definitions.items() if uses[name] > 1}
    return msgspec.json.encode(trim(root) | ({"$defs": shared} if shared else {}))
