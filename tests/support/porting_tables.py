"""Makes the files that come from the table of habits. To rewrite them, run `python -m tests.support.porting_tables`."""

import itertools
import re
import textwrap

from tests.support.paths import ROOT
from wengert.habits.table import habits, rows

LIBRARIES_BY_PAGE = {"pytorch": ["PyTorch"], "tensorflow": ["TensorFlow", "Keras"], "jax": ["JAX"]}
START, END = (
    "<!-- Generated from src/wengert/habits by tests/support/porting_tables.py. -->",
    "<!-- End of the tables. -->",
)
ATTRIBUTES_HEADER = '''\
"""The attributes of other libraries' classes for which `habits` has advice, by the name of wengert's class.

The classes need these names before the table is loaded. `python -m tests.support.porting_tables` writes this file.
"""
'''


def markdown_tables(library):
    for section, section_rows in itertools.groupby(rows(library), lambda row: row.section):
        lines = [f"### {section}", "", f"| {library} | wengert |", "|---|---|"]
        for row in section_rows:
            spellings = ", ".join(f"`{spelling.removeprefix('~')}`" for spelling in row.spellings)
            lines.append(f"| {spellings} | {row.advice} |")
        yield "\n".join(lines)


def page_with_tables(path, libraries):
    before, _, after = re.split(f"({re.escape(START)}.*{re.escape(END)})", path.read_text("utf-8"), flags=re.DOTALL)
    tables = [table for library in libraries for table in markdown_tables(library)]
    return before + "\n\n".join([START, *tables, END]) + after


def attributes_module():
    attributes = sorted({(x.owner, x.name) for x in habits() if x.kind == "name" and not x.owner.startswith("wg")})
    lines = [ATTRIBUTES_HEADER, "FOREIGN_ATTRIBUTES = {"]
    for owner, pairs in itertools.groupby(attributes, lambda pair: pair[0]):
        names = textwrap.fill(" ".join(name for _, name in pairs), 112)
        lines += [f'    "{owner}": """', textwrap.indent(names, " " * 8), '    """,']
    return "\n".join([*lines, "}", ""])


def generated_files():
    """Return the text that each file should have, by its path."""
    pages = {ROOT / "docs" / "porting" / f"{page}.md": libraries for page, libraries in LIBRARIES_BY_PAGE.items()}
    files = {path: page_with_tables(path, libraries) for path, libraries in pages.items()}
    return files | {ROOT / "src" / "wengert" / "utils" / "foreign_attributes.py": attributes_module()}


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, "utf-8")
