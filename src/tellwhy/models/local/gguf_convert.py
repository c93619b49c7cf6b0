"""Convert a Hugging Face checkpoint to GGUF, one tensor at a time and without torch.

Weights are quantised to Q4_K, llama.cpp's fastest format on a CPU, which `gguf` cannot write.
A block is 256 weights in 8 groups. Each weight is `scale * level - offset` with a 4-bit level;
a group's scale and offset take 6 bits each, in units that the block keeps as two half floats.
"""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from tellwhy.errors import ModelError
from tellwhy.text.json_text import Json
from tellwhy.weights.tensors import Tensor, tensors_in

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_BLOCKS_AT_ONCE = 512  # small enough to stay in the processor's cache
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
    if not config.get("num_key_value_heads"):
        config["num_key_value_heads"] = config["num_attention_heads"]
    architecture = _ARCHITECTURES[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    tensors = [t for n in sorted(files) if n.endswith(".safetensors") for t in tensors_in(files[n])]
    large = sum(math.prod(tensor.shape) for tensor in tensors) > _FEW_WEIGHTS

    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
    _write_network(writer, config)
    _write_tokenizer(writer, files, config)
    for tensor in tensors:
        kind = _kind(tensor, large)
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        name = names.get_name(tensor.name, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise ModelError(f"Cannot convert the tensor {tensor.name}. Name a GGUF build instead.")
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for done, tensor in enumerate(tensors, 1):
        weights = tensor.read()
        if ".q_proj." in tensor.name:
            weights = _interleave(weights, config["num_attention_heads"])
        elif ".k_proj." in tensor.name:
            weights = _interleave(weights, config["num_key_value_heads"])
        kind = _kind(tensor, large)
        writer.write_tensor_data(
            q4_k(weights) if kind == _Kind.Q4_K else gguf.quantize(weights, kind)
        )
        progress(done, len(tensors))
    writer.close()


def q4_k(weights: Floats) -> Bytes:
    blocks = weights.reshape(-1, 8, 32)
    starts = range(0, len(blocks), _BLOCKS_AT_ONCE)
    packed = np.concatenate([_pack(blocks[at : at + _BLOCKS_AT_ONCE]) for at in starts])
    return packed.reshape(len(weights), -1)


def _pack(blocks: Floats) -> Bytes:
    scale, offset = _fit(blocks)
    scale_unit, scales = _six_bits(scale)
    offset_unit, offsets = _six_bits(offset)
    scale, offset = scale_unit.astype("f4") * scales, offset_unit.astype("f4") * offsets
    levels = _levels(blocks, scale, offset).astype(np.uint8).reshape(-1, 4, 2, 32)
    parts = [
        scale_unit.view(np.uint8),
        offset_unit.view(np.uint8),
        scales[:, :4] | (scales[:, 4:] >> 4 << 6),
        offsets[:, :4] | (offsets[:, 4:] >> 4 << 6),
        (scales[:, 4:] & 15) | (offsets[:, 4:] << 4),
        (levels[:, :, 0] | (levels[:, :, 1] << 4)).reshape(-1, 128),
    ]
    return np.concatenate(parts, axis=1)


def _fit(groups: Floats) -> tuple[Floats, Floats]:
    """Span each group's range, then refit scale and offset to those levels by least squares."""
    offset = np.maximum(-groups.min(axis=2), 0)
    scale = (groups.max(axis=2) + offset) / 15
    levels = _levels(groups, scale, offset)
    mean_level, mean = (np.einsum("bgw->bg", values) / 32 for values in (levels, groups))
    variance = np.einsum("bgw,bgw->bg", levels, levels) / 32 - mean_level**2
    covariance = np.einsum("bgw,bgw->bg", levels, groups) / 32 - mean_level * mean
    new_scale = covariance * _inverse(variance)
    new_offset = new_scale * mean_level - mean
    usable = (new_scale > 0) & (new_offset >= 0)  # the format stores no signs
    return np.where(usable, new_scale, scale), np.where(usable, new_offset, offset)


def _levels(groups: Floats, scale: Floats, offset: Floats) -> Floats:
    levels: Floats = (groups + offset[..., None]) * _inverse(scale)[..., None]
    return np.rint(levels, out=levels).clip(0, 15, out=levels)


def _six_bits(values: Floats) -> tuple[NDArray[np.float16], Bytes]:
    unit = (values.max(axis=1, keepdims=True) / 63).astype(np.float16)
    return unit, np.rint(values * _inverse(unit.astype("f4"))).clip(0, 63).astype(np.uint8)


def _inverse(values: Floats) -> Floats:
    inverse: Floats = np.divide(1, values, out=np.zeros_like(values), where=values > 0)
    return inverse


def _read(file: Path) -> Any:
    return json.loads(file.read_bytes())


def _kind(tensor: Tensor, large_model: bool) -> _Kind:
    if len(tensor.shape) != 2 or tensor.shape[1] % 32:
        return _Kind.F32
    robust = large_model and not any(part in tensor.name for part in _SENSITIVE)
    return _Kind.Q4_K if robust and tensor.shape[1] % 256 == 0 else _Kind.Q8_0


def _interleave(weights: Floats, heads: int) -> Floats:
    """Reorder a head's rows: Hugging Face rotates its two halves, and llama.cpp adjacent pairs."""
    halves = weights.reshape(heads, 2, weights.shape[0] // heads // 2, *weights.shape[1:])
    return halves.swapaxes(1, 2).reshape(weights.shape)


def _write_network(writer: gguf.GGUFWriter, config: Json) -> None:
    heads = config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_theta", 10000.0))
    writer.add_rope_dimension_count(config.get("head_dim") or config["hidden_size"] // heads)
    writer.add_vocab_size(config["vocab_size"])
    if config["model_type"] == "granite":
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _write_tokenizer(writer: gguf.GGUFWriter, files: Mapping[str, Path], config: Json) -> None:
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


def _splitting_rule(tokenizer: Json) -> str:
    """Return llama.cpp's name for the way this tokenizer splits text before merging."""
    rule = json.dumps(tokenizer["pre_tokenizer"])
    if "ByteLevel" not in rule:
        raise ModelError("Cannot convert this model's tokenizer. Name a GGUF build instead.")
    if '"Split"' in rule:
        return "llama-bpe"
    return "smollm" if '"Digits"' in rule else "refact"
