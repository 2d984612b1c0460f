"""Programs that were written for a release still run, and what it saved still opens.

`record_release.py` made each `fixtures/release-*` with that release's own code. What they saved is
opened through the public interface alone.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT
from record_release import calls_of, decisions_of, describe_interface
from safetensors.numpy import load_file

import cbm_jax
from cbm_jax.methods.settings import dotted
from cbm_jax.runs.config import read_config

RELEASES = sorted(ROOT.glob("tests/fixtures/release-*"))
RUNS = [run.parent for release in RELEASES for run in sorted(release.glob("*/run.json"))]
FORMAT_2 = ROOT / "tests/fixtures/release-e336d57"
# What has changed on purpose. Each has its step in CHANGELOG.md.
GONE = {"cbm_jax.ConceptData.targets", "head.positive_evidence"}
# No page shows these constructors, and `predict_proba` now names the arguments that it passed on.
UNCHECKED = ("Evaluation", "Trial", "Model.predict_proba")
NEW_DEFAULTS = {"preset", "train.fraction", "cbm explain --as-evidence"}


@pytest.fixture(scope="module")
def released():
    return json.loads((FORMAT_2 / "interface.json").read_text())


@pytest.fixture(scope="module")
def current():
    return describe_interface()


@pytest.fixture(params=RUNS, ids=lambda path: f"{path.parent.name}/{path.name}")
def run(request):
    return request.param


def takes_the_same_calls(before, now):
    """Whether every call that suited the parameters `before` suits those of `now`."""
    if "**options" in now:  # they are passed on to a method that is checked itself
        before = [each for each in before if each[0] != "*"]
    by_position = [each for each in before if each[0] != "*"]
    names = [each.lstrip("*").partition("=")[0] for each in before]
    added = [each for each in now if each.lstrip("*").partition("=")[0] not in names]

    def is_kept(parameter, among):
        return any(each == parameter or each.startswith(f"{parameter}=") for each in among)

    return (
        all(is_kept(each, now[at : at + 1]) for at, each in enumerate(by_position))
        and all(is_kept(each.lstrip("*"), [p.lstrip("*") for p in now]) for each in before)
        and all("=" in each or each.startswith(("**", "...")) for each in added)
    )


@pytest.mark.parametrize(
    ("now", "is_compatible"),
    [
        (["x", "y=1", "*z=2", "*new=3"], True),
        (["x=0", "y=1", "z=2"], True),
        (["x", "new=3", "y=1", "*z=2"], False),
        (["x", "*y=1", "*z=2"], False),
        (["x", "y=10", "*z=2"], False),
        (["x", "y=1"], False),
        (["x", "y=1", "*z=2", "*new"], False),
    ],
)
def test_the_judge_of_signatures(now, is_compatible):
    assert takes_the_same_calls(["x", "y=1", "*z=2"], now) == is_compatible


def test_every_name_and_argument_is_still_there(released, current):
    before, now = released["python"], current["python"]
    assert sorted(before.keys() - now.keys() - GONE) == []
    changed = {
        name: (parameters, now[name])
        for name, parameters in before.items()
        if parameters
        and not name.endswith(UNCHECKED)
        and not takes_the_same_calls(parameters, now[name] or [])
    }
    assert changed == {}


def test_every_command_and_option_is_still_there(released, current):
    for command, options in released["commands"].items():
        now = current["commands"][command]
        for name, was in options.items():
            facts, where = now[name], f"{command} {name}"
            assert facts.get("flag") == was.get("flag"), where
            if where not in NEW_DEFAULTS and not was.get("required"):
                assert facts.get("default") == was.get("default"), where
            assert facts.get("repeats", False) >= was.get("repeats", False), where
            assert set(was.get("choices", ())) <= set(facts.get("choices", was.get("choices", ())))
        required = {name for name, facts in now.items() if facts.get("required")}
        assert required <= {name for name, was in options.items() if was.get("required")}, command


def test_every_config_key_is_taken_and_keeps_its_default(released, current):
    for name, settings in released["config"].items():
        settings = {key: value for key, value in settings.items() if key not in GONE}
        taken, now = (
            dotted(read_config(None, settings).model_dump(mode="json")),
            current["config"][name],
        )
        assert {key: taken[key] for key in settings} == settings
        assert {key for key in settings if now[key] != settings[key]} <= NEW_DEFAULTS


def test_a_saved_run_gives_the_same_logits(run):
    expected, model = np.load(run.parent / "expected.npz"), cbm_jax.load(run)
    calls = calls_of(run, expected)
    assert {f"{run.name} {key}" for key in calls} == {
        name for name in expected if name.split()[0] == run.name
    }
    for key, (arrays, head) in calls.items():
        logits = model.logits(*arrays, **head)
        assert type(logits) is np.ndarray
        np.testing.assert_allclose(logits, expected[f"{run.name} {key}"], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "run", [run for run in RUNS if run.parent == FORMAT_2], ids=lambda run: run.name
)
def test_a_saved_run_decides_and_explains_as_it_did(run):
    expected = json.loads((FORMAT_2 / "decisions.json").read_text())[run.name]
    found = decisions_of(run, np.load(FORMAT_2 / "expected.npz"))
    assert found.keys() == expected.keys()
    for key, before in expected.items():
        assert found[key]["predicted"] == before["predicted"]
        assert found[key]["explained"] == [pytest.approx(e, abs=1e-4) for e in before["explained"]]


def test_a_saved_run_is_exported_as_it_was(cbm, run, tmp_path):
    cbm("export", run, "--out", tmp_path / "now", "--no-activations")
    folders = run / "export", tmp_path / "now"
    before, now = (load_file(folder / "model.safetensors") for folder in folders)
    for name, array in before.items():
        if name.startswith("switches"):  # they move apart, until on counts as present
            assert ((now[name] - array) * (1 if name.endswith("on") else -1) >= 0).all()
        else:
            np.testing.assert_allclose(now[name], array, rtol=1e-6, err_msg=name)
    before, now = (json.loads((folder / "model.json").read_text()) for folder in folders)
    del before["version"]
    assert {key: now[key] for key in before} == before
    assert len({(folder / "weights.csv").read_text() for folder in folders}) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::cbm_jax.CbmWarning")
@pytest.mark.parametrize(
    "run",
    [run for run in RUNS if run.name not in ("saved", "banned")],
    ids=lambda run: f"{run.parent.name}/{run.name}",
)
def test_a_saved_run_is_not_trained_again_and_keeps_its_figures(cbm, run, tmp_path, capsys):
    config = json.loads((run / "run.json").read_text())["config"]
    out, name = shutil.copytree(run, tmp_path / "run"), Path(config["store"]).name
    store = shutil.copytree(run.parent / name, tmp_path / name)
    cbm("evaluate", out, "--store", store)
    before, now = (dotted(json.loads((at / "metrics.json").read_text())) for at in (run, out))
    assert sorted(before.keys() - now.keys()) == []
    for key, value in before.items():
        if not key.startswith("baselines"):  # those are fitted again
            rows = isinstance(value, list) and value and isinstance(value[0], dict)
            close = [pytest.approx(row, abs=1e-5) for row in value] if rows else None
            assert now[key] == (close or pytest.approx(value, abs=1e-5)), key

    settings = {key: config[key] for key in ("method", "seed", "train", "head")}
    settings["head"].pop("positive_evidence", None)
    cbm_jax.run(store=store, out=out, **settings)
    assert "already trained" in capsys.readouterr().err


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_saved_store_holds_what_was_put_in(release):
    expected, test = np.load(release / "expected.npz"), cbm_jax.load_data(release / "store").test
    for name in {"features", "embeddings", "patches", "tokens"} & {*expected}:
        np.testing.assert_array_equal(getattr(test, name), expected[name])
    assert not cbm_jax.verify(release / "store").damaged


def test_saved_stores_keep_their_patients_groups_of_concepts_and_several_labels():
    """Against how `record_release.paint_slides` made slides 60 to 71."""
    slides = np.arange(60, 72)
    one, several = (cbm_jax.load_data(FORMAT_2 / s).test for s in ("store", "multilabel-store"))
    for data in (one, several):
        patients = np.asarray(data.groups)
        np.testing.assert_array_equal(*(p[:, None] == p for p in (patients, slides // 2)))
    assert (several.multilabel, several.classes) == (True, ["Glare", "Rust"])
    np.testing.assert_array_equal(several.labels, np.column_stack([slides % 2, slides % 3 == 0]))
    stains = [f"stain: {tint}" for tint in ("blue", "green", "red")]
    for name in ("grouped", "located-grouped", "multilabel"):
        assert sorted(cbm_jax.load(FORMAT_2 / name).concept_groups["stain"]) == stains
