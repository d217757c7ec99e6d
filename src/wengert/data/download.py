"""Files from the web, fetched once."""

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

_CHUNK = 1 << 16
_WHOLE = (http.HTTPStatus.OK, http.HTTPStatus.NON_AUTHORITATIVE_INFORMATION)  # a proxy may answer 203 in place of 200


def get_file(
    url: str, *, sha256: str | None = None, cache_dir: str | os.PathLike[str] | None = None, timeout: float = 30.0
) -> Path:
    """The path of a local copy of `url`, which is downloaded unless it is there already.

    Args:
        url: An http or https address.
        sha256: The digest that the file must have, in hexadecimal. A copy with another is fetched again.
        cache_dir: By default `downloads` in the user's cache folder, or under `WENGERT_CACHE`.
        timeout: The seconds for which the server may stay silent.
    """
    address = urllib.parse.urlsplit(url)
    if address.scheme not in ("http", "https") or not address.netloc:
        raise ValueError(f"get_file: expected an http or https address, not {url!r}")
    if sha256 is not None and not re.fullmatch("[0-9a-fA-F]{64}", sha256):
        raise ValueError(f"get_file: sha256 must be 64 hexadecimal digits, not {sha256!r}")
    usual = cache_folder() / "downloads"
    name = re.sub(r"[^\w.-]", "_", urllib.parse.unquote(address.path.rpartition("/")[2]), flags=re.ASCII)[-100:]
    # Two addresses may end in the same name.
    path = Path(cache_dir or usual).expanduser() / f"{hashlib.sha256(url.encode()).hexdigest()[:12]}-{name or 'file'}"
    if path.is_file() and (sha256 is None or _digest(path) == sha256.lower()):
        return path
    with atomic_write(path) as partial:
        encoded = [urllib.parse.quote(part, safe=string.punctuation) for part in address[2:]]
        _download(urllib.parse.urlunsplit([*address[:2], *encoded]), partial, name, timeout)
        if sha256 is not None and (found := _digest(partial)) != sha256.lower():
            raise ValueError(f"get_file: {url} has the sha256 {found}, not {sha256}")
    return path


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _download(url: str, path: Path, name: str, timeout: float) -> None:
    try:
        with urllib.request.urlopen(url, timeout=timeout) as response, path.open("wb") as file:
            if response.status not in _WHOLE:
                raise OSError(f"get_file: {url} answered {response.status} {response.reason}, without the whole file")
            size = response.length
            with tqdm(desc=name, total=size, unit="B", unit_scale=True) as progress:
                while chunk := response.read1(_CHUNK):
                    progress.update(file.write(chunk))
            if size is not None and file.tell() < size:
                raise http.client.HTTPException(f"it ended after {file.tell()} of {size} bytes")
    except urllib.error.HTTPError as error:
        error.close()
        raise OSError(f"get_file: {url} answered {error.code} {error.reason}") from None
    except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
        if isinstance(reason := getattr(error, "reason", error), TimeoutError):
            raise TimeoutError(f"get_file: {url} was silent for {timeout} seconds") from None
        raise ConnectionError(f"get_file: could not fetch {url}: {reason}") from None
