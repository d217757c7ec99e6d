"""Reading text files line by line, in every encoding."""

import gzip

import pytest

from wengert.data import Dataset

ENCODINGS = ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def told(encoding):
    return None if encoding.startswith("utf-8") else encoding


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_lines_of_several_files(tmp_path, encoding):
    lines = ["first", "", "  x\x0cy ", *["filler"] * 20_000, "naïve…"]
    (tmp_path / "a").write_bytes("\r\n".join(lines).encode(encoding))
    (tmp_path / "b").write_bytes(gzip.compress("last\n".encode(encoding)))
    assert list(Dataset.from_text_lines([tmp_path / "a", tmp_path / "b"], encoding=told(encoding))) == [*lines, "last"]


NOT_UTF_8 = [
    (text, encoding)
    for text in ["name\n°§\n", "\nname\n"]
    for encoding in ["cp1250", "cp1251", "shift_jis", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
    if text.encode(encoding) != text.encode("utf-8")
]


@pytest.mark.parametrize(("text", "encoding"), NOT_UTF_8)
def test_no_encoding_is_guessed(tmp_path, text, encoding):
    path = tmp_path / "a"
    path.write_bytes(text.encode(encoding))
    for source in (Dataset.from_text_lines, Dataset.from_csv):
        with pytest.raises(ValueError, match="encoding="):
            list(source(path))
