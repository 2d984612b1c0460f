"""Time the solver beside that of an earlier commit, each run cold in a fresh process.

    python scripts/benchmark_release.py COMMIT --path small.npz --heads full.npz --nec5 wide.npz

Times include compilation and leave out imports. Each is the median of `--repeats` runs, in turns.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarking import hardware

ROOT = Path(__file__).resolve().parent.parent
CALLS = {
    "path": "elastic_net_path(X, y, lambdas)",
    "heads": "fit_at_nec(X, y).values()",
    "nec5": "fit_at_nec(X, y, 5).values()",
}
PROGRAM = """
import numpy as np
from benchmarking import path_lambdas, timed
from cbm_jax import elastic_net_path, fit_at_nec

X, y = (np.load({file!r})[name] for name in ("X_train", "y_train"))
lambdas = path_lambdas(X, y)
heads, seconds = timed(lambda: {call})
assert all(head.converged for head in heads)
print(seconds)
"""


def cold_seconds(package: Path, call: str, file: Path) -> float:
    program = PROGRAM.format(file=str(file.resolve()), call=call)
    cold = {"JAX_ENABLE_COMPILATION_CACHE": "false", "PYTHONPATH": str(ROOT / "scripts")}
    command = [sys.executable, "-c", program]
    return float(subprocess.check_output(command, cwd=package, env=os.environ | cold))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    for name, call in CALLS.items():
        parser.add_argument(f"--{name}", type=Path, metavar="PROBLEM.npz", help=call)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print(f"{hardware()}\n\n| Case | {args.commit} | Now | Times as fast |\n|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", args.commit, "cbm_jax"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        if (build := Path(earlier, "cbm_jax/solver/native/build.py")).exists():  # its C kernels
            subprocess.run([sys.executable, build], stdout=subprocess.DEVNULL, check=True)
        for name, call in CALLS.items():
            if file := getattr(args, name):
                runs = [
                    [cold_seconds(package, call, file) for package in (Path(earlier), ROOT)]
                    for _ in range(args.repeats)
                ]
                then, now = map(median, zip(*runs, strict=True))
                print(f"| {name} of {file.stem} | {then:.1f} s | {now:.1f} s | {then / now:.1f} |")


if __name__ == "__main__":
    main()
