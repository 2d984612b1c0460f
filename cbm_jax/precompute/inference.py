"""Running a network on a batch of prepared pictures, in the way that suits the device."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

_PICTURES_A_GROUP = 8


def infer(
    network: Callable[[torch.Tensor], Sequence[torch.Tensor]],
    prepared: Sequence[torch.Tensor],
    device: torch.device,
) -> list[np.ndarray]:
    """Each output of `network`, for all the pictures.

    A CPU's cores each take a few pictures, which stay in their cache. That is 10 to 20% faster
    than sharing every product. So `network` may be called from several threads at once.
    """

    @torch.inference_mode()
    def outputs(pixels: torch.Tensor) -> list[np.ndarray]:
        return [output.cpu().numpy() for output in network(pixels)]

    pixels, cores = torch.stack(list(prepared)).to(device), torch.get_num_threads()
    if device.type != "cpu" or len(pixels) < _PICTURES_A_GROUP:
        return outputs(pixels)
    # Every worker gets as many cores, and as many groups of at least half the usual size.
    most = 2 * len(pixels) // _PICTURES_A_GROUP
    workers = max(count for count in range(1, most + 1) if cores % count == 0)
    groups = pixels.tensor_split(workers * max(1, len(pixels) // _PICTURES_A_GROUP // workers))
    try:
        with ThreadPoolExecutor(workers, "infer", _use_cores, (cores // workers,)) as pool:
            return [np.concatenate(parts) for parts in zip(*pool.map(outputs, groups), strict=True)]
    finally:
        torch.set_num_threads(cores)  # the last call is also the default of later threads


def _use_cores(count: int) -> None:
    torch.get_num_threads()  # a thread's first use of PyTorch sets the default, so it goes first
    torch.set_num_threads(count)


def fastest_precision(model: Any) -> AbstractContextManager[None]:
    """Within this, a transformer multiplies in bfloat16, if it is on a CPU that has that type.

    Networks with batch normalisation stay in float32. Bfloat16 would change the features of CLIP
    RN50 several times as much as those of a transformer.
    """
    has: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    is_faster = next(model.parameters()).is_cpu and (has.get("avx512_bf16") or has.get("amx_bf16"))
    is_allowed = not (has_batch_norm(model) or os.environ.get("CBM_JAX_FLOAT32"))
    return torch.autocast("cpu", torch.bfloat16, enabled=bool(is_faster and is_allowed))


def has_batch_norm(model: Any) -> bool:
    return any(key.endswith("running_var") for key, _ in model.named_buffers())
