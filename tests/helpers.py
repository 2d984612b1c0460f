"""Independent judges and planted data, shared by the tests."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image
from scipy.special import log_softmax

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"

# Pretrained models are compared with their libraries' own results, to the rounding of float32.
os.environ["CBM_JAX_FLOAT32"] = "1"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the development data is not here")
needs_torch = pytest.mark.skipif(
    importlib.util.find_spec("transformers") is None, reason="needs the precompute extra"
)

# The start of a program in which PyTorch is not installed, as far as any import can tell.
WITHOUT_TORCH = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "torch" else find(name, *rest)
"""


class Verdict(NamedTuple):
    objective: float
    kkt: float


def judge(X, y, head, weights=None, nonnegative=False, refit=False):
    """The objective and the optimality conditions in float64, sharing no code with the solver."""
    X, W, b = (np.asarray(a, float) for a in (X, head.weight, head.bias))
    onehot = np.asarray(y)[:, None] == head.classes
    weights = np.ones(len(X)) / len(X) if weights is None else weights / np.sum(weights)
    log_p = log_softmax(X @ W.T + b, axis=1)
    residual = weights[:, None] * (np.exp(log_p) - onehot)
    l1, l2 = 0 if refit else head.lam * head.l1_ratio, head.lam * (1 - head.l1_ratio)
    slope = residual.T @ X + l2 * W
    at_zero = np.maximum((-slope if nonnegative else abs(slope)) - l1, 0) * (not refit)
    worst = np.where(W == 0, at_zero, abs(slope + l1 * np.sign(W))).max()
    objective = -weights @ log_p[onehot] + l1 * abs(W).sum() + l2 / 2 * (W**2).sum()
    return Verdict(objective, max(worst, abs(residual.sum(axis=0)).max()) / head.lam)


def blobs(rows=600, concepts=40, classes=5, seed=0, signal=0.35, shares=None):
    """Overlapping classes with correlated, standardised columns."""
    rng = np.random.default_rng(seed)
    y = np.arange(rows) % classes if shares is None else rng.choice(classes, rows, p=shares)
    X = signal * rng.normal(size=(classes, concepts))[y] + rng.normal(size=(rows, concepts))
    X += 0.7 * rng.normal(size=(rows, 3)) @ rng.normal(size=(3, concepts))
    return ((X - X.mean(axis=0)) / X.std(axis=0)).astype(np.float32), y


def planted_arrays(train=400, test=200, classes=4, concepts=12, width=16, seed=0):
    """Features that show concepts linearly. Concept k is common in class k % classes."""
    rng = np.random.default_rng(seed)
    directions = np.linalg.qr(rng.normal(size=(width, width)))[0][:concepts]
    arrays = {}
    for split, rows in (("train", train), ("test", test)):
        y = np.arange(rows) % classes
        chance = np.where(np.arange(concepts) % classes == y[:, None], 0.8, 0.12)
        present = rng.random((rows, concepts)) < chance
        X = present @ directions + 0.15 * rng.normal(size=(rows, width))
        arrays |= {f"X_{split}": X.astype(np.float32), f"y_{split}": y, f"C_{split}": present}
    return arrays


def splits_from(arrays, concepts=None, classes=None):
    """Arrays that are named as for `cbm import`, as `Splits`."""
    import cbm_jax as cbm

    def split(name):
        X, y, C = (arrays.get(f"{letter}_{name}") for letter in "XyC")
        return cbm.ConceptData(
            labels=y, features=X, concept_labels=C, concepts=concepts, classes=classes
        )

    return cbm.Splits(train=split("train"), test=split("test"))


def trial_of(splits, method="vlg-cbm", seed=0, **settings):
    """What a method is handed, for tests of its inner steps."""
    from cbm_jax.methods.fitting import Experiment

    return Experiment(method=method, seed=seed, train=settings).trial(splits)


COLOURS = {"blue": (30, 40, 220), "green": (30, 200, 40), "red": (220, 30, 40)}


def paint_images(root, per_class, size=(48, 40), seed=0):
    """Noisy pictures of one colour a class, in class folders. Each split gets its own."""
    is_held_out = any(split in root.name for split in ("val", "test"))
    rng = np.random.default_rng([seed, *root.name.encode()] if is_held_out else seed)
    for name, colour in COLOURS.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for i in range(per_class):
            tint = colour + rng.normal(0, 45, 3)
            pixels = np.clip(tint + rng.normal(0, 30, (size[1], size[0], 3)), 0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{i:03d}.png")
    return root


def start_python(*args, **env):
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"} | env
    command = [sys.executable, *map(str, args)]
    return subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def finish(process, timeout=150):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out


def python(*args, **env):
    """The output of a fresh interpreter."""
    return finish(start_python(*args, **env))


def write_workbook(path, *sheets):
    """An .xlsx file with these rows in each of its sheets."""
    import openpyxl

    book = openpyxl.Workbook()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet() if number else book.active
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path
