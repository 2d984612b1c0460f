"""Seeded properties of the readers, and of the solver's certificate."""

import csv
import io
import json
import os
import shutil
import unicodedata
import warnings

import numpy as np
import pytest
from helpers import blobs, judge
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.numpy import save

from cbm_jax import CbmError, ConvergenceWarning, elastic_net_path
from cbm_jax.data.names import concept_key
from cbm_jax.io.arrays import read_array
from cbm_jax.io.concepts import ConceptSet, read_concepts
from cbm_jax.io.hierarchy import read_hierarchy
from cbm_jax.io.images import open_image
from cbm_jax.io.store.annotations import read_labels
from cbm_jax.io.store.sources import open_images
from cbm_jax.io.store.store import Store


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


words = st.text("abéñü07,;\"'/(", min_size=1, max_size=4).filter(lambda word: word.strip("\"'"))
phrases = st.sampled_from(["null", "NA", "007"]) | st.lists(words, min_size=1, max_size=3).map(
    " ".join
)
names = st.lists(phrases, min_size=2, max_size=6, unique_by=concept_key)


@st.composite
def saving(draw):
    """A function from a header and rows to the bytes that someone's program wrote."""
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    form = "NFC" if encoding == "cp1252" else draw(st.sampled_from(["NFC", "NFD"]))
    dialect = {
        "delimiter": draw(st.sampled_from(",;\t")),
        "lineterminator": draw(st.sampled_from(["\n", "\r\n", "\r"])),
        "quoting": draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    }
    case = draw(st.sampled_from([str.lower, str.upper, str.title]))
    title = draw(st.sampled_from([[], [["Concepts, by class"], []]]))
    gap = draw(st.sampled_from([[], [[]], [["", ""]]]))
    pad = draw(st.sampled_from(["", " "]))

    def write(header, rows):
        body = [line for row in rows for line in ([pad + cell + pad for cell in row], *gap)]
        csv.writer(text := io.StringIO(), **dialect).writerows([*title, map(case, header), *body])
        return unicodedata.normalize(form, text.getvalue()).encode(encoding)

    return write


@seeded(100)
@given(names, names, saving(), st.sampled_from(["a.csv", "a.TSV", "a.txt"]))
@example(["a", "b"], ['0" ,', "c"], lambda *_: b'class,concept\na,"0"" ,"\na,c\nb, "c" ', "a.csv")
def test_a_concept_table_reads_as_it_was_meant(folder, classes, concepts, write, name):
    lists = {own: concepts[at % len(concepts) :] for at, own in enumerate(classes)}
    rows = [(own, concept) for own in lists for concept in lists[own]]
    (folder / name).write_bytes(write(("class", "concept"), rows))
    (folder / "a.json").write_text(json.dumps(lists))
    assert read_concepts(folder / name) == read_concepts(folder / "a.json")
    assert read_concepts(folder / name) == ConceptSet(concepts, lists)


@seeded(60)
@given(names, saving())
def test_an_image_table_reads_as_it_was_meant(folder, classes, write):
    rows = [
        (f"{split} é{at}.png", name, split)
        for split in ("train", "test")
        for at, name in enumerate(classes)
    ]
    for path, _, _ in rows:
        (folder / path).touch()
    (folder / "a.csv").write_bytes(write(("path", "label", "split"), rows))
    images = open_images(str(folder / "a.csv"))
    found = [(i, images.classes[y]) for i, y in zip(images.ids, images.labels, strict=True)]
    assert found == [row[:2] for row in rows]
    assert images.sizes["test"] == len(classes)


def encoded(write, *args):
    write(file := io.BytesIO(), *args)
    return file.getvalue()


ARRAY = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
SOUND = {
    "a.json": (b'{"cat": ["tail", "\\u00e9"], "dog": []}', read_concepts),
    "a.csv": (b'class,concept\ncat,"a, b"\ndog,c\n', read_concepts),
    "b.csv": (b"class,x,y\ncat,1,0\ndog,0,1\n", lambda p: read_hierarchy(p, None, ["cat", "dog"])),
    "c.csv": (b"path,label\nc.csv,a\n", lambda path: open_images(str(path))),
    "a.npy": (encoded(np.save, ARRAY), lambda path: read_array(str(path))),
    "a.npz": (encoded(np.savez_compressed, ARRAY), lambda path: read_array(str(path))),
    "a.safetensors": (save({"a": ARRAY}), lambda path: read_array(str(path))),
    **{
        f"a.{kind}": (encoded(Image.fromarray(ARRAY).save, kind), open_image)
        for kind in ("png", "jpeg", "tiff")
    },
}
damage = st.tuples(st.floats(0, 1), st.integers(0, 4) | st.just(10**6), st.binary(max_size=4))


def damaged(content, where, lost, added):
    at = int(where * len(content))
    return content[:at] + added + content[at + lost :]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SOUND)
@seeded(60)
@given(damage)
def test_a_damaged_file_is_read_or_named(folder, name, harm):
    content, read = SOUND[name]
    (folder / name).write_bytes(damaged(content, *harm))
    try:
        read(folder / name)
    except CbmError as error:
        message = str(error)
    else:
        message = name
    assert name in message


@seeded(40)
@given(st.integers(0, 6), st.none() | st.floats(0, 0.95))
def test_a_store_with_a_file_lost_or_cut_short_names_it(folder, planted_store, which, kept):
    def read_all():
        features, labels = Store(store).entries("features", "labels")
        return features.recipe, *map(features.array, ("features", "readable")), read_labels(labels)

    store = shutil.copytree(planted_store, folder / "store", dirs_exist_ok=True)
    optional = ("checksums.json", "imports.json")  # stores of earlier releases have neither
    file = sorted(each for each in store.rglob("[!.]*.*") if each.name not in optional)[which]
    if kept is None:
        file.unlink()
    else:
        os.truncate(file, int(kept * file.stat().st_size))
    with pytest.raises(CbmError, match=file.name):
        read_all()


@seeded(20)
@given(
    seed=st.integers(0, 10**6),
    ratio=st.sampled_from([0.3, 0.99, 1.0]),
    lam=st.floats(-3, 0).map(lambda power: 10**power),
    tol=st.sampled_from([0.1, 0.01]),
    max_iter=st.sampled_from([2, 1000]),
    spread=st.sampled_from([0, 1]),
    nonnegative=st.booleans(),
    weighted=st.booleans(),
)
def test_the_certificate_is_true(seed, ratio, lam, tol, max_iter, spread, nonnegative, weighted):
    """Whether or not the solver was given the steps to converge. One shape, so one compilation."""
    rng = np.random.default_rng(seed)
    X, y = blobs(120, 12, 3, seed)
    X = (X * 10 ** rng.uniform(-spread, spread, 12) + spread * rng.normal(size=12)).astype(X.dtype)
    X[:, 0], X[:, 1] = X[:, 2], 1
    weights = rng.uniform(0.1, 3, len(y)) if weighted else None
    options = {"max_iter": max_iter, "nonnegative": nonnegative, "sample_weight": weights}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (head,) = elastic_net_path(X, y, [lam], ratio, tol, **options)
    kkt = judge(X, y, head, weights, nonnegative).kkt
    assert head.kkt == pytest.approx(kkt, rel=0.01, abs=0.05 * tol)
    assert head.converged == (kkt <= tol)
    assert head.converged != any(w.category is ConvergenceWarning for w in caught)
    assert head.converged or max_iter == 2 or spread
