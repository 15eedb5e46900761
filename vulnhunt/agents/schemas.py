"""JSON Schemas for tools, from msgspec types, without what only costs tokens.

They hold no references and no unions, which servers drop, refuse or answer with a string. So a schema allows more than
its type does, and the type decides.
"""

from typing import Any, TypeAlias

import msgspec

from vulnhunt.method.contract.schemas import limited

Node: TypeAlias = dict[str, Any]

# Servers that compile a schema into a grammar unroll each bound, and refuse large ones. Decoding enforces them anyway.
_SHOWN_UP_TO = {"maxLength": 200, "maxItems": 50}
_NOISE = {
    "title",
    "default",
    "discriminator",
    "minLength",
    "minItems",
    "minimum",
    "additionalProperties",
    "$ref",
    "anyOf",
}


def schema_of(shape: type) -> bytes:
    (root,), definitions = msgspec.json.schema_components([limited(shape)], ref_template="{name}")

    def flat(node: Node) -> Node:
        inner = flat(definitions[node["$ref"]]) if "$ref" in node else {}
        if choices := [flat(each) for each in node.get("anyOf", ()) if each.get("type") != "null"]:
            inner = choices[0] if len(choices) == 1 else _joined(choices, node["discriminator"]["propertyName"])
        kept = {
            key: value
            for key, value in node.items()
            if key not in _NOISE and value != [] and not (key in _SHOWN_UP_TO and value > _SHOWN_UP_TO[key])
        }
        if "properties" in kept:
            kept["properties"] = {key: flat(value) for key, value in kept["properties"].items()}
        if "items" in kept:
            kept["items"] = flat(kept["items"])
        if "enum" in kept:
            kept["type"] = "string"
        return inner | kept

    return msgspec.json.encode(_said_once(flat(root), []) | {"additionalProperties": False})


def _said_once(node: Node, seen: list[Node]) -> Node:
    """An object that came before keeps only its shape, so that inlining still fits a small context."""
    if "items" in node:
        return node | {"items": _said_once(node["items"], seen)}
    if "properties" not in node:
        return node
    fields = node["properties"]
    if fields in seen:
        return node | {"properties": _bare(node)["properties"]}
    seen.append(fields)
    return node | {"properties": {name: _said_once(each, seen) for name, each in fields.items()}}


def _bare(node: Node) -> Node:
    kept: Node = {key: node[key] for key in ("type", "enum", "required") if key in node}
    if "items" in node:
        kept["items"] = _bare(node["items"])
    if "properties" in node:
        kept["properties"] = {name: _bare(each) for name, each in node["properties"].items()}
    return kept


def _joined(choices: list[Node], tag: str) -> Node:
    """One object with the fields of all. Each field says which values of `tag` take it."""
    by_tag = {each["properties"][tag]["enum"][0]: each for each in choices}
    meanings = " ".join(f"{name}: {each['description']}" for name, each in by_tag.items() if "description" in each)
    properties: Node = {tag: {"type": "string", "enum": list(by_tag), "description": meanings}}
    required = [field for field in choices[0]["required"] if all(field in each["required"] for each in choices)]
    for field in dict.fromkeys(field for each in choices for field in each["properties"] if field != tag):
        takers = [name for name, each in by_tag.items() if field in each["properties"]]
        properties[field] = node = by_tag[takers[0]]["properties"][field]
        if field not in required:
            uses = (f"{name} (required)" if field in by_tag[name]["required"] else name for name in takers)
            properties[field] = node | {
                "description": f"For {' or '.join(uses)}. {node.get('description', '')}".strip()
            }
    return {"type": "object", "properties": properties, "required": required}
