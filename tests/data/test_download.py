"""Downloads from a server on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from wengert.data import get_file

CONTENT = bytes(range(256)) * 1000
DIGEST = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server(monkeypatch):
    requests, is_over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response({"/missing": 404, "/moved": 302, "/later": 202, "/part": 206}.get(self.path, 200))
            self.send_header("Content-Length", len(CONTENT) * (self.path != "/moved"))
            self.send_header("Location", "/data.bin")
            self.end_headers()
            self.wfile.write(
                CONTENT[
                    : {"/cut": 9, "/stalled": 9, "/missing": 0, "/moved": 0, "/later": 0, "/part": 9}.get(self.path)
                ]
            )
            if self.path == "/stalled":
                is_over.wait()

        def log_message(self, *args):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{running.server_port}", requests
        is_over.set()
        running.shutdown()


def test_a_file_is_fetched_once_with_progress_and_again_if_the_copy_is_damaged(server, tmp_path, capsys):
    url, requests = server
    path = get_file(f"{url}/data.bin", sha256=DIGEST.upper(), cache_dir=tmp_path / "new")
    assert get_file(f"{url}/data.bin", cache_dir=tmp_path / "new") == path
    assert (path.read_bytes(), path.suffix, len(requests)) == (CONTENT, ".bin", 1)
    assert "100%" in capsys.readouterr().err
    path.write_bytes(b"damaged")
    assert get_file(f"{url}/data.bin", sha256=DIGEST, cache_dir=tmp_path / "new").read_bytes() == CONTENT


def test_each_address_has_its_own_file_inside_the_cache(server, tmp_path):
    paths = {
        get_file(server[0] + end, cache_dir=tmp_path) for end in ("/a/x", "/b/x", "/..%2F..%2Fx", "/grün 2", "/moved")
    }
    assert paths == set(tmp_path.iterdir())
    assert [path.read_bytes() for path in paths] == [CONTENT] * 5


@pytest.mark.parametrize(
    ("end", "error", "words"),
    [
        ("/missing", OSError, "404"),
        ("/later", OSError, "202"),
        ("/part", OSError, "206"),
        ("/cut", ConnectionError, "9 of 256000"),
        ("/stalled", TimeoutError, "silent"),
        ("/data.bin", ValueError, DIGEST),
    ],
)
def test_a_failure_is_named_and_leaves_no_file(server, tmp_path, end, error, words):
    with pytest.raises(error, match=words):
        get_file(server[0] + end, sha256="0" * 64, cache_dir=tmp_path, timeout=1)
    assert not list(tmp_path.iterdir())
