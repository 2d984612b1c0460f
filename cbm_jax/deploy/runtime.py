"""Opening an exported ONNX file. Neither JAX nor PyTorch is loaded."""

from pathlib import Path
from typing import Any

import onnxruntime

from cbm_jax.errors import CbmError

FILE, FORMAT, VERSION = "model.onnx", "cbm-jax onnx", 1
_ONLY_ERRORS = 3


def start_session(model: Path | bytes, name: str) -> Any:
    """ONNX Runtime on the CPU, set to give back the memory that a large photo took."""
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.log_severity_level = _ONLY_ERRORS
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise CbmError(f"{name} cannot be run by ONNX Runtime: {error}") from error
