"""How large an input may be, and whether work fits in memory. `docs/inputs.md` lists the limits."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

from cbm_jax.errors import CbmError

MOST_TEXT_BYTES = 2**30
MOST_LIST_BYTES = 2**26  # of a file of concepts or names
MOST_NESTED_FOLDERS = 20
MOST_ELONGATED = 200  # a model enlarges the short side, so a thin picture can fill memory

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def require_memory(nbytes: float, what: str, fix: str, *, on_device: bool = False) -> None:
    """Refuse `what` if `nbytes` is more than this process could ever have. `fix` is a sentence.

    What others use now does not count, so the answer does not change from run to run.
    `on_device` is for JAX's arrays on one device, which on a CPU are in the host's memory.
    """
    limit, holder = _host_limit(), "this machine"
    if on_device:
        import jax

        device = jax.local_devices()[0]
        if device_limit := (device.memory_stats() or {}).get("bytes_limit"):
            limit, holder = device_limit, f"the {device.device_kind}"
    if nbytes > limit:
        raise CbmError(
            f"{what} needs about {in_bytes(nbytes)} of memory, and {holder} allows "
            f"{in_bytes(limit)}. {fix}"
        )


def in_bytes(count: float) -> str:
    power = sum(count >= 1024**power for power in range(1, 5))
    return f"{count / 1024**power:,.1f} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


@cache
def _host_limit() -> int:
    return min([psutil.virtual_memory().total, *_group_limits()])


def _group_limits() -> Iterator[int]:
    """The memory limits that a container or a scheduler has set on this process's cgroups."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        for folder in (group, *group.parents):
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            path = _GROUPS / controllers / folder / file
            if path.exists() and (limit := path.read_text().strip()).isdecimal():
                yield int(limit)
