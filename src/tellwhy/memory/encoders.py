"""The embedder and the reranker: BERT-family models from the Hub, run by ONNX Runtime."""

import json
import math
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock
from tokenizers import Tokenizer

from tellwhy.errors import ModelError
from tellwhy.memory.embedder import Embedder, Floats
from tellwhy.memory.onnx_bert import Network
from tellwhy.text.files import path_of
from tellwhy.text.json_text import Json, encodable, fingerprint
from tellwhy.text.tokenize import is_chinese
from tellwhy.weights.hub import Repository, cache_folder, folder_for
from tellwhy.weights.tensors import tensors_in, to_float32

T = TypeVar("T")

_NEEDED = ("config.json", "tokenizer.json", "model.safetensors")
_POOLING = "1_Pooling/config.json"
_UNKNOWN_SHARE = 0.4  # of a text's tokens; with more, the model cannot read it
# An English vocabulary has a few hundred Chinese characters, of which its model learnt nothing.
_PROBE = "请记住这笔订单的退款"
_LONGEST = 256  # tokens at a time; these models were trained on no more
_LONGEST_QUESTION = 96  # tokens


class Checkpoint:
    def __init__(self, name: str) -> None:
        files = _files(name)
        config: Json = json.loads(files["config.json"].read_bytes())
        roberta = config.get("model_type") == "xlm-roberta"
        if not (roberta or config.get("model_type") == "bert") or config["hidden_act"] != "gelu":
            raise ModelError(f"{name} is not a BERT or XLM-RoBERTa model. Name one that is.")
        self.changed_at = files["model.safetensors"].stat().st_mtime_ns
        self.size: int = config["hidden_size"]
        self.pooling: Json = json.loads(files[_POOLING].read_bytes()) if _POOLING in files else {}
        self.tensors = {
            tensor.name.removeprefix("bert.").removeprefix("roberta."): tensor
            for tensor in tensors_in(files["model.safetensors"])
        }
        self._tokenizer, self._as_text = _tokenizer_in(files["tokenizer.json"])
        self._start, self._end = self._tokenizer.encode("").ids
        self._unknown = {self._tokenizer.token_to_id(token) for token in ("<unk>", "[UNK]")}
        self._reads_chinese = self._unknown.isdisjoint(self._tokenizer.encode(_PROBE).ids)
        self._words = self.tensors["embeddings.word_embeddings.weight"].mapped()
        self._positions = self.weights("embeddings.position_embeddings.weight")
        self._segments = self.weights("embeddings.token_type_embeddings.weight")
        self._separator = [self._end]
        if roberta:  # its positions start at 2, and two separators stand for a second segment
            self._positions, self._segments = self._positions[2:], self._segments[[0, 0]]
            self._separator = [self._end, self._end]
        self._network = Network(config, self.weights)

    def weights(self, name: str) -> Floats:
        return self.tensors[name].read()

    def tokens(self, text: str) -> list[int] | None:
        """Tokenize a text. None if the model cannot read it, as an English one cannot Chinese."""
        if not self._reads_chinese and sum(map(is_chinese, text)) * 4 > sum(map(str.isalpha, text)):
            return None
        ids = self._tokenizer.encode(encodable(text), add_special_tokens=False, **self._as_text).ids
        unknown = sum(token in self._unknown for token in ids)
        return ids if ids and unknown <= _UNKNOWN_SHARE * len(ids) else None

    def hidden_states(self, tokens: list[int], question: Sequence[int] = ()) -> list[Floats]:
        """Return the last hidden states, for each chunk of a text too long to read at once."""
        lead = [self._start, *question, *self._separator] if question else [self._start]
        chunks = math.ceil(len(tokens) / _LONGEST)
        size = math.ceil(len(tokens) / chunks)
        found = []
        for at in range(0, len(tokens), size):
            ids = [*lead, *tokens[at : at + size], self._end]
            second = np.arange(len(ids)) >= len(lead) if question else np.zeros(len(ids))
            embedded = to_float32(self._words[ids]) + self._positions[: len(ids)]
            found.append(self._network(embedded + self._segments[second.astype(int)]))
        return found


