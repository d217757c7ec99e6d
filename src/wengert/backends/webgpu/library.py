"""Links a shader with the functions that it calls from the `.wgsl` files of this package."""

from __future__ import annotations

import re
from functools import cache
from importlib import resources

# A definition either fits on one line, or ends with a line that holds only its closing brace.
_DEFINITION = re.compile(r"^(?:fn|struct) (\w+)(?:[^\n]*\}$|.*?^\}$)", re.MULTILINE | re.DOTALL)


@cache
def definitions() -> dict[str, str]:
    """Return the source of each function and struct in the library, by name."""
    texts = [file.read_text("utf-8") for file in resources.files(__package__).iterdir() if file.name.endswith(".wgsl")]
    return {match[1]: match[0] for text in texts for match in _DEFINITION.finditer(text)}


def link(source: str) -> str:
    """Return `source` preceded by the library's definitions that it uses, directly or indirectly."""
    library = definitions()
    needed: dict[str, str] = {}
    unscanned = [source]
    while unscanned:
        for name in re.findall(r"(\w+)\(", unscanned.pop()):
            if name in library and name not in needed:
                needed[name] = library[name]
                unscanned.append(library[name])
    return "\n".join([*needed.values(), source])
