"""Builds the ONNX graphs of a Llama-like decoder's layers, and of its LM head.

Activations are quantised as they arrive, each token by itself. A few of their channels are far
larger than the rest, and would set the scale. So both factors of a product are
first rotated by one orthogonal block Hadamard matrix, x W^T = (x H)(W H)^T, which spreads those
channels over their block, as in QuaRot (Ashkboos et al., 2024).

There are two kernels. `MatMulIntegerToFloat` has one scale for each row of a factor. On a CPU with
AMX it runs on the matrix unit, which is slow for one token, so there `blockwise` selects
`MatMulNBits`, which has a scale for every 128 values.
"""

import math
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

# ONNX Runtime's wheels send usage events to Microsoft unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn
from torch.nn.functional import pad

from locas.backbone.w8a8 import SLOT_INPUTS

_BLOCK = 64  # channels that are rotated together
_GROUP = 128  # values that share a scale in the blockwise kernel
_LEVELS = 127
_CONTRIB = "com.microsoft"


@cache
def hadamard(size: int) -> Tensor:
    """Sylvester's orthonormal Hadamard matrix. `size` is a power of two."""
    if size == 1:
        return torch.ones(1, 1, dtype=torch.float32)
    return torch.kron(torch.tensor([[1, 1], [1, -1]]), hadamard(size // 2)) / math.sqrt(2)


def quantise(weight: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Rotate a weight of shape (outputs, inputs), and round it to int8 in zero-padded groups.

    Returns the codes, (outputs, groups, group), and their scales, (outputs, groups).
    """
    rotation = hadamard(math.gcd(weight.shape[1], _BLOCK))
    rotated = (weight.float().reshape(-1, len(rotation)) @ rotation).view(weight.shape)
    groups = pad(rotated, (0, -weight.shape[1] % group)).view(len(weight), -1, group)
    scales = torch.maximum(groups.amax(2), -groups.amin(2)).clamp_min(1e-12) / _LEVELS
    return groups.div_(scales[..., None]).round_().to(torch.int8), scales


class _Graph:
    """An ONNX graph under construction. Values are referred to by name."""

    def __init__(self, blockwise: bool) -> None:
        self._blockwise = blockwise
        self._nodes: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._constants: list[Any] = []
        self._weights: dict[str, Any] = {}  # kept out of the protobuf, which is limited to 2 GB

    def input(self, name: str, rank: int, kind: int = TensorProto.FLOAT) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, kind, [None] * rank))
        return name

    def output(self, name: str) -> str:
        self._outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
        return name

    def constant(self, value: Any) -> str:
        array = value.detach().float().numpy() if isinstance(value, Tensor) else np.asarray(value)
        self._constants.append(numpy_helper.from_array(array, f"c{len(self._constants)}"))
        return str(self._constants[-1].name)

    def op(self, kind: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Add a node, and return its first output."""
        outputs = outputs or [f"v{len(self._nodes)}"]
        self._nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs[0]

    def reshape(self, x: str, columns: int) -> str:
        return self.op("Reshape", x, self.constant(np.array([-1, columns], np.int64)))

    def norm(self, x: str, module: Any, outputs: Sequence[str] = ()) -> str:
        gain, epsilon = self.constant(module.weight), float(module.variance_epsilon)
        return self.op("SimplifiedLayerNormalization", x, gain, outputs=outputs, epsilon=epsilon)

    def project(self, x: str, *groups: Sequence[Any]) -> list[str]:
        """Quantise x once, and multiply it by each group of linear layers, stacked as one."""
        size = groups[0][0].weight.shape[1]
        rotation = hadamard(math.gcd(size, _BLOCK))
        x = self.op("MatMul", self.reshape(x, len(rotation)), self.constant(rotation))
        x = self.reshape(x, size)
        product = self._blockwise_product(x) if self._blockwise else self._rowwise_product(x)
        outputs = []
        for linears in groups:
            y = product(torch.cat([each.weight.detach() for each in linears]))
            if linears[0].bias is not None:
                y = self.op("Add", y, self.constant(torch.cat([each.bias for each in linears])))
            outputs.append(y)
        return outputs

    def _rowwise_product(self, x: str) -> Callable[[Tensor], str]:
        peaks = self.op("ReduceMax", self.op("Abs", x), axes=[1])
        step, zero = self.constant(np.float32(1 / _LEVELS)), self.constant(np.uint8(_LEVELS + 1))
        x = self.op("QuantizeLinear", self.op("Div", x, peaks), step, zero)

        def product(weight: Tensor) -> str:
            codes, scales = quantise(weight, weight.shape[1])
            w, steps = self._weight(codes[:, 0].T), self.constant(scales[:, 0] / _LEVELS)
            return self.op("MatMulIntegerToFloat", x, w, peaks, steps, zero, domain=_CONTRIB)

        return product

    def _blockwise_product(self, x: str) -> Callable[[Tensor], str]:
        def product(weight: Tensor) -> str:
            codes, scales = quantise(weight, _GROUP)
            w = self._weight(codes.view(torch.uint8).add_(_LEVELS + 1))
            sizes: dict[str, Any] = {
                "N": weight.shape[0],
                "K": weight.shape[1],
                "block_size": _GROUP,
                "bits": 8,
            }
            inputs = x, w, self.constant(scales)  # accuracy level 4 quantises x too
            return self.op("MatMulNBits", *inputs, domain=_CONTRIB, accuracy_level=4, **sizes)

        return product

    def _weight(self, codes: Tensor) -> str:
        name, array = f"w{len(self._weights)}", codes.contiguous().numpy()
        self._weights[name] = onnxruntime.OrtValue.ortvalue_from_numpy(array)
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        placeholder = TensorProto(name=name, data_type=kind, dims=array.shape)
        placeholder.data_location = TensorProto.EXTERNAL
        placeholder.external_data.add(key="location", value=name)
        self._constants.append(placeholder)
        return name

    def swiglu(self, gate: str, up: str) -> str:
        return self.op("Mul", self.op("QuickGelu", gate, alpha=1.0, domain=_CONTRIB), up)

    def session(self) -> Any:
        graph = helper.make_graph(self._nodes, "w8a8", self._inputs, self._outputs, self._constants)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_CONTRIB, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_pattern = False  # it would keep a plan for every shape
        options.add_session_config_entry("session.force_spinning_stop", "1")  # torch runs next
        options.add_external_initializers(list(self._weights), list(self._weights.values()))
        providers = ["CPUExecutionProvider"]
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers)


def head_session(head: nn.Module, blockwise: bool) -> Any:
    """From `hidden`, of shape (tokens, hidden), to `logits`."""
    graph = _Graph(blockwise)
    (logits,) = graph.project(graph.input("hidden", 2), [head])
    graph.op("Identity", logits, outputs=[graph.output("logits")])
    return graph.session()


def layers_session(layers: dict[int, Any], slotted: range, blockwise: bool) -> Any:
    """Consecutive decoder layers, for a batch whose sequences add the same number of tokens.

    Inputs:
        residual: (batch * tokens, hidden).
        shape: [batch, tokens, -1].
        last: Each sequence's last position: (batch,).
        length: The longest sequence's length.
        cos, sin: RoPE's tables: (positions, head size / 2).
        cached_keys.N, cached_values.N: (batch, KV heads, positions, head size).
        gates.N, keys.N, values.N: A memory's slots, for N in `slotted`: (slots, hidden).
        scales.N: What each of those is multiplied by: (batch or 1, slots).

    Outputs:
        output, ffn_input: The last layer's residual and FFN input: (batch * tokens, hidden).
        new_keys.N, new_values.N: The extended cache, which may share the old one's buffer.
    """
    graph = _Graph(blockwise)
    x = graph.input("residual", 2)
    graph.input("shape", 1, TensorProto.INT64)
    positions = (
        graph.input("last", 1, TensorProto.INT32),
        graph.input("length", 0, TensorProto.INT32),
    )
    tables = graph.input("cos", 2), graph.input("sin", 2)
    for index, layer in layers.items():
        last = index == max(layers)
        normed = graph.norm(x, layer.input_layernorm)
        rope = tables if getattr(layer.self_attn, "use_rope", True) else ()
        x = graph.op("Add", x, _attention(graph, index, layer.self_attn, normed, positions, rope))
        outputs = [graph.output("ffn_input")] if last else []
        a, ffn = graph.norm(x, layer.post_attention_layernorm, outputs), layer.mlp
        activations = graph.swiglu(*graph.project(a, [ffn.gate_proj], [ffn.up_proj]))
        terms = graph.project(activations, [ffn.down_proj])
        terms += [_slots(graph, index, a)] if index in slotted else []
        x = graph.op("Sum", x, *terms, outputs=[graph.output("output")] if last else [])
    return graph.session()


def _attention(
    graph: _Graph, index: int, module: Any, x: str, positions: Sequence[str], rope: Sequence[str]
) -> str:
    linears, size = (module.q_proj, module.k_proj, module.v_proj), module.head_dim
    if hasattr(module, "q_norm"):
        query, key, value = graph.project(x, *([each] for each in linears))
        query = graph.norm(graph.reshape(query, size), module.q_norm)
        key = graph.norm(graph.reshape(key, size), module.k_norm)
        inputs = [graph.op("Reshape", each, "shape") for each in (query, key, value)]
    else:
        inputs = [graph.op("Reshape", *graph.project(x, linears), "shape"), "", ""]
    cached = [graph.input(f"cached_{kind}.{index}", 4) for kind in ("keys", "values")]
    extended = [graph.output(f"new_{kind}.{index}") for kind in ("keys", "values")]
    attended = graph.op(
        "GroupQueryAttention",
        *(*inputs, *cached, *positions, *rope),
        outputs=[f"attended.{index}", *extended],
        domain=_CONTRIB,
        num_heads=module.q_proj.out_features // size,
        kv_num_heads=module.k_proj.out_features // size,
        scale=float(module.scaling),
        do_rotary=int(bool(rope)),
    )
    return graph.project(attended, [module.o_proj])[0]


def _slots(graph: _Graph, index: int, a: str) -> str:
    """V^T (scales * silu(G a) * (K a)), in float32."""
    gates, keys, values, scales = (graph.input(f"{name}.{index}", 2) for name in SLOT_INPUTS)
    activations = graph.swiglu(*(graph.op("Gemm", a, rows, transB=1) for rows in (gates, keys)))
    return graph.op("MatMul", graph.op("Mul", activations, scales), values)
