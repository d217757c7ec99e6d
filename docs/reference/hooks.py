"""What the build of the manual needs beyond `mkdocs.yml`.

pytest imports this file too, without the packages of the build, so the functions import those themselves.
"""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def _as_page(path):
    """The site's root is both the checkout's and `docs/`, so links lose that folder."""
    return re.sub(r"\]\(((?:\.\./)*)docs/", r"](\1", (ROOT / path).read_text(encoding="utf-8"))


def on_files(files, config):
    """Bring in the README, and the files outside `docs/` that it links to."""
    from mkdocs.structure.files import File

    files.get_file_from_path("index.md").content_string = _as_page("README.md")
    linked = re.findall(r"\]\((?!docs/)([\w./-]+)[#)]", (ROOT / "README.md").read_text(encoding="utf-8"))
    for path in sorted({"examples/README.md", *linked}):
        if (ROOT / path).is_file():
            content = _as_page(path) if path.endswith(".md") else (ROOT / path).read_bytes()
            files.append(File.generated(config, path, content=content))
    return files


def on_config(config):
    """Show the examples in docstrings, which have no fences, as code."""
    from markdown.extensions import Extension
    from markdown.preprocessors import Preprocessor

    class Examples(Preprocessor, Extension):
        def extendMarkdown(self, md):  # noqa: N802
            md.preprocessors.register(self, "examples", 100)

        def run(self, lines):
            text = "\n".join(lines)
            if "```" not in text:
                text = re.sub(r"^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", text, flags=re.MULTILINE)
            return text.split("\n")

    config.markdown_extensions.append(Examples())


on_config.mkdocs_priority = 50  # before mkdocstrings copies the list
