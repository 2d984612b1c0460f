"""Time one path with cbm-jax and its peers, and judge all in float64.

    python scripts/benchmark_peers.py [PROBLEM.npz] [--cap SECONDS] [--peers-python PYTHON]

glmnet needs R (Debian: `r-cran-glmnet`), and glm-saga `pip install glm-saga`. adelie needs NumPy 1,
so it gets an environment of its own, with `pip install "numpy<2" adelie==1.1.46 pycasso`; name that
one's interpreter with `--peers-python`. A peer that is not installed is left out, with a note.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from benchmarking import L1_RATIO, hardware, judge, load_problem, path_lambdas
from matplotlib.figure import Figure

DEFAULT_TOLERANCES = {"cbm-jax": 0.01, "adelie": 1e-7, "pycasso": 1e-7, "glmnet": 1e-7}


class Result(NamedTuple):
    solver: str
    setting: float
    cold: float
    warm: float
    objective: np.ndarray  # at each λ that it reached; NaN if it solves another problem
    kkt: np.ndarray
    nec: np.ndarray


def can_import(python: str, module: str) -> bool:
    return not subprocess.run([python, "-c", f"import {module}"], capture_output=True).returncode


def run(python: str, solver: str, setting: float, folder: Path) -> Result:
    script = Path(__file__).with_name("peers.py")
    command = [python, str(script), solver, str(setting), str(folder)]
    cold_start = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "TQDM_DISABLE": "1"}
    if subprocess.run(command, env=cold_start, stdout=subprocess.DEVNULL).returncode:
        sys.exit(f"{solver} failed.")
    answer, problem = dict(np.load(folder / "answer.npz")), dict(np.load(folder / "problem.npz"))
    X, y, l1_ratio = problem["X"], problem["y"], float(answer["l1_ratio"])
    path = zip(answer["coefficients"], problem["lambdas"], strict=False)  # a peer may stop early
    verdicts = [judge(X, y, c[:, 1:], c[:, 0], lam, l1_ratio) for c, lam in path]
    objective, kkt, nec = np.transpose(verdicts)
    if l1_ratio != L1_RATIO:
        objective = np.full(len(problem["lambdas"]), np.nan)
    times = float(answer["cold"]), float(answer["warm"])
    return Result(solver, setting, *times, objective, kkt, nec)


def print_table(results: list[Result]) -> None:
    lowest = np.nanmin([result.objective for result in results], axis=0)
    print("| Solver | Setting | Cold | Warm | λ reached | Worst kkt | Gap | Last NEC |")
    print("|---" * 8 + "|")
    for r in results:
        warm = "" if np.isnan(r.warm) else f"{r.warm:.1f} s"
        print(
            f"| {r.solver} | {r.setting:g} | {r.cold:.1f} s | {warm} | "
            f"{len(r.kkt)} | {r.kkt.max():.2g} | {(r.objective - lowest).max():.1e} | "
            f"{r.nec[-1]:.1f} |"
        )
    ours, *others = [r for r in results if DEFAULT_TOLERANCES.get(r.solver) == r.setting]
    for peer in sorted(others, key=lambda result: result.cold):
        print(
            f"\nAt their defaults, cbm-jax is {peer.cold / ours.cold:.1f} times as fast as "
            f"{peer.solver}, with a kkt of {ours.kkt.max():.2g} against {peer.kkt.max():.2g}."
        )


def plot(results: list[Result], file: Path) -> None:
    figure = Figure(figsize=(6, 3.8))
    axes = figure.subplots()
    for solver in dict.fromkeys(result.solver for result in results):
        points = [(r.cold, r.kkt.max()) for r in results if r.solver == solver]
        axes.loglog(*zip(*points, strict=True), "o-", label=solver)
    axes.axhline(0.01, c="grey", ls=":", label="default tolerance")
    axes.set(xlabel="Seconds for the path, cold", ylabel="Worst kkt on the path")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(file, dpi=130, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problem", nargs="?", type=Path, help="synthetic if left out")
    parser.add_argument("--rows", type=int, default=5000, help="of the synthetic problem")
    parser.add_argument("--lambdas", type=int, default=22, help="how many, below λ_max")
    parser.add_argument("--cap", type=float, default=60, help="seconds for each SAGA's path")
    parser.add_argument("--peers-python", default=sys.executable, help="with adelie and pycasso")
    parser.add_argument("--plot", type=Path, default=Path("peers.png"))
    args = parser.parse_args()

    X, y = load_problem(args.problem, args.rows)
    lambdas = path_lambdas(X, y, args.lambdas)
    here, apart = sys.executable, args.peers_python
    plans = {  # its interpreter, whether it is installed, and its tolerances or time caps
        "cbm-jax": (here, True, [0.1, 0.01, 0.001]),
        "adelie": (apart, can_import(apart, "adelie"), [1e-7]),
        "pycasso": (apart, can_import(apart, "pycasso"), [1e-7]),
        "glmnet": (here, shutil.which("Rscript"), [1e-5, 1e-7]),
        "glm-saga": (here, can_import(here, "glm_saga"), [args.cap]),
        "scikit-learn": (here, can_import(here, "sklearn"), [args.cap]),
    }
    results = []
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder) / "problem.npz", X=X, y=y, lambdas=lambdas)
        for solver, (python, installed, settings) in plans.items():
            if not installed:
                print(f"{solver} is not installed", file=sys.stderr)
                continue
            for setting in settings:
                results.append(result := run(python, solver, setting, Path(folder)))
                progress = f"{result.cold:.1f} s, worst kkt {result.kkt.max():.2g}"
                print(f"{solver} at {setting:g}: {progress}", file=sys.stderr)
    print(
        f"{len(X):,} × {X.shape[1]:,}, λ from {lambdas[0]:.3g} to {lambdas[-1]:.3g}; {hardware()}\n"
    )
    print_table(results)
    plot(results, args.plot)


if __name__ == "__main__":
    main()
