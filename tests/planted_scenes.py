"""A store as an image–text model would fill it, of scenes whose attributes are known."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cbm_jax import ConceptData, Splits
from cbm_jax.io.store.store import Store

CLASSES, ATTRIBUTES, PATCHES, WIDTH, TRAIN, TEST = 6, 18, 4, 40, 480, 240
ORIGIN = {"model": "planted", "revision": None, "weights": "0", "frame": "whole"}


class Scenes(NamedTuple):
    path: Path
    features: np.ndarray
    patches: np.ndarray
    y: np.ndarray
    owners: np.ndarray  # classes × attributes
    present: np.ndarray  # images × attributes: the image's own, without the clutter
    texts: np.ndarray  # of the attributes
    arrays: dict  # all that the store holds, as arguments of ConceptData

    def splits(self, **changes):
        """The store's content as plain arrays, with any of them replaced."""
        data = ConceptData(**self.arrays | changes)
        return Splits(train=data[:TRAIN], test=data[TRAIN:])

    def for_import(self):
        """The same arrays, under the names that `cbm import` reads."""
        short = {"labels": "y", "features": "X", "concept_labels": "C"}
        named = {name: self.arrays[name] for name in ("texts", "class_texts", "class_attributes")}
        for name in (*short, "embeddings", "patches"):
            train, test = np.split(self.arrays[name], [TRAIN])
            named |= {
                f"{short.get(name, name)}_train": train,
                f"{short.get(name, name)}_test": test,
            }
        return named


def plant_scenes(path, seed=0, clutter=0.3, noise=0.12, gap=1.0):
    """A class has three attributes, and one more of the next class's. Each patch shows one of them.

    Some patches also show a foreign attribute. Every image leans along one direction that no text
    has, by `gap`: the larger that is, the smaller all cosines are.
    """
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0]
    texts, names, lean = basis[:ATTRIBUTES], basis[ATTRIBUTES : ATTRIBUTES + CLASSES], basis[-1]
    lists = (3 * np.arange(CLASSES)[:, None] + np.arange(4)) % ATTRIBUTES
    y = np.arange(TRAIN + TEST) % CLASSES
    shown = rng.permuted(lists[y], axis=1)
    visible = rng.random(shown.shape) < 0.85
    foreign = (rng.random(shown.shape) < clutter)[..., None] * texts[
        rng.integers(ATTRIBUTES, size=shown.shape)
    ]
    patches = visible[..., None] * texts[shown] + foreign + gap * lean
    patches += noise * rng.normal(size=patches.shape)
    features = patches.mean(axis=1) + 0.6 * names[y] + noise * rng.normal(size=(len(y), WIDTH))
    present = np.zeros((len(y), ATTRIBUTES), bool)
    np.put_along_axis(present, shown, visible, axis=1)

    rows = pa.table({"id": [f"{i}.png" for i in range(len(y))], "label": y.astype(np.int32)})
    classes = [f"kind {c}" for c in range(CLASSES)]
    store = Store.create(path, classes, {"train": TRAIN, "test": TEST}, rows)
    features, patches = features.astype(np.float32), patches.astype(np.float32)
    model, readable = {"model": "planted", "files": None}, np.ones(len(y), bool)
    concepts = [f"trait {k}" for k in range(ATTRIBUTES)]
    words = {"concepts": concepts, "class_concepts": lists.tolist(), "template": "{}"}
    backbone = features @ rng.normal(size=(WIDTH, WIDTH)).astype(np.float32)
    for kind, recipe, parts in (
        ("features", {}, {"features": backbone, "readable": readable}),
        ("embeddings", {}, {"features": features, "readable": readable}),
        ("patches", {"grid": 2, "mode": "crops"}, {"patches": patches, "readable": readable}),
        ("texts", words, {"concepts": np.float32(texts), "classes": np.float32(names)}),
        ("truth", {"concepts": concepts}, {"values": present.astype(np.int8)}),
    ):
        store.plan(kind, model | recipe).write(ORIGIN, parts)
    owners = np.array([np.isin(np.arange(ATTRIBUTES), own) for own in lists])
    arrays = {"labels": y, "classes": classes, "features": backbone, "embeddings": features}
    arrays |= {"patches": patches, "concepts": concepts, "concept_labels": present}
    arrays |= {"texts": texts, "class_texts": names, "class_attributes": owners}
    return Scenes(path, features, patches, y, owners, present, texts, arrays)
