"""The docs' Python runs, their links lead somewhere, and they list every setting."""

import re
import shutil

import numpy as np
import pytest
from helpers import ROOT, blobs

from cbm_jax.methods import METHODS
from cbm_jax.methods.settings import dotted
from cbm_jax.pipeline.config import Config

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(python_in, PAGES)), ids=lambda page: page.name)
def test_python_examples_run(cbm, page, tmp_path, monkeypatch, planted_store, planted, scenes):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(planted_store, "store")
    cbm("train", "--store", "store", "--out", "runs/a", "--nec", 5, "--set", "train.epochs=3")
    X, y = blobs()
    np.save("X.npy", X)
    names = {"X": X, "y": y, "X_test": X, "y_test": y, "features": planted["X_test"]}
    if page.name == "cf-cbm.md":
        options = ["--method", "cf-cbm", "--set", "train.epochs=3"]
        cbm("train", "--store", scenes.path, "--out", "runs/cf", *options)
        names |= {"embeddings": scenes.features, "patches": scenes.patches}
    for block in python_in(page):
        exec(block, names)
    assert names["cbm"].__name__ == "cbm_jax"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("method", METHODS)
def test_every_setting_is_documented(method):
    page = (ROOT / "docs" / "config.md").read_text(encoding="utf-8")
    assert [
        key for key in dotted(Config(method=method).model_dump()) if f"`{key}`" not in page
    ] == []
