"""From `local:REPO_OR_PATH` to a GGUF file on disk, fetching and converting it once."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock
from rich.console import Console
from rich.progress import Progress

from tellwhy.errors import ModelError
from tellwhy.models.local.gguf_convert import check_convertible, convert
from tellwhy.text.files import path_of
from tellwhy.weights.hub import Repository, folder_for

_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:[:/]([^:]+))?")
_CHECKPOINT = re.compile(r"model[^/]*\.safetensors|(config|tokenizer|tokenizer_config)\.json")
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.gguf$")
_PREFERRED = ("q4_k_m", "q4_k", "q4_0", "q5_k", "q6_k", "q8_0")


def find_weights(name: str) -> Path:
    path = path_of(name)
    try:
        if path.is_file():
            return _check_gguf(path)
        if path.is_dir():
            return _from_folder(path.resolve())
        match = _REPOSITORY.fullmatch(name)
        if not match or match[1].lower().endswith(".gguf"):
            raise ModelError(
                f"There is no file {name}. Give the path of a GGUF file, "
                "or a Hugging Face repository as OWNER/NAME."
            )
        return _from_hub(name, match[1], match[2])
    except OSError as error:
        raise ModelError(
            f"Cannot prepare {name}: {error}. Check permissions and free space, "
            "or set HF_HOME to another folder."
        ) from error


def choose_gguf(files: list[str], wanted: str | None) -> list[str]:
    """Choose one build, as one file or its shards. `wanted` is part of a file's name."""
    builds = sorted(f for f in files if f.lower().endswith(".gguf") and "mmproj" not in f.lower())
    matching = [f for f in builds if f == wanted] or [
        f for f in builds if (wanted or "").lower() in f.lower()
    ]
    if wanted and not matching:
        raise ModelError(
            f"No GGUF file matches {wanted}. There are: {', '.join(builds) or 'none'}."
        )
    if not matching:
        return []
    best = next((f for kind in _PREFERRED for f in matching if kind in f.lower()), matching[0])
    return [f for f in builds if _SHARD.sub("", f) == _SHARD.sub("", best)]


def _from_hub(name: str, repository_id: str, wanted: str | None) -> Path:
    folder = folder_for(name)
    ready = folder / "ready"  # names the weights, and is written last
    with FileLock(folder / "lock"):
        if ready.exists() and (weights := folder / ready.read_text("utf-8")).is_file():
            return weights
        repository = Repository(repository_id)
        if shards := choose_gguf(repository.files, wanted):
            weights = _check_gguf(repository.download(shards, folder)[shards[0]])
        else:
            names = [file for file in repository.files if _CHECKPOINT.fullmatch(file)]
            _check_checkpoint(name, names)
            sources = folder / "checkpoint"
            # The small file first: it tells whether the large ones are worth fetching.
            config = repository.download(["config.json"], sources)["config.json"]
            check_convertible(config, name)
            weights = _convert_once(repository.download(names, sources), folder)
            shutil.rmtree(sources)
        ready.write_text(str(weights), "utf-8")
        return weights


def _from_folder(source: Path) -> Path:
    if shards := choose_gguf([file.name for file in source.iterdir()], None):
        return _check_gguf(source / shards[0])
    files = {file.name: file for file in source.iterdir() if _CHECKPOINT.fullmatch(file.name)}
    _check_checkpoint(str(source), list(files))
    check_convertible(files["config.json"], str(source))
    folder = folder_for(f"{source.name} {max(f.stat().st_mtime_ns for f in files.values())}")
    with FileLock(folder / "lock"):
        return _convert_once(files, folder)


def _convert_once(files: Mapping[str, Path], folder: Path) -> Path:
    weights, partial = folder / "model.gguf", folder / "model.part"
    if not weights.exists():
        with Progress(console=Console(stderr=True)) as bar:
            task = bar.add_task("Converting ")
            convert(
                files, partial, lambda done, total: bar.update(task, completed=done, total=total)
            )
        partial.replace(weights)
    return weights


def _check_checkpoint(name: str, files: list[str]) -> None:
    needed = {"config.json", "tokenizer.json", "tokenizer_config.json"}
    if not needed <= set(files) or not any(file.endswith(".safetensors") for file in files):
        raise ModelError(f"{name} has no GGUF file and no whole checkpoint. Name a GGUF build.")


def _check_gguf(file: Path) -> Path:
    with file.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise ModelError(f"{file} is not a GGUF file. Download it again, or name another.")
    return file.absolute()
