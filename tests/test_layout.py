"""The tests lie in the same folders as the source, and share code only through `tests/support`."""

import ast

from tests.support.paths import ROOT, TESTS

TEST_FILES = sorted(TESTS.rglob("test_*.py"))


def imported_names(path):
    """Yield the dotted name of everything that the file imports."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_file_imports_a_test_file():
    test_modules = {path.stem for path in TEST_FILES}
    assert test_modules
    imports = [(path, name) for path in TESTS.rglob("*.py") for name in imported_names(path)]
    assert [(path, name) for path, name in imports if test_modules & set(name.split("."))] == []


def test_every_folder_of_tests_is_a_package_of_the_source():
    folders = {path.parent.relative_to(TESTS) for path in TEST_FILES}
    assert len(folders) > 1
    assert {folder for folder in folders if not (ROOT / "src" / "wengert" / folder / "__init__.py").exists()} == set()
