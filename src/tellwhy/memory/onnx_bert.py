"""The layers of a BERT or XLM-RoBERTa checkpoint, as an 8-bit ONNX graph.

The multilingual models are published without one. Building it takes a second, so none is kept.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tellwhy.text.json_text import Json

Floats = NDArray[np.float32]

_FUSED = "com.microsoft"


class Network:
    """From one text's embedded tokens to their last hidden states.

    Texts are never batched: rounding depends on the batch, and a score should not.
    """

    def __init__(self, config: Json, weights: Callable[[str], Floats]) -> None:
        graph = _Graph(config, weights)
        hidden = graph.layer_norm("tokens", "embeddings.LayerNorm")
        for number in range(config["num_hidden_layers"]):
            hidden = graph.layer(hidden, f"encoder.layer.{number}")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = 1  # texts run side by side instead
        self._session = onnxruntime.InferenceSession(
            graph.model(hidden), options, providers=["CPUExecutionProvider"]
        )

    def __call__(self, tokens: Floats) -> Floats:
        hidden: Floats = self._session.run(None, {"tokens": tokens[None]})[0][0]
        return hidden


class _Graph:
    def __init__(self, config: Json, weights: Callable[[str], Floats]) -> None:
        self._config = config
        self._weights = weights
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def layer(self, hidden: str, name: str) -> str:
        qkv = [self._dense(hidden, f"{name}.attention.self.{p}") for p in ("query", "key", "value")]
        heads = self._config["num_attention_heads"]
        attended = self._node("MultiHeadAttention", qkv, _FUSED, num_heads=heads)
        mixed = self._dense(attended, f"{name}.attention.output.dense")
        residual = self._node("Add", [mixed, hidden])
        hidden = self.layer_norm(residual, f"{name}.attention.output.LayerNorm")
        wide = self._node("Gelu", [self._dense(hidden, f"{name}.intermediate.dense")], _FUSED)
        narrow = self._dense(wide, f"{name}.output.dense")
        return self.layer_norm(self._node("Add", [narrow, hidden]), f"{name}.output.LayerNorm")

    def layer_norm(self, value: str, name: str) -> str:
        scale, shift = (self._constant(self._weights(f"{name}.{p}")) for p in ("weight", "bias"))
        epsilon = self._config["layer_norm_eps"]
        return self._node("LayerNormalization", [value, scale, shift], epsilon=epsilon)

    def model(self, output: str) -> bytes:
        shape: list[int | str] = [1, "length", self._config["hidden_size"]]
        start = helper.make_tensor_value_info("tokens", TensorProto.FLOAT, shape)
        end = helper.make_tensor_value_info(output, TensorProto.FLOAT, shape)
        graph = helper.make_graph(self._nodes, "encoder", [start], [end], self._constants)
        operators = [helper.make_opsetid("", 17), helper.make_opsetid(_FUSED, 1)]
        model = helper.make_model(graph, opset_imports=operators, ir_version=8)
        return bytes(model.SerializeToString())

    def _dense(self, value: str, name: str) -> str:
        matrix = self._weights(f"{name}.weight").T
        # Seven bits: with eight, the sums overflow on x86 processors without VNNI.
        scales = np.maximum(np.abs(matrix).max(axis=0), 1e-12) / np.float32(63)
        rounded = np.round(matrix / scales).astype(np.int8)
        zeros, bias = np.zeros(len(scales), np.int8), self._weights(f"{name}.bias")
        constants = map(self._constant, (rounded, scales, zeros, bias))
        return self._node("DynamicQuantizeMatMul", [value, *constants], _FUSED)

    def _constant(self, array: NDArray[Any]) -> str:
        self._constants.append(numpy_helper.from_array(array, f"constant{len(self._constants)}"))
        return str(self._constants[-1].name)

    def _node(self, operator: str, inputs: list[str], domain: str = "", **attributes: Any) -> str:
        output = f"value{len(self._nodes)}"
        self._nodes.append(
            helper.make_node(operator, inputs, [output], domain=domain, **attributes)
        )
        return output
