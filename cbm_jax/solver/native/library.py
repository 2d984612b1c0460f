"""Loading the widest build of the kernels that this processor can run."""

import ctypes
import os
import shlex
import sys
from ctypes import c_double, c_float, c_int64, c_void_p
from functools import cache
from typing import NamedTuple

from cbm_jax import progress
from cbm_jax.errors import CbmError
from cbm_jax.solver.native.build import SOURCE, instruction_sets, library_name

_TITLES = {"avx512": "AVX-512", "avx2": "AVX2", "sse2": "SSE2", "neon": "NEON"}

# Each function's result, and its arguments: i is an integer, f a float and p a pointer.
_KINDS = {"i": c_int64, "f": c_float, "p": c_void_p}
_SIGNATURES = {
    "lanes": (c_int64, ""),
    "x86_level": (c_int64, ""),
    "pack_rows": (None, "iipip"),
    "slot_gradient": (c_double, "iipppppp"),
    "dense_gradient": (c_double, "iipppppp"),
    "thinned_gradient": (c_double, "iippfipppp"),
    "class_sums": (None, "iipp"),
    "sampled_moments": (None, "iipppppiippp"),
    "coordinate_descent": (None, "iippppfffpp"),
}


class Kernels(NamedTuple):
    name: str
    functions: ctypes.CDLL
    lanes: int  # floats in a vector

    @property
    def block_rows(self) -> int:
        return 8 * self.lanes


def available() -> list[str]:
    """The builds that are installed and that this processor can run, the widest last."""
    built = [name for name in instruction_sets() if SOURCE.with_name(library_name(name)).exists()]
    return built and built[: _load(built[0]).functions.x86_level() + 1]


def chosen() -> Kernels | None:
    """The kernels in use, or `None` for XLA's. `CBM_JAX_KERNELS` overrides the choice."""
    names = ["xla", *available()]
    name = os.environ.get("CBM_JAX_KERNELS") or names[-1]
    if name not in names:
        raise CbmError(f"CBM_JAX_KERNELS is {name!r}. On this machine, set it to one of {names}.")
    return None if name == "xla" else _load(name)


def describe() -> str:
    """Which kernels the solver uses on a CPU, in a few words."""
    if kernels := chosen():
        return f"native, {_TITLES.get(kernels.name, kernels.name)}"
    return "XLA" if available() else f"XLA. {_not_built()}"


@cache
def announce_if_not_built() -> None:
    """Says so once in a process, since pip hides the output of a build that it does not stop."""
    if not available() and not os.environ.get("CBM_JAX_KERNELS"):
        progress.say(_not_built())


def _not_built() -> str:
    return (
        "The solver's C kernels are not built, so it takes 4 to 8 times as long on this CPU, for "
        "the same results. With a C compiler installed (GCC or Clang), run: "
        f"{shlex.quote(sys.executable)} -m cbm_jax.solver.native.build"
    )


@cache
def _load(name: str) -> Kernels:
    functions = ctypes.CDLL(str(SOURCE.with_name(library_name(name))))
    for function, (result, arguments) in _SIGNATURES.items():
        getattr(functions, function).restype = result
        getattr(functions, function).argtypes = [_KINDS[kind] for kind in arguments]
    return Kernels(name, functions, functions.lanes())
