"""The mesh of all devices on all hosts, and placing rows on it.

Every host runs the same program on the same arguments, and reads only its own devices' rows.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from cbm_jax.errors import CbmError

ROWS = "rows"
BY_ROWS: Any = PartitionSpec(ROWS)
EVERYWHERE: Any = PartitionSpec()
_CPU_BUDGET = 2**30


@cache
def mesh() -> Mesh:
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    return Mesh(np.array(devices), (ROWS,), axis_types=(AxisType.Auto,))


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def concurrent_calls() -> int:
    """How many compiled calls to make at once. XLA keeps a loop of small steps on one CPU core.

    With several devices it is one, as every device must reach its collectives in the same order.
    """
    if not on_cpu() or mesh().size > 1:
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start_thread(function: Callable[..., Any], *args: Any) -> Future[Any]:
    """Call `function` in a thread of its own, which would otherwise miss `jax.enable_x64`."""
    x64 = jax.enable_x64.value

    def call() -> Any:
        with jax.enable_x64(x64):
            return function(*args)

    pool = ThreadPoolExecutor(1)
    future = pool.submit(call)
    pool.shutdown(wait=False)
    return future


def is_main_host() -> bool:
    return jax.process_index() == 0


def share(count: int, device: int) -> range:
    """The rows of one device: consecutive, and within one of every other device's number."""
    return range(count * device // mesh().size, count * (device + 1) // mesh().size)


def host_share(count: int) -> range:
    """The rows of this host's devices."""
    local = [i for i, d in enumerate(mesh().devices) if d.process_index == jax.process_index()]
    return range(share(count, local[0]).start, share(count, local[-1]).stop)


def place(piece: Callable[[int], Any], axis: int = 0) -> Any:
    """Join `piece(device)`, a tree of host arrays, along `axis` into arrays sharded that way.

    `piece` is called for this host's devices only, and must give them all the same shapes.
    """
    sharding = NamedSharding(mesh(), PartitionSpec(*[None] * axis, ROWS))
    pieces = [
        jax.device_put(piece(i), device)
        for i, device in enumerate(mesh().devices)
        if device.process_index == jax.process_index()
    ]

    def join(*shards: jax.Array) -> jax.Array:
        shape = list(shards[0].shape)
        shape[axis] *= mesh().size
        return jax.make_array_from_single_device_arrays(tuple(shape), sharding, list(shards))

    return jax.tree.map(join, *pieces)


def replicate(tree: Any) -> Any:
    """A copy on every device of arrays that every host holds."""
    sharding = NamedSharding(mesh(), EVERYWHERE)

    def copy(leaf: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(leaf.shape, sharding, lambda _: leaf)

    return jax.tree.map(lambda leaf: copy(np.asarray(leaf)), tree)


def on_each_device(over: Mesh, function: Any, inputs: Any, outputs: Any) -> Any:
    """`function`, run by each device on its part of arrays that are laid out as these say."""
    return jax.shard_map(function, mesh=over, in_specs=inputs, out_specs=outputs, check_vma=False)


def gather_hosts(array: np.ndarray) -> np.ndarray:
    """Every host's `array`, stacked. Sent as bytes, which JAX will not round to 32 bits."""
    if jax.process_count() == 1:
        return array[None]
    sent = np.frombuffer(array.tobytes(), np.uint8)
    received = np.ascontiguousarray(multihost_utils.process_allgather(sent))
    return received.view(array.dtype).reshape(-1, *array.shape)


def wait_for_hosts() -> None:
    gather_hosts(np.zeros(1, np.uint8))


def memory_budget(mapped: bool) -> float:
    """Bytes of data that one device may keep. More than that is streamed through it.

    On a CPU only `mapped` data is limited: an array in memory has shown that it fits.
    """
    if setting := os.environ.get("CBM_JAX_MEMORY_MB"):
        if not setting.isdigit():
            raise CbmError(f"CBM_JAX_MEMORY_MB is {setting!r}. Set it to a whole number.")
        return int(setting) * 2**20
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit // 2
    return _CPU_BUDGET if mapped else np.inf
