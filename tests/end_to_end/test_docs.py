"""The docs' examples work, their links lead somewhere, and they list every setting."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
from helpers import ROOT, blobs, needs_torch, paint_images

from cbm_jax.io.store.importing import import_arrays
from cbm_jax.methods import METHODS
from cbm_jax.methods.settings import dotted
from cbm_jax.precompute.specs import PRESETS
from cbm_jax.runs.config import Config

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BIRDS = ["cardinal", "jay", "magpie", "wren"]
CONCEPTS = [
    *("red wings", "crest", "blue wings", "black collar", "long tail", "white belly"),
    *("thin beak", "barred wings", "ruler", "watermark", "branch", "sky"),
]


def python_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


# These have tests of their own, which check their results. That of flax.md is in tests/nn.
CHECKED_APART = ("extending.md", "flax.md", "library.md")
EXAMPLES = [page for page in PAGES if python_in(page) and page.name not in CHECKED_APART]


@pytest.mark.slow
def test_the_librarys_examples_find_what_they_planted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cbm_jax.methods._registered", {})
    first, *rest = python_in(ROOT / "docs" / "library.md")
    assert len(first.splitlines()) < 40
    exec(first, names := {})
    assert names["result"].anec[3] > 0.9
    assert names["result"].concepts["test_auc"] > 0.98
    np.testing.assert_array_equal(names["model"].heads[3].weight > 0, np.eye(4).repeat(3, axis=1))
    assert list(tmp_path.iterdir()) == []
    for block in rest:
        exec(block, names)
    assert names["fairer"].concepts == names["model"].concepts[1:]
    assert names["curves"]["accuracy"]["random"][-1] > 0.9
    assert (tmp_path / "report.html").exists()


def test_the_models_of_ones_own_learn_and_are_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cbm_jax.methods._registered", {})
    exec("".join(python_in(ROOT / "docs" / "extending.md")), names := {"__name__": "manual"})
    cbm, test, hard = names["cbm"], names["splits"].test, names["hard"]
    assert min(cbm.evaluate(model, test).accuracy for model in (names["model"], hard)) > 0.85
    votes = (test.features @ hard.arrays["layer"] > 0.5) @ hard.arrays["weight"].T
    hard.save("hard")
    np.testing.assert_allclose(cbm.load("hard").logits(test), votes + hard.arrays["bias"], 1e-5)
    (changes,) = hard.flip(test[:1])
    assert hard.predict(test[:1], values=changes) != hard.predict(test[:1])


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
@pytest.mark.slow
def test_python_examples_run(cbm, page, tmp_path, monkeypatch, planted, scenes):
    monkeypatch.chdir(tmp_path)
    import_arrays(tmp_path / "store", planted, CONCEPTS, BIRDS)
    cbm("train", "--store", "store", "--out", "runs/a", "--nec", 5, "--set", "train.epochs=3")
    X, y = blobs()
    np.save("X.npy", X)
    names = {"X": X, "y": y, "X_test": X, "y_test": y, "features": planted["X_test"]}
    if page.name == "README.md":
        names = {key.removesuffix("_train"): array for key, array in planted.items()}
        names["concepts"] = CONCEPTS
    if page.name == "cf-cbm.md":
        options = ["--method", "cf-cbm", "--set", "train.epochs=3"]
        cbm("train", "--store", scenes.path, "--out", "runs/cf", *options)
        names |= {"embeddings": scenes.features, "patches": scenes.patches}
    for block in python_in(page):
        exec(block, names)
    assert names["cbm"].__name__ == "cbm_jax"


def commands_in(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    calls = [re.split(" [>&]", line)[0] for line in lines if line.startswith("cbm ")]
    return [shlex.split(call, comments=True)[1:] for call in calls]


@pytest.mark.parametrize("page", list(filter(commands_in, PAGES)), ids=lambda page: page.name)
def test_commands_and_their_options_exist(cbm, page):
    for command in commands_in(page):
        name = next(at for at, word in enumerate(command) if word.isalpha() and word != "auto")
        words = command[name : name + 1 + (command[name] == "concepts")]
        known = cbm(*words, "--help").out + cbm("--help").out
        assert [w for w in command if w.startswith("--") and not re.search(rf"{w}\s", known)] == []


@needs_torch
def test_the_readmes_commands_lead_from_photos_to_a_report(cbm, tmp_path, monkeypatch):
    """With tiny models in place of the preset's."""
    import tiny_encoders
    import tiny_models

    monkeypatch.chdir(tmp_path)
    models = {
        "backbone": tiny_models.vision(tmp_path / "b"),
        "detector": tiny_models.owl(tmp_path / "d"),
        "vision_language": str(tiny_encoders.siglip(tmp_path / "e")),
    }
    monkeypatch.setitem(PRESETS, "light", PRESETS["light"]._replace(**models))
    shutil.copy(paint_images(tmp_path / "photos", 12) / "red" / "000.png", "photo.jpg")
    lists = {"blue": ["sky", "sea"], "green": ["leaf", "moss"], "red": ["rose", "brick"]}
    (tmp_path / "concepts.json").write_text(json.dumps(lists))
    *_, explained = [cbm(*command) for command in commands_in(ROOT / "README.md")]
    assert "remainder" in explained.out
    assert (tmp_path / "runs" / "a" / "report.html").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!http)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("method", METHODS)
def test_every_setting_is_documented(method):
    page = "".join((ROOT / "docs" / n).read_text("utf-8") for n in ("config.md", "inputs.md"))
    assert [
        key for key in dotted(Config(method=method).model_dump()) if f"`{key}`" not in page
    ] == []
