"""Compiling `kernels.c`, once for each instruction set of this machine's architecture.

Installing runs this file by its path, before the package can be imported, so it uses the standard
library alone. To build again in a clone, run `python -m cbm_jax.solver.native.build`.
"""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("kernels.c")

_FLAGS = ("-O3", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC")
_X86 = {"sse2": (), "avx2": ("-mavx2", "-mfma"), "avx512": ("-mavx512f", "-mfma")}


def instruction_sets() -> dict[str, tuple[str, ...]]:
    """The compiler's flags for each build, from the one that every processor runs to the widest."""
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        return _X86
    return {"neon" if machine in ("arm64", "aarch64") else "portable": ()}


def library_name(instruction_set: str) -> str:
    """It holds a digest of the source, so that a build of another version is never loaded."""
    sources = b"".join(file.read_bytes() for file in sorted(SOURCE.parent.glob("*.[ch]")))
    digest = hashlib.sha256(sources).hexdigest()[:10]
    return f"kernels-{instruction_set}-{digest}.so"


def build(folder: Path = SOURCE.parent) -> list[Path]:
    """The libraries that compiled. A failure is reported but is no error: XLA then steps in."""
    compiler, built = shlex.split(os.environ.get("CC") or "cc"), []
    for name, flags in instruction_sets().items():
        library = folder / library_name(name)
        draft = library.with_suffix(".draft")  # a running process may have the old file mapped
        command = [*compiler, *_FLAGS, *flags, str(SOURCE), "-o", str(draft), "-lm"]
        try:
            subprocess.run(command, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"cbm-jax: the {name} kernels were not built: {error}", file=sys.stderr)
            break
        built.append(draft.replace(library))
    for stale in set(folder.glob("kernels-*.so")) - set(built):
        stale.unlink()
    return built


if __name__ == "__main__":
    print(*(libraries := build()), sep="\n")
    sys.exit(not libraries)