class HubEmbedder(Embedder):
    def __init__(self, name: str) -> None:
        self.name = name
        self._checkpoint = Checkpoint(name)
        self.size = self._checkpoint.size
        self.cache = cache_folder() / "fits" / fingerprint([name, self._checkpoint.changed_at])

    def embed(self, texts: Sequence[str]) -> list[Floats | None]:
        return _parallel_map(self._vector, texts)

    def _vector(self, text: str) -> Floats | None:
        if not (tokens := self._checkpoint.tokens(text)):
            return None
        first = self._checkpoint.pooling.get("pooling_mode_cls_token")
        chunks = self._checkpoint.hidden_states(tokens)
        vector: Floats = np.mean([one[0] if first else one.mean(0) for one in chunks], axis=0)
        return vector / np.linalg.norm(vector)


class Reranker:
    def __init__(self, name: str) -> None:
        checkpoint = self._checkpoint = Checkpoint(name)
        head = ("classifier.dense", "classifier.out_proj")
        if "classifier.dense.weight" not in checkpoint.tensors:
            head = ("pooler.dense", "classifier")
        if f"{head[1]}.weight" not in checkpoint.tensors:
            raise ModelError(f"{name} is not a cross-encoder, so it cannot rerank.")
        self._head = [
            checkpoint.weights(f"{n}.{part}") for n in head for part in ("weight", "bias")
        ]

    def score(self, question: str, texts: Sequence[str]) -> list[float | None]:
        """Return the log odds that each text answers the question."""
        if not (asked := self._checkpoint.tokens(question)):
            return [None] * len(texts)
        # A long request tends to say what it wants at its start or at its end.
        half = _LONGEST_QUESTION // 2
        asked = asked[:half] + asked[half:][-half:]
        return _parallel_map(lambda text: self._log_odds(asked, text), texts)

    def _log_odds(self, question: list[int], text: str) -> float | None:
        if not (tokens := self._checkpoint.tokens(text)):
            return None
        dense, dense_bias, out, out_bias = self._head
        firsts = np.array([one[0] for one in self._checkpoint.hidden_states(tokens, question)])
        return float((np.tanh(firsts @ dense.T + dense_bias) @ out.T + out_bias).max())


def _parallel_map(work: Callable[[str], T], texts: Sequence[str]) -> list[T]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if (workers := min(cores or 1, len(texts), 8)) < 2:
        return [*map(work, texts)]
    with ThreadPoolExecutor(workers) as pool:
        return [*pool.map(work, texts)]


def _tokenizer_in(file: Path) -> tuple[Any, Json]:
    """Return a tokenizer, and the options with which a control token spelt out stays text."""
    tokenizer: Any = Tokenizer.from_file(str(file))
    if hasattr(tokenizer, "compile"):
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile(), {"encode_special_tokens": True}
    tokenizer.no_padding()  # tokenizers 0.x, which transformers and litellm require
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    return tokenizer, {}


def _files(name: str) -> dict[str, Path]:
    """Find a model's files in a folder, or else download them once."""
    folder = path_of(name)
    if not folder.is_dir():
        folder = folder_for(name)
        with FileLock(folder / "lock"):
            if not (folder / "ready").exists():
                _download(name, folder)
    files = {file: folder / file for file in (*_NEEDED, _POOLING) if (folder / file).exists()}
    if missing := [file for file in _NEEDED if file not in files]:
        raise ModelError(f"{name} has no {missing[0]}. Name a sentence-transformers model.")
    return files


def _download(name: str, folder: Path) -> None:
    repository = Repository(name)
    for names in (_NEEDED, [_POOLING]):
        offered = [file for file in names if file in repository.files]
        for file, place in repository.download(offered, (folder / names[0]).parent).items():
            if not (folder / file).exists():  # it is in Hugging Face's own cache
                shutil.copyfile(place, folder / file)
    (folder / "ready").touch()
