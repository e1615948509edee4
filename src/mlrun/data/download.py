"""Fetching a gzipped file into the cache, so that it is there whole and verified or not at all."""

import gzip
import hashlib
import http.client
import logging
import urllib.request
import zlib
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from mlrun.errors import InputError
from mlrun.files import replacing

log = logging.getLogger(__name__)

MAX_BYTES = 2**28
_CHUNK = 2**16


def download(url: str, target: Path, sha256: str) -> None:
    """Downloads a file and checks it.

    `sha256` is of the unpacked content, which is the same however a mirror has compressed it.
    """
    log.info("Downloading %s", url)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(url, timeout=30) as response, replacing(target) as file:
            _copy(response, file, target.name)
            file.seek(0)
            if hashlib.sha256(gzip.GzipFile(fileobj=file, mode="rb").read(MAX_BYTES)).hexdigest() != sha256:
                raise ValueError("its checksum is wrong")
    except (OSError, ValueError, EOFError, zlib.error, http.client.HTTPException) as error:
        raise InputError(
            f"Could not download {url} into {target.parent}: {error}. Try again, or fetch the files yourself and "
            "name their folder in data.root."
        ) from error


def _copy(response: http.client.HTTPResponse, file: IO[bytes], name: str) -> None:
    console = Console(stderr=True)
    columns = (name, BarColumn(), DownloadColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        task = progress.add_task(name, total=int(response.headers.get("Content-Length") or 0) or None)
        while chunk := response.read(_CHUNK):
            file.write(chunk)
            progress.advance(task, len(chunk))
            if file.tell() > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
