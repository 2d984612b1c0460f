"""A pretrained model as an ONNX graph, by PyTorch's own exporter."""

import logging
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxscript import ir, opset20
from PIL import Image

from cbm_jax.data.origin import Json
from cbm_jax.errors import CbmError
from cbm_jax.precompute.pretrained import RowModel

_MOST_BYTES = 2**31 - 2**27  # an ONNX file holds 2 GiB, and the rest of the model needs some
_WAY_OUT = "With --no-backbone, the file takes features instead."


class _Network(torch.nn.Module):
    """From one photo's prepared pictures to its `features`, and any `patches`."""

    def __init__(self, source: Any, patches: Json | None) -> None:
        super().__init__()
        self.model, self._source, self._patches = source.model, source, patches

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self._patches and self._patches["mode"] == "tokens":
            return self._source.forward_regions(pixels, self._patches["grid"])
        rows = self._source.forward(pixels).float()
        return (rows[:1], rows[None, 1:]) if self._patches else (rows,)


def as_onnx(source: Any, pixels: np.ndarray, patches: Json | None, opset: int) -> Any:
    """The `ModelProto` of a backbone or an encoder, for inputs with the shape of `pixels`."""
    name, network = source.origin["model"], _Network(source, patches).eval()
    outputs = ["features", "patches"] if patches else ["features"]
    try:
        with _quietly(), torch.no_grad():
            program = torch.onnx.export(
                network,
                (torch.from_numpy(pixels),),
                output_names=outputs,
                opset_version=opset,
                dynamo=True,
                custom_translation_table={torch.ops.aten._adaptive_avg_pool3d.default: _pool},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = textwrap.shorten(str(error.__cause__ or error), 300, placeholder="…")
        raise CbmError(f"PyTorch cannot convert {name} to ONNX ({cause}). {_WAY_OUT}") from error
    assert program is not None
    weights: Any = program.model.graph.initializers.values()
    if sum(each.const_value.nbytes for each in weights) > _MOST_BYTES:
        raise CbmError(f"{name} is too large for one ONNX file, which holds 2 GiB. {_WAY_OUT}")
    return program.model_proto


def _pool(x: Any, output_size: Sequence[int]) -> Any:
    """The exporter has no rule for the pooling of tokens. Along each axis it is a matrix."""
    for axis, before, after in zip("cde", list(x.shape)[2:], output_size, strict=True):
        if before != after:
            shares = torch.nn.functional.adaptive_avg_pool1d(torch.eye(before), after).numpy()
            equation = f"abcde,{axis}z->{'abcde'.replace(axis, 'z')}"
            x = opset20.Einsum(x, opset20.Constant(value=ir.tensor(shares)), equation=equation)
    return x


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's remarks are about its own workings, and its result is checked anyway."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def on_onnx_runtime(rows: RowModel) -> RowModel:
    """The same backbone's rows, from a graph that each thread runs on one picture at a time."""
    black = rows.prepare(Image.new("RGB", (64, 64))).numpy()[None]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    graph = as_onnx(rows.source, black, None, opset20.version).SerializeToString()
    try:
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise CbmError(f"ONNX Runtime cannot run {rows.origin['model']}: {error}") from error
    (pixels,) = session.get_inputs()

    def features(picture: torch.Tensor) -> np.ndarray:
        return session.run(None, {pixels.name: picture.numpy()[None]})[0]

    def encode(batch: list[Any]) -> dict[str, np.ndarray]:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return {"features": np.concatenate(list(pool.map(features, batch)))}

    return rows._replace(encode=encode)
