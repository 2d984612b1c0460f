"""A result follows the content of its inputs, and carries the warnings that came with it."""

import json
import os
import shutil
import warnings
from pathlib import Path

import crash_worker
import numpy as np
import pytest
from helpers import python

import cbm_jax
from cbm_jax import CbmError, CbmWarning
from cbm_jax.errors import keeping_warnings, warn, warnings_from_now
from cbm_jax.io import checksums
from cbm_jax.io.store.importing import import_arrays
from cbm_jax.io.store.store import Store
from cbm_jax.report.results import with_warnings

QUICK = "--nec=2", "--set=train.epochs=9", "--set=train.learning_rate=0.02", "--set=baselines=false"
NAMES = [f"part {k}" for k in range(12)]


@pytest.fixture
def store(tmp_path, planted_store, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(planted_store, tmp_path / "store")


def write_truth(store, planted, is_inverted=False):
    truth = np.concatenate([planted["C_train"], planted["C_test"]]) ^ is_inverted
    ids = Store(store).rows["id"].to_pylist()
    rows = [
        ",".join([id_, *map(str, row.astype(int))]) for id_, row in zip(ids, truth, strict=True)
    ]
    (store.parent / "truth.csv").write_text("\n".join([",".join(["path", *NAMES]), *rows]))


def read(name):
    text = Path(name).read_text(encoding="utf-8")
    return json.loads(text) if name.endswith(".json") else text


def judged_auc():
    return read("run/metrics.json")["faithfulness"]["auc"]


@pytest.mark.parametrize("how", ["imported", "named"])
def test_the_same_command_follows_corrected_true_labels(cbm, store, planted, how):
    """The first labels are all wrong, so the model's AUC against them is 1 less the true one."""

    def run_with_labels(is_inverted):
        write_truth(store, planted, is_inverted)
        if how == "imported":
            cbm("import", "--store", store, "--truth", "truth.csv")
        named = ["--truth", "truth.csv"] if how == "named" else []
        return cbm("run", "--store", store, "--out", "run", *QUICK, *named)

    run_with_labels(True)
    cbm("correct", "run")
    wrong = judged_auc()
    assert '"corrections":{' in read("run/report.html")
    assert "already trained" in run_with_labels(False).err
    assert judged_auc() == pytest.approx(1 - wrong)
    assert judged_auc() > 0.9
    assert '"corrections":null' in read("run/report.html")
    assert "the true labels have changed since" in read("run/report.html")

    os.link("run/metrics.json", "tested.json")
    run_with_labels(False)
    assert Path("run/metrics.json").samefile("tested.json")  # it was not tested a third time
    cbm("evaluate", "run", "--no-baselines")
    assert judged_auc() > 0.9


def test_the_labels_last_imported_are_used_whatever_their_dates(cbm, store, planted):
    def imported(is_inverted):
        write_truth(store, planted, is_inverted)
        cbm("import", "--store", store, "--truth", "truth.csv")
        for age, entry in enumerate(Store(store).entries("truth")):
            os.utime(entry.path, (age, age))
        truth = cbm_jax.load_data(store).train.true_labels.labels()
        return truth.values(np.arange(400))

    for is_inverted in (False, True, False):
        assert (imported(is_inverted) == planted["C_train"] ^ is_inverted).all()
    (store / "imports.json").unlink()  # as in a store of an earlier release
    with pytest.raises(CbmError, match=r"several sets of truth.*Import the right one again"):
        cbm_jax.load_data(store)
    assert (imported(False) == planted["C_train"]).all()


def test_the_report_says_when_the_users_splits_share_a_picture(cbm, store, planted):
    """The store is made without `store_images`, so it holds no warning of its own."""
    (features,), (labels,) = map((old := Store(store)).entries, ("features", "labels"))
    rows = old.rows.append_column("digest", [[str(row % 598) for row in range(600)]])
    Store.create(Path("photos"), old.classes, old.sizes, rows)
    for entry in (features, labels):
        shutil.copytree(entry.path, Path("photos", entry.name))
    cbm("run", "--store", "photos", "--out", "run", *QUICK)
    for name in ("run/run.json", "run/report.html"):
        assert "2 of the pictures have an identical one in another split" in str(read(name))


def test_a_report_never_mixes_old_figures_with_new_labels(cbm, store, planted):
    for is_inverted in (True, False):
        write_truth(store, planted, is_inverted)
        cbm("import", "--store", store, "--truth", "truth.csv")
        if is_inverted:
            cbm("run", "--store", store, "--out", "run", *QUICK)
    page = read("run/report.html")
    assert "have changed since the test. Run: cbm evaluate" in cbm("report", "run", status=2).err
    assert "The report is not written again" in cbm("correct", "run").err
    assert read("run/report.html") == page


def test_an_entry_that_was_computed_again_with_other_values_is_another_input(cbm, store):
    """As when a hub model has new weights: the entry's name is the same."""
    run = "run", "--store", store, "--out", "run", *QUICK
    sweep = "sweep", "--store", store, "--out", "sweep", "--grid", "seed=0", *QUICK
    cbm(*run)
    cbm(*sweep)
    (file,) = store.glob("features-*/features.npy")
    for each in store.rglob("*"):
        os.utime(each, (0, 0))
    assert "already trained" in cbm(*run).err
    assert "of which 1 are done" in cbm(*sweep).err
    np.save(file, -np.load(file))
    checksums.seal(file.parent)
    assert "its features, which were computed again" in cbm(*run, status=2).err
    assert "of which 0 are done" in cbm(*sweep).err


def stop_at_solution(monkeypatch, count):
    begun = []

    def begins(kind):
        begun.append(kind)
        if kind == "solution" and begun.count(kind) == count:
            raise KeyboardInterrupt

    crash_worker.watch_work(monkeypatch.setattr, begins)


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_search_resumes_on_the_same_content_whatever_its_date(
    cbm, tmp_path, planted, monkeypatch, is_changed
):
    file, command = tmp_path / "a.npz", ["anec", tmp_path / "a.npz", "--out", tmp_path / "out"]
    np.savez(file, **planted)
    stop_at_solution(monkeypatch, 3)
    cbm(*command, "--nec", 3, status=130)
    dates = file.stat().st_atime_ns, file.stat().st_mtime_ns
    if is_changed:
        np.savez(file, **planted | {"X_train": -planted["X_train"]})
    os.utime(file, ns=dates if is_changed else (0, 0))
    assert ("Resuming" in cbm(*command, "--nec", 3).err) != is_changed


def test_warnings_reach_the_record_and_the_report_of_a_resumed_run(
    cbm, tmp_path, planted, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    never_seen = planted | {"C_train": planted["C_train"] & (np.arange(12) > 0)}
    import_arrays(tmp_path / "store", never_seen, ["<b>ghost</b>", *NAMES[1:]])
    command = "run", "--store", "store", "--out", "run", *QUICK
    stop_at_solution(monkeypatch, 2)
    cbm(*command, status=130)
    assert "Resuming" in cbm(*command).err
    (dropped,) = [w for w in read("run/run.json")["training"]["warnings"] if "ghost" in w]
    shown = f"Warning: {dropped.partition(chr(39))[0]}"

    cbm("report", "run")
    cbm("ban", "run", "part 1", "--out", "banned")
    cbm_jax.load("run").save("saved")
    cbm_jax.write_report(cbm_jax.load("saved"), cbm_jax.load_data("run").test, "page.html")
    for page in map(read, ("run/report.html", "banned/report.html", "page.html")):
        assert shown in page
        assert "<b>ghost" not in page


def test_a_warning_of_an_earlier_attempt_at_an_entry_reaches_a_later_run(cbm, store):
    def compute(rows, _):
        if rows.start == 0:
            warn("The first picture is upside down.")
        return {"features": features[rows], "readable": np.ones(len(rows), bool)}

    (old,) = Store(store).entries("features")
    features = np.array(old.array("features"))
    for shard in (0, 1):
        with warnings.catch_warnings(action="ignore"), keeping_warnings():
            plan = Store(store).plan("features", {"model": "other"})
            entry = plan.fill(old.origin | {"weights": "0"}, 600, compute, "", (shard, 2))
    cbm("run", "--store", store, "--out", "run", "--set", f"use.features={entry.name}", *QUICK)
    assert read("run/run.json")["warnings"]["data"] == ["The first picture is upside down."]
    assert "Warning: The first picture is upside down." in read("run/report.html")


def test_keeping_warnings_changes_nothing_else_about_them():
    with pytest.warns(CbmWarning, match="One|Two") as shown, keeping_warnings():  # noqa: PT031
        warn("One")
        since = warnings_from_now()
        for text in ("Two", "Two"):
            warn(text)
        with warnings.catch_warnings(action="ignore"):
            warn("The library has dealt with this one.")
    assert (since(), [str(each.message) for each in shown]) == (["Two"], ["One", "Two"])
    with warnings.catch_warnings(action="error"), keeping_warnings(), pytest.raises(CbmWarning):
        warn("Three")


def test_a_shared_page_names_no_folder_in_its_warnings():
    texts = ["/home/ann/a.png is 1/2 black", r"Ignored in 'C:\Users\ann\b': 'red/0.png'"]
    assert with_warnings({}, texts)["warnings"] == [
        "a.png is 1/2 black",
        "Ignored in 'b': 'red/0.png'",
    ]


OWN_METHOD = """
import sys, numpy as np, cbm_jax as cbm

class Settings(cbm.TrainSettings):
    penalty: float = 1.0
    needs = property(lambda self: ("features", "labels"))

def ridge(trial):
    X, C = trial.train.features, trial.train.concept_labels
    weight = np.linalg.solve(X.T @ X + trial.settings.penalty * np.eye(X.shape[1]), X.T @ C)
    return cbm.Bottleneck(cbm.nn.ConceptLayer.linear(weight.T), trial.train.concepts)

fit = lambda trials, vmap: list(map(ridge, trials))
cbm.register_method("own", cbm.Method(settings=Settings, fit=fit, controls={"same": ridge}))
cbm.run(store="store", out="run", method="own", nec=2, train={"penalty": 2}, baselines=False)
"""


@pytest.mark.slow
def test_a_run_of_a_registered_method_is_analysed_in_a_process_that_lacks_it(
    cbm, store, monkeypatch
):
    python("-c", OWN_METHOD)
    monkeypatch.setattr("cbm_jax.methods._registered", {})
    before = read("run/metrics.json")
    cbm("report", "run")
    cbm("evaluate", "run", "--no-baselines")
    assert read("run/metrics.json") == before
    assert "'same' is left out" in cbm("audit", "run").err
    assert set(read("run/audit.json")["anec"]["2"]) == {"model", "random"}
    assert "is not registered" in read("run/report.html")
    cbm("ban", "run", "part 0", "--out", "banned")
    assert cbm_jax.load("banned").concepts == NAMES[1:]
    assert read("banned/run.json")["method"] == read("run/run.json")["method"]
    with pytest.raises(CbmError, match="register_method"):
        cbm_jax.fit(cbm_jax.load_data("store").train, "own", nec=2)
