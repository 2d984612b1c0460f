"""The report's size and speed at ImageNet's scale: 1,000 classes and 4,500 concepts.

    python scripts/benchmark_report.py [--method vlg-cbm|labo|cf-cbm] [--images 5000] [--out DIR]

The store and the model are made up, not trained. `labo` adds a dense head to the six sparse ones.
The browser's times need Playwright, and Chromium on the PATH.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from benchmarking import hardware, timed
from PIL import Image
from playwright.sync_api import sync_playwright

from cbm_jax.analyses.evaluation import evaluate
from cbm_jax.data.origin import Origin
from cbm_jax.data.places import Boxes
from cbm_jax.data.table import Moments
from cbm_jax.io.images import file_digest
from cbm_jax.io.store.dataset import Sources
from cbm_jax.io.store.store import Store
from cbm_jax.methods.fitting import Experiment
from cbm_jax.models.gated.inference import Inference
from cbm_jax.models.gated.model import GatedModel
from cbm_jax.models.names import Names
from cbm_jax.models.records import Linear
from cbm_jax.models.sparse.model import ConceptModel, Parts
from cbm_jax.models.sparse.scores import InterventionValues
from cbm_jax.nn.concept_layer import ConceptLayer
from cbm_jax.nn.discovery import DiscoveryNetwork
from cbm_jax.runs.reopening import Run
from cbm_jax.runs.reports import write_run_report
from cbm_jax.runs.saving import write_model
from cbm_jax.solver.head import Head
from cbm_jax.solver.nec import NEC_TARGETS

CLASSES = [f"class number {c}" for c in range(1000)]
CONCEPTS = [f"a made-up concept, number {k}" for k in range(4500)]
WIDTH, GRID, FILES = 64, 2, 50
ORIGIN = {"model": "made up", "revision": None, "weights": "0", "floor": 0, "threshold": 0.1}

rng = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def paint(path: Path) -> None:
    """Noise at every scale, which compresses worse than most photos."""
    octaves = (
        Image.fromarray(rng.integers(256, size=(n, n, 3), dtype=np.uint8)) for n in (4, 16, 64, 256)
    )
    layers = [np.asarray(octave.resize((500, 375)), float) for octave in octaves]
    Image.fromarray(np.mean(layers, axis=0).astype(np.uint8)).save(path)


def made_up_sources(folder: Path, centres: np.ndarray, test: int) -> Sources:
    """The rows share a few files, and the page holds a copy for each row all the same."""
    (images := folder / "images").mkdir(parents=True)
    for i in range(FILES):
        paint(images / f"{i}.jpg")
    sizes = {"train": 3000, "val": 20, "test": test}
    row = np.arange(sum(sizes.values()), dtype=np.int32)
    ids, y = [f"{i % FILES}.jpg" for i in row], row % len(CLASSES)
    digests = [file_digest(images / name) for name in ids]
    rows = pa.table({"id": ids, "label": y, "digest": digests})
    store = Store.create(folder / "store", CLASSES, sizes, rows, images)
    features, readable = centres[y] + normal(len(y), WIDTH), np.ones(len(y), bool)
    patches = features[:, None] + normal(len(y), GRID**2, WIDTH)
    found = np.repeat(row[: sizes["train"]], 30)
    corners = np.sort(rng.random((len(found), 2, 2)), axis=1).reshape(-1, 4)
    boxes = Boxes(
        found, rng.integers(len(CONCEPTS), size=len(found)), rng.random(len(found)), corners
    )
    asked = {"concepts": CONCEPTS, "rows": sizes["train"]}
    whole = store.plan("embeddings", {}).write(ORIGIN, {"features": features, "readable": readable})
    return Sources(
        store,
        whole,
        labels=store.plan("detections", asked).write(ORIGIN, {"boxes": boxes.to_table()}),
        embeddings=whole,
        patches=store.plan("patches", {}).write(ORIGIN, {"patches": patches}),
    )


def sparse_model(centres: np.ndarray, with_dense: bool) -> ConceptModel:
    layer = normal(len(CONCEPTS), WIDTH) / np.sqrt(2 * WIDTH, dtype=np.float32)
    affinity, bias = centres @ layer.T, 0.1 * normal(len(CLASSES))
    rank = (-affinity).argsort(axis=1).argsort(axis=1)
    evidence = {"l1_ratio": 0.99, "kkt": 0.0, "converged": True, "steps": 0}
    heads = {
        nec: Head(
            weight=(rank < nec) * affinity / nec,
            bias=bias,
            classes=np.arange(len(CLASSES)),
            lam=0.01 / nec**2,
            source_nec=nec,
            **evidence,
        )
        for nec in NEC_TARGETS
    }
    ones = np.ones(len(CONCEPTS), np.float32)
    dense = Linear(affinity / 300, bias) if with_dense else None
    parts = Parts(
        ConceptLayer.linear(layer),
        Moments(0 * ones, ones),
        InterventionValues(2 * ones, -ones),
        heads,
        dense,
    )
    return ConceptModel(parts, Names(CONCEPTS, CLASSES))


def gated_model(centres: np.ndarray) -> GatedModel:
    def block(texts: np.ndarray) -> dict:
        return {
            "centre": np.zeros(WIDTH, np.float32),
            "scale": np.ones(WIDTH, np.float32),
            "texts": texts,
            "classifier": {"weight": centres @ texts.T / 100, "bias": 0.1 * normal(len(CLASSES))},
            "gate": {"weight": 3 * texts, "bias": np.full(len(texts), -6, np.float32)},
        }

    blocks = {"high": block(centres), "low": block(normal(len(CONCEPTS), WIDTH))}
    owners = np.float32(rng.random((len(CLASSES), len(CONCEPTS))) < 0.005)
    network, levels = (
        DiscoveryNetwork.from_arrays(blocks, "max", "or", owners),
        {"high": CLASSES, "low": CONCEPTS},
    )
    return GatedModel(network, Inference(), levels, CLASSES, GRID**2)


def made_up_run(folder: Path, method: str, test: int) -> Run:
    centres, is_gated = normal(len(CLASSES), WIDTH), method == "cf-cbm"
    sources = made_up_sources(folder, centres, test)
    aucs = {"val_auc": rng.uniform(0.6, 1, len(CONCEPTS)).tolist()}
    model = gated_model(centres) if is_gated else sparse_model(centres, method == "labo")
    model = model.with_provenance(
        settings=Experiment(method=method).experiment(),
        origin=Origin("embeddings", ORIGIN, {"grid": GRID, "mode": "crops"} if is_gated else None),
        training={} if is_gated else {"threshold": 0.1, "by_concept": aucs},
        detector=None if is_gated else ORIGIN,
    )
    used = sources._replace(labels=None if is_gated else sources.labels)
    write_model(model, folder, {"store": "store", "sources": used.identity()})
    return Run(folder)


def browse(report: Path) -> None:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()

        def press(selector: str, until: str) -> None:
            page.click(selector)
            page.wait_for_selector(until)

        steps = {
            "open": lambda: (page.goto(report.as_uri()), page.wait_for_selector("#charts .bars")),
            "concepts": lambda: press("nav a[href='#concepts']", ".strip"),
            "classes": lambda: press("nav a[href='#classes']", "[data-view=classes] .bars"),
            "decisions": lambda: press("nav a[href='#decisions']", "#prediction"),
            "change head": lambda: press("#heads [aria-pressed=false] >> nth=0", ".switches"),
            "intervene": lambda: press(".switches button >> nth=0", ".intervention code"),
        }
        for name, step in steps.items():
            print(f"{name:>12}: {timed(step)[1]:.2f} s")
        print(*dict.fromkeys(page.locator(".note").all_text_contents()), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", choices=("vlg-cbm", "labo", "cf-cbm"), default="vlg-cbm")
    parser.add_argument("--images", type=int, default=5000, help="in the test split")
    parser.add_argument("--out", type=Path, help="a new folder to keep the run in")
    args = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        run = made_up_run((args.out or Path(scratch)).resolve(), args.method, args.images)
        metrics = evaluate(run.model, run.splits).to_json()
        report, seconds = timed(lambda: write_run_report(run, metrics))
        print(f"{report.stat().st_size / 1e6:.1f} MB, written in {seconds:.1f} s")
        browse(report)


if __name__ == "__main__":
    main()
