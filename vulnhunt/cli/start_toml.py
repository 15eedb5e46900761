"""Writing a way to start as the project file has it. Nothing from a target can leave its string or steer a terminal."""

import re

import msgspec

from vulnhunt.formats.start import Start


def start_toml(start: Start) -> str:
    return "\n".join(("[start]", *(f"{key} = {toml(value)}" for key, value in msgspec.to_builtins(start).items())))


def toml(value: object) -> str:
    if isinstance(value, dict):
        keys = (key if re.fullmatch(r"[\w-]+", key, re.ASCII) else toml(key) for key in value)
        return "{ " + ", ".join(f"{key} = {toml(each)}" for key, each in zip(keys, value.values(), strict=True)) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml, value))}]"
    if isinstance(value, str):
        text = re.sub(r'["\\]', r"\\\g<0>", value.encode(errors="replace").decode())
        return '"' + "".join(each if each.isprintable() else f"\\U{ord(each):08X}" for each in text) + '"'
    return str(value)
