"""The time to the first answer, the latency and the memory of `cbm serve`, beside `cbm explain`.

    python scripts/benchmark_serving.py RUN EXPORT photo.jpg [--store STORE]

With a store, it also counts the test photos on which the file decides as the library does.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

CBM = [sys.executable, "-m", "cbm_jax"]
TURNS, REPEATS = 3, 10


def explain(run: Path, photo: Path) -> tuple[float, ...]:
    """Seconds, seconds of CPU time and peak megabytes, until the first answer."""
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    _, status, usage = os.wait4(subprocess.Popen([*CBM, "explain", run, photo], **quiet).pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


def serve(export: Path, photo: Path) -> tuple[float, ...]:
    """The same, and then the seconds and the CPU time of each further answer."""
    with httpx.Client(trust_env=False, timeout=60) as http:
        start = time.perf_counter()
        server = subprocess.Popen([*CBM, "serve", export, "--port=0"], stderr=subprocess.PIPE)
        url = re.search(r"http\S+", server.stderr.readline().decode())[0] + "explain"

        def answer() -> tuple[float, float]:
            http.post(url, content=photo.read_bytes()).raise_for_status()
            return time.perf_counter() - start, sum(psutil.Process(server.pid).cpu_times()[:2])

        first, *_, last = (answer() for _ in range(1 + REPEATS))
    server.terminate()
    peak = os.wait4(server.pid, 0)[2].ru_maxrss / 1e3
    return *first, peak, *((end - begin) / REPEATS for begin, end in zip(first, last, strict=True))


def in_python(run: Path, photo: Path) -> tuple[float, float]:
    """The seconds and the CPU time of each further answer of the library."""
    import cbm_jax

    model = cbm_jax.load(run)
    model.explain(model.embed(photo))
    start, cpu = time.perf_counter(), time.process_time()
    for _ in range(REPEATS):
        model.explain(model.embed(photo))
    return (time.perf_counter() - start) / REPEATS, (time.process_time() - cpu) / REPEATS


def agreement(run: Path, export: Path, store: Path) -> str:
    import cbm_jax
    from cbm_jax.deploy.predictor import Predictor

    test, predictor = cbm_jax.load_data(store).test, Predictor(export)
    expected, opened = cbm_jax.load(run).predict_proba(test), test.gallery.opener()
    found = [predictor.run(opened(row))["probabilities"] for row in test.rows.tolist()]
    same = sum(a.argmax() == b.argmax() for a, b in zip(found, expected, strict=True))
    return f"{same} of {len(found)} agree; probabilities within {abs(expected - found).max():.3f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "export", "photo", "--store"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    turns = [(explain(args.run, args.photo), serve(args.export, args.photo)) for _ in range(TURNS)]
    library, served = (
        [statistics.median(column) for column in zip(*side, strict=True)]
        for side in zip(*turns, strict=True)
    )
    print("first answer (s), its CPU time, peak memory (MB), latency (s), its CPU time")
    print("cbm explain", *(f"{x:.3f}" for x in (*library, *in_python(args.run, args.photo))))
    print("cbm serve", *(f"{x:.3f}" for x in served))
    if args.store:
        print(agreement(args.run, args.export, args.store))
