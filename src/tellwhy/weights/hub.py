"""Download from Hugging Face so that an interruption loses nothing.

`hf_hub_download` starts a file afresh in every process, which for gigabytes is too costly.
"""

import hashlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from rich import progress
from rich.console import Console
from rich.filesize import decimal

from tellwhy.errors import ModelError
from tellwhy.text.display import describe_error

_http = import_module("httpx" if hub.__version__.startswith("1.") else "httpx2")  # the Hub's own
_STALLS = 3  # attempts in a row that bring no new bytes
_PROGRESS_MIN_BYTES = 10**6


def cache_folder() -> Path:
    """Return where Hugging Face asks libraries to keep their own files. `HF_HOME` moves it."""
    return Path(constants.HF_ASSETS_CACHE) / "tellwhy"


def folder_for(name: str) -> Path:
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    folder = cache_folder() / f"{re.sub(r'[^A-Za-z0-9.]+', '-', name)[:80]}-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


class Repository:
    def __init__(self, name: str) -> None:
        self._name = name
        with self._plain_errors():
            info = hub.model_info(name, timeout=60)
        self._revision = info.sha
        self.files = [sibling.rfilename for sibling in info.siblings or ()]

    def download(self, names: Sequence[str], folder: Path) -> dict[str, Path]:
        """Download files and return their paths. One in Hugging Face's own cache is used there."""
        folder.mkdir(exist_ok=True)
        paths = {name: self._cached(name) or folder / Path(name).name for name in names}
        with self._plain_errors():
            urls = {
                name: hub.hf_hub_url(self._name, name, revision=self._revision)
                for name in names
                if not paths[name].exists()
            }
            metadata = {name: hub.get_hf_file_metadata(url) for name, url in urls.items()}
            with self._progress_bar(sum(one.size or 0 for one in metadata.values())) as advance:
                for name, url in urls.items():
                    _fetch(url, metadata[name], paths[name], advance)
        return paths

    def _cached(self, name: str) -> Path | None:
        found = hub.try_to_load_from_cache(self._name, name, revision=self._revision)
        return Path(found) if isinstance(found, str) else None

    @contextmanager
    def _progress_bar(self, total: int) -> Iterator[Callable[[int], None]]:
        console = Console(stderr=True, quiet=total < _PROGRESS_MIN_BYTES, highlight=False)
        console.print(f"Fetching {self._name} ({decimal(total)}). This happens once.", markup=False)
        columns = (
            "Downloading",
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
        )
        with progress.Progress(*columns, console=console) as bar:
            task = bar.add_task("", total=total)
            yield lambda size: bar.advance(task, size)

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except HfHubHTTPError as error:
            status = error.response.status_code
            advice = "Check its name, and set HF_TOKEN if it is gated"
            if status >= 429:
                advice = "Try again later"
            raise ModelError(
                f"Hugging Face answered {status} for {self._name}. {advice}."
            ) from None
        except (_http.HTTPError, OfflineModeIsEnabled) as error:
            raise ModelError(
                f"Cannot download {self._name} ({describe_error(error)}). Check the network, or "
                "set HF_ENDPOINT to a mirror, and run again: it goes on where it stopped."
            ) from None


def _fetch(
    url: str, metadata: hub.HfFileMetadata, target: Path, advance: Callable[[int], None]
) -> None:
    # The tag is in the name so that the parts of two versions are never joined.
    tag = re.sub(r"\W", "", metadata.etag or "")
    partial = target.with_name(f"{target.name}.{tag[:16]}.part")
    partial.touch()
    advance(partial.stat().st_size)
    stalls = 0
    while (had := partial.stat().st_size) != metadata.size:
        try:
            _append(url, partial, advance)
            break
        except _http.TransportError:
            stalls = 0 if partial.stat().st_size > had else stalls + 1
            if stalls == _STALLS:
                raise
            time.sleep(stalls)
    with partial.open("rb") as stream:  # a large file's tag is its SHA-256
        intact = len(tag) != 64 or hashlib.file_digest(stream, "sha256").hexdigest() == tag
    if not intact or metadata.size not in (None, partial.stat().st_size):
        partial.unlink()
        raise ModelError(
            f"{target.name} arrived damaged, and was deleted. Run again to fetch it anew."
        )
    partial.replace(target)


def _append(url: str, partial: Path, advance: Callable[[int], None]) -> None:
    had = partial.stat().st_size
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if had:
        headers["Range"] = f"bytes={had}-"
    timeout = max(constants.HF_HUB_DOWNLOAD_TIMEOUT, 30)
    with hub.get_session().stream(
        "GET", url, headers=headers, timeout=timeout, follow_redirects=True
    ) as response:
        if response.status_code == 416:  # what we have is longer than the file
            return
        hub.hf_raise_for_status(response)
        resumed = response.status_code == 206
        if not resumed:
            advance(-had)
        with partial.open("ab" if resumed else "wb") as file:
            for chunk in response.iter_bytes():
                advance(file.write(chunk))
