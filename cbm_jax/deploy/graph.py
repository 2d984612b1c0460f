"""Building an ONNX graph, one operator at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import xxhash
from onnx import helper, numpy_helper

OPSET = 20
_IR_VERSION = 9  # the oldest that has this set of operators

Value = Any
"""The name of a tensor in the graph, or else a constant: an array, or a list of whole numbers."""


def tensor(name: str, dtype: Any, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    """The declaration of an input or an output. A size that is a name may be anything."""
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """Holds each constant and each operation once, however often it is asked for."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, onnx.TensorProto] = {}
        self._results: dict[str, str] = {}

    def op(self, kind: str, *inputs: Value, **attributes: Any) -> str:
        """Apply an operator, and return the name of its result."""
        names = [self._name(each) for each in inputs]
        if (key := repr((kind, names, attributes))) not in self._results:
            self._results[key] = f"{kind}_{len(self._results)}"
            self._nodes.append(helper.make_node(kind, names, [self._results[key]], **attributes))
        return self._results[key]

    def cast(self, value: Value, dtype: Any) -> str:
        return self.op("Cast", value, to=element_type(dtype))

    def reshape(self, value: Value, shape: Sequence[int]) -> str:
        return self.op("Reshape", value, list(shape))

    def include(self, model: onnx.ModelProto, value: str) -> dict[str, str]:
        """Apply a whole model with one input. Returns its outputs by their own names."""
        prefix = "backbone."
        inner = onnx.compose.add_prefix(model, prefix, inplace=True).graph
        self._nodes.append(helper.make_node("Identity", [value], [inner.input[0].name]))
        self._nodes.extend(inner.node)
        self._constants |= {each.name: each for each in inner.initializer}
        for part in (*inner.node, *inner.initializer):
            part.ClearField("metadata_props")  # stack traces, with the paths of this machine
        return {each.name.removeprefix(prefix): each.name for each in inner.output}

    def model(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Mapping[str, tuple[Value, Any]]
    ) -> onnx.ModelProto:
        """All that the outputs need. Each is a value, and something with its dtype and shape."""
        last = [helper.make_node("Identity", [self._name(v)], [n]) for n, (v, _) in outputs.items()]
        nodes, needed = [], set(outputs)
        for node in reversed([*self._nodes, *last]):
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(node.input)
        declared = [tensor(name, like.dtype, like.shape) for name, (_, like) in outputs.items()]
        constants = [each for name, each in self._constants.items() if name in needed]
        return helper.make_model(
            helper.make_graph(nodes[::-1], "cbm-jax", inputs, declared, constants),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=_IR_VERSION,
            producer_name="cbm-jax",
        )

    def _name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.int64 if isinstance(value, list) else None)
        constant = numpy_helper.from_array(array)
        constant.name = f"constant_{xxhash.xxh3_64_hexdigest(constant.SerializeToString())}"
        return self._constants.setdefault(constant.name, constant).name
