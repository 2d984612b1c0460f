"""Time one path with cbm-jax, glmnet, glm-saga and scikit-learn, and judge all in float64.

    python scripts/benchmark_peers.py [PROBLEM.npz] [--cap SECONDS] [--plot FILE]

glmnet needs R (Debian: `r-cran-glmnet`), and glm-saga `pip install glm-saga`. A peer that is not
installed is left out, with a note.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from benchmarking import L1_RATIO, gigabytes, hardware, judge, load_problem
from matplotlib.figure import Figure

RATIO = 500 ** (-1 / 29)  # of one λ to the last


class Result(NamedTuple):
    solver: str
    setting: float
    cold: float
    warm: float
    memory: float
    objective: np.ndarray
    kkt: np.ndarray
    nec: np.ndarray


def run(solver: str, setting: float, folder: Path) -> Result:
    script = Path(__file__).with_name("peers.py")
    command = [sys.executable, str(script), solver, str(setting), str(folder)]
    cold_start = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "TQDM_DISABLE": "1"}
    process = subprocess.Popen(command, env=cold_start, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{solver} failed.")
    answer, problem = dict(np.load(folder / "answer.npz")), dict(np.load(folder / "problem.npz"))
    path = zip(answer["coefficients"], problem["lambdas"], strict=True)
    verdicts = [judge(problem["X"], problem["y"], c[:, 1:], c[:, 0], lam) for c, lam in path]
    times = float(answer["cold"]), float(answer["warm"])
    return Result(solver, setting, *times, gigabytes(usage.ru_maxrss), *np.transpose(verdicts))


def print_table(results: list[Result]) -> None:
    lowest = np.min([result.objective for result in results], axis=0)
    print("| Solver | Setting | Cold | Warm | Peak memory | Worst kkt | Worst gap | Last NEC |")
    print("|---" * 8 + "|")
    for r in results:
        warm = "" if np.isnan(r.warm) else f"{r.warm:.1f} s"
        print(
            f"| {r.solver} | {r.setting:g} | {r.cold:.1f} s | {warm} | {r.memory:.2f} GB | "
            f"{r.kkt.max():.2g} | {(r.objective - lowest).max():.1e} | {r.nec[-1]:.1f} |"
        )
    by_setting = {(r.solver, r.setting): r for r in results}
    if peer := by_setting.get(("glmnet", 1e-7)):
        own = by_setting["cbm-jax", 0.01]
        print(
            f"\nAt their defaults, cbm-jax is {peer.cold / own.cold:.1f} times as fast as glmnet "
            f"cold and {peer.cold / own.warm:.1f} warm. Its objective less glmnet's is at most "
            f"{(own.objective - peer.objective).max():.1e}."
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
    axes.legend(frameon=False)
    figure.savefig(file, dpi=130, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problem", nargs="?", type=Path, help="synthetic if left out")
    parser.add_argument("--rows", type=int, default=5000, help="of the synthetic problem")
    parser.add_argument("--lambdas", type=int, default=22, help="how many, below λ_max")
    parser.add_argument("--cap", type=float, default=120, help="seconds for each SAGA's path")
    parser.add_argument("--plot", type=Path, default=Path("peers.png"))
    args = parser.parse_args()

    X, y = load_problem(args.problem, args.rows)
    onehot = np.eye(y.max() + 1, dtype=np.float32)[y]
    lam_max = float(abs(X.T @ (onehot - onehot.mean(axis=0))).max()) / (len(X) * L1_RATIO)
    lambdas = lam_max * RATIO ** np.arange(1, args.lambdas + 1)
    plans = {  # whether it is installed, and its tolerances, thresholds or time caps
        "cbm-jax": (True, [0.1, 0.01, 0.001]),
        "glmnet": (shutil.which("Rscript"), [1e-5, 1e-7]),
        "glm-saga": (find_spec("glm_saga"), [args.cap / 4, args.cap]),
        "scikit-learn": (find_spec("sklearn"), [args.cap]),
    }
    results = []
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder) / "problem.npz", X=X, y=y, lambdas=lambdas)
        for solver, (installed, settings) in plans.items():
            print(solver if installed else f"{solver} is not installed", file=sys.stderr)
            results += [run(solver, setting, Path(folder)) for setting in settings if installed]
    print(
        f"{len(X):,} × {X.shape[1]:,}, λ from {lambdas[0]:.3g} to {lambdas[-1]:.3g}; {hardware()}\n"
    )
    print_table(results)
    plot(results, args.plot)


if __name__ == "__main__":
    main()
