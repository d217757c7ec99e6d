"""The readers of text, CSV and safetensors files refuse a huge file without loading it into memory."""

import gzip
import json
import os
import re
import zlib
from pathlib import Path

import pytest

from tests.support.processes import run_python


def packed(header, body=b"", notes=None):
    """Return the bytes of a safetensors file. `notes` becomes its metadata, with a valid checksum."""
    if notes is not None:
        parts = [body[slice(*header[name]["data_offsets"])] for name in sorted(header.keys() - {"__metadata__"})]
        checksum = f"{zlib.crc32(b''.join([notes.encode(), *parts])):08x}"
        header = header | {"__metadata__": {"wengert.format": "1", "wengert": notes, "wengert.crc32": checksum}}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


@pytest.mark.heavy
def test_huge_input_is_refused_in_bounded_memory(tmp_path):
    pytest.importorskip("resource")
    if not Path("/proc/self/statm").exists():
        pytest.skip("the size of a process is not known here")
    many = lambda piece, count: gzip.compress(piece * (2**22 // len(piece))) * count  # gzip members of 4 MB
    deep = '{"tree": ' + "[" * 10**6 + "]" * 10**6 + "}"
    files = {
        "line.gz": (many(b"a", 1000), "line 1.*longer than 134,217,728"),
        "line.csv.gz": (many(b"a,", 1000), "line 1.*longer than 16,777,216"),
        "line.csv": (b"a,b\n" + b"1,2\n" * 2000, "line 2002.*longer than 16,777,216"),
        "row.csv.gz": (gzip.compress(b"a,b\n") + many(b'"' + b"x" * 999 + b'\n",', 1000), "line 2.*16,777,216"),
        "rows.csv.gz": (gzip.compress(b"a,b\n") + (many(b"x" * 9999 + b",", 1) + gzip.compress(b"\n")) * 1000, "cells"),
        "header.safetensors": ((2**31).to_bytes(8, "little") + b"{", "header.*100,000,000 bytes"),
        "deep.safetensors": (packed({}, notes=deep), "200 levels"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    for name in ["line.csv", "header.safetensors"]:
        os.truncate(tmp_path / name, 2**32)  # a sparse file, which takes no disk space
    messages = run_python(f"""
        import os, pathlib, resource, sys, wengert as wg
        from wengert.data import Dataset
        used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))
        sys.setrecursionlimit(10**7)  # so that Python does not stop the parser before the stack overflows
        os.chdir({str(tmp_path)!r})
        table = lambda name: Dataset.from_csv(name, dict(a=str))
        for name in {list(files)}:
            try:
                list((table if "csv" in name else Dataset.from_text_lines if "gz" in name else wg.load)(name))
            except ValueError as error:
                print(error)""")
    for message, (name, (_, words)) in zip(messages.splitlines(), files.items(), strict=True):
        assert re.search(f"{name}.*{words}", message)
