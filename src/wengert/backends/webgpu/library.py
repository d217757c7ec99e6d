"""The WGSL functions that lie beside this file. A shader gets those that it calls."""

import re
from functools import cache
from importlib import resources

_DEFINITION = re.compile(r"^(?:fn|struct) (\w+)(?:[^\n]*\}$|.*?^\}$)", re.MULTILINE | re.DOTALL)


@cache
def definitions() -> dict[str, str]:
    texts = [file.read_text("utf-8") for file in resources.files(__package__).iterdir() if file.name.endswith(".wgsl")]
    return {match[1]: match[0] for text in texts for match in _DEFINITION.finditer(text)}


def linked(source: str) -> str:
    known, needed, unread = definitions(), dict[str, str](), [source]
    while unread:
        for name in re.findall(r"(\w+)\(", unread.pop()):
            if name in known and name not in needed:
                unread.append(needed.setdefault(name, known[name]))
    return "\n".join([*needed.values(), source])
