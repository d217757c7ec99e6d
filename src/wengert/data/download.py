"""Downloads a file once, and keeps it in a cache folder."""

from __future__ import annotations

import hashlib
import http.client
import os
import re
import string
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

from tqdm.auto import tqdm

from wengert.utils.cache import cache_folder
from wengert.utils.files import atomic_write

_CHUNK_BYTES = 1 << 16
# The statuses of a response that carries the whole file. A proxy may answer 203 instead of 200.
_COMPLETE_STATUSES = (http.HTTPStatus.OK, http.HTTPStatus.NON_AUTHORITATIVE_INFORMATION)


def get_file(
    url: str, *, sha256: str | None = None, cache_dir: str | os.PathLike[str] | None = None, timeout: float = 30.0
) -> Path:
    """Download `url` unless it has been downloaded before, and return the path of the local copy.

    The file appears at that path only when it is complete, and when it matches `sha256` if that is given.

    Args:
        url: An http or https address.
        sha256: The digest that the file must have, in hexadecimal. A copy with another digest is downloaded again.
        cache_dir: The folder of the copy. The default is `downloads` in the user's cache folder, or in the folder that
            the environment variable `WENGERT_CACHE` names.
        timeout: The number of seconds to wait for the server to send anything.

    >>> path = wg.data.get_file("https://example.com/iris.csv")  # doctest: +SKIP
    >>> rows = wg.data.Dataset.from_csv(path)  # doctest: +SKIP
    """
    url_parts = urllib.parse.urlsplit(url)
    if url_parts.scheme not in ("http", "https") or not url_parts.netloc:
        raise ValueError(f"get_file: expected an http or https address, not {url!r}")
    if sha256 is not None and not re.fullmatch("[0-9a-fA-F]{64}", sha256):
        raise ValueError(f"get_file: sha256 must be 64 hexadecimal digits, not {sha256!r}")
    folder = Path(cache_dir or cache_folder() / "downloads").expanduser()
    name = _safe_file_name(url_parts.path)
    url_hash = hashlib.sha256(url.encode()).hexdigest()[:12]  # Two addresses may end in the same name.
    path = folder / f"{url_hash}-{name or 'file'}"
    if path.is_file() and (sha256 is None or _sha256_of(path) == sha256.lower()):
        return path
    with atomic_write(path) as draft:
        _download(_percent_encode(url_parts), draft, name, timeout)
        if sha256 is not None:
            actual = _sha256_of(draft)
            if actual != sha256.lower():
                raise ValueError(f"get_file: {url} has the sha256 {actual}, not {sha256}")
    return path


def _safe_file_name(url_path: str) -> str:
    """Return the last segment of a URL's path, shortened, and with only characters that every file system allows."""
    last_segment = urllib.parse.unquote(url_path.rpartition("/")[2])
    return re.sub(r"[^\w.-]", "_", last_segment, flags=re.ASCII)[-100:]


def _percent_encode(url_parts: urllib.parse.SplitResult) -> str:
    """Return the URL with spaces and non-ASCII characters escaped, which `urlopen` would refuse."""
    scheme, host, *rest = url_parts
    escaped = [urllib.parse.quote(part, safe=string.punctuation) for part in rest]
    return urllib.parse.urlunsplit([scheme, host, *escaped])


def _sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _download(url: str, path: Path, progress_label: str, timeout: float) -> None:
    try:
        with urllib.request.urlopen(url, timeout=timeout) as response, path.open("wb") as file:
            if response.status not in _COMPLETE_STATUSES:
                raise OSError(f"get_file: {url} answered {response.status} {response.reason}, without the whole file")
            size = response.length
            with tqdm(desc=progress_label, total=size, unit="B", unit_scale=True) as progress:
                while chunk := response.read1(_CHUNK_BYTES):
                    file.write(chunk)
                    progress.update(len(chunk))
            if size is not None and file.tell() < size:
                raise http.client.HTTPException(f"it ended after {file.tell()} of {size} bytes")
    except urllib.error.HTTPError as error:
        error.close()
        raise OSError(f"get_file: {url} answered {error.code} {error.reason}") from None
    except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
        reason = getattr(error, "reason", error)
        if isinstance(reason, TimeoutError):
            raise TimeoutError(f"get_file: {url} was silent for {timeout} seconds") from None
        raise ConnectionError(f"get_file: could not fetch {url}: {reason}") from None
