"""Turn a Hugging Face checkpoint into GGUF, one tensor at a time and without torch."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from tellwhy.core.errors import ModelError
from tellwhy.models.local.quantise import q4_k
from tellwhy.weights.tensors import Tensor, tensors_in

# Hugging Face's model type -> llama.cpp's architecture.
_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "granite": gguf.MODEL_ARCH.GRANITE,
    "smollm3": gguf.MODEL_ARCH.SMOLLM3,
}
_Kind = gguf.GGMLQuantizationType
# Small models and these tensors lose too much at 4 bits, and gain little speed.
_FEW_WEIGHTS = 2_000_000_000
_SENSITIVE = ("embed_tokens", "lm_head", "k_proj", "v_proj")


def check_convertible(config_file: Path, name: str) -> None:
    config = _read(config_file)
    kind = config.get("model_type")
    if kind not in _ARCHITECTURES or config.get("rope_scaling"):
        raise ModelError(
            f"{name} has no GGUF file, and tellwhy cannot convert this {kind} checkpoint. "
            "Name a GGUF build of the model instead."
        )


def convert(files: Mapping[str, Path], target: Path, progress: Callable[[int, int], None]) -> None:
    """Write the checkpoint's `files` to `target`, quantised."""
    config = _read(files["config.json"])
    architecture = _ARCHITECTURES[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    tensors = [t for n in sorted(files) if n.endswith(".safetensors") for t in tensors_in(files[n])]
    large = sum(math.prod(tensor.shape) for tensor in tensors) > _FEW_WEIGHTS

    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
    _describe_network(writer, config)
    _describe_tokenizer(writer, files, config)
    for tensor in tensors:
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, _kind(tensor, large))
        name = names.get_name(tensor.name, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise ModelError(f"Cannot convert the tensor {tensor.name}. Name a GGUF build instead.")
        writer.add_tensor_info(
            name, shape, np.dtype(np.uint8), math.prod(shape), _kind(tensor, large)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for done, tensor in enumerate(tensors, 1):
        weights = tensor.read()
        if ".q_proj." in tensor.name:
            weights = _interleave(weights, config["num_attention_heads"])
        elif ".k_proj." in tensor.name:
            weights = _interleave(weights, _key_heads(config))
        kind = _kind(tensor, large)
        writer.write_tensor_data(
            q4_k(weights) if kind == _Kind.Q4_K else gguf.quantize(weights, kind)
        )
        progress(done, len(tensors))
    writer.close()


def _read(file: Path) -> Any:
    return json.loads(file.read_bytes())


def _kind(tensor: Tensor, large_model: bool) -> _Kind:
    if len(tensor.shape) != 2 or tensor.shape[1] % 32:
        return _Kind.F32
    robust = large_model and not any(part in tensor.name for part in _SENSITIVE)
    return _Kind.Q4_K if robust and tensor.shape[1] % 256 == 0 else _Kind.Q8_0


def _interleave(weights: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """Hugging Face rotates a head's two halves against each other; llama.cpp, adjacent pairs."""
    halves = weights.reshape(heads, 2, weights.shape[0] // heads // 2, *weights.shape[1:])
    return halves.swapaxes(1, 2).reshape(weights.shape)


def _key_heads(config: dict[str, Any]) -> int:
    return int(config.get("num_key_value_heads") or config["num_attention_heads"])


def _describe_network(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    heads = config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(_key_heads(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_theta", 10000.0))
    writer.add_rope_dimension_count(config.get("head_dim") or config["hidden_size"] // heads)
    writer.add_vocab_size(config["vocab_size"])
    if config["model_type"] == "granite":
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _describe_tokenizer(
    writer: gguf.GGUFWriter, files: Mapping[str, Path], config: dict[str, Any]
) -> None:
    tokenizer = _read(files["tokenizer.json"])
    settings = _read(files["tokenizer_config.json"])
    tokens = [f"[PAD{number}]" for number in range(config["vocab_size"])]
    types = [gguf.TokenType.UNUSED] * len(tokens)
    for text, number in tokenizer["model"]["vocab"].items():
        tokens[number], types[number] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = (
            gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        )
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitting_rule(tokenizer))
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokens.index(settings["eos_token"]))
    if settings.get("bos_token"):
        writer.add_bos_token_id(tokens.index(settings["bos_token"]))
    writer.add_add_bos_token(bool(settings.get("add_bos_token")))


def _splitting_rule(tokenizer: dict[str, Any]) -> str:
    """llama.cpp's name for the way this tokenizer splits text before merging."""
    rule = json.dumps(tokenizer["pre_tokenizer"])
    if "ByteLevel" not in rule:
        raise ModelError("Cannot convert this model's tokenizer. Name a GGUF build instead.")
    if '"Split"' in rule:
        return "llama-bpe"
    return "smollm" if '"Digits"' in rule else "refact"
