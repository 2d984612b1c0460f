"""No command or function replaces or removes a file that this library did not write."""

import inspect
import itertools
import json
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import typer
from helpers import ROOT, needs_torch, paint_images

import cbm_jax
from cbm_jax import CbmError
from cbm_jax.cli import app, main
from cbm_jax.io.files import write_text
from cbm_jax.io.outputs import Output

pytestmark = pytest.mark.filterwarnings("ignore::cbm_jax.CbmWarning")

FIXTURES = ROOT / "tests/fixtures"
QUICK = "--nec 1 --set train.epochs=1 --set baselines=false"
SETTINGS = {"head.nec": [1], "train.epochs": 1}
# What a user may well have beside a command's results.
BYSTANDERS = (
    *("notes.txt", ".draft-letter.txt", ".draft-20240101-letter.txt"),
    *("checkpoint-20240101/weights.bin", "unfinished/thesis.tex", "trials/mine.json"),
)

# Every way of writing, into {out}. A text is a command, in which {run} is a finished run.
INTO_A_NEW_FOLDER = {
    "cbm run": "--store {store} --out {out} --overwrite " + QUICK,
    "cbm train": "--store {store} --out {out} --overwrite " + QUICK,
    "cbm demo": "--out {out} --overwrite --method random --set head.nec=1 --set baselines=false",
    "cbm ban": "{run} a --out {out} --overwrite",
    "cbm export": "{run} --out {out} --overwrite",
    "cbm anec": "{arrays} --out {out} --nec 1 --overwrite",
    "cbm path": "{arrays} --out {out} --folds 2 --lambdas 0.1,0.05 --stability 2 --overwrite",
    "cbm sweep": "--store {store} --out {out} --grid seed=0 " + QUICK,
    "cbm compare": "--store {store} --out {out} --methods random --seeds 0 --nec 1",
    "cbm theory": "{arrays} --draws 2 --widths 2 --nec 1 --out {out} --overwrite",
    "cbm report --figures": "{run} --figures {out} --format svg",
    "cbm grid": "{run} --out {out}/grid.svg --image test/0",
    "plot_grid": lambda at, out: cbm_jax.plot_grid(at["run"], f"{out}/grid.svg", [0]),
    "cbm explain": "{photo_run} {photos}/red/000.png --figures {out} --figure-format svg",
    "cbm concepts propose": "{photos} --out {out}/c.json --text-encoder none --overwrite",
    "run": lambda at, out: cbm_jax.run(
        store=at["store"], out=out, overwrite=True, baselines=False, **SETTINGS
    ),
    "save": lambda at, out: cbm_jax.load(at["run"]).save(out, overwrite=True),
    "ban": lambda at, out: cbm_jax.ban(
        cbm_jax.load(at["run"]), "a", out, data=cbm_jax.load_data(at["run"]), overwrite=True
    ),
    "sweep": lambda at, out: cbm_jax.sweep(
        cbm_jax.load_data(at["store"]), {"seed": [0]}, out, settings=SETTINGS
    ),
    "compare": lambda at, out: cbm_jax.compare(at["store"], {"m": cbm_jax.load(at["run"])}, out),
    "write_report": lambda at, out: cbm_jax.write_report(
        cbm_jax.load(at["run"]), cbm_jax.load_data(at["run"]).test, f"{out}/page.html"
    ),
    "write_report of a run": lambda at, out: cbm_jax.write_report(at["run"], out=f"{out}/a.html"),
}
INTO_A_RUN = {
    "cbm evaluate": "{out}",
    "cbm evaluate --shifted": "{out} --shifted {store}",
    "cbm audit": "{out}",
    "cbm correct": "{out}",
    "audit": lambda at, out: cbm_jax.audit(out),
    "correct": lambda at, out: cbm_jax.correct(out),
}
INTO_A_STORE = {
    "cbm import": "{arrays} --store {out}",
    "cbm embed": "--images {photos} --backbone {backbone} --store {out}",
    "cbm annotate": "--images {photos} --concepts {concepts} --detector {detector} --store {out}",
}
WRITERS = INTO_A_NEW_FOLDER | INTO_A_RUN | INTO_A_STORE
WITH_PYTORCH = ("cbm explain", "cbm embed", "cbm annotate")
# These write no result. `verify` adds only checksums, which has a test below.
READERS = (
    *("cbm plan", "cbm concepts show", "cbm diff", "cbm serve", "cbm verify"),
    *("diff", "verify", "load", "load_data"),
)


def commands(path, command):
    inner = getattr(command, "commands", {})
    return [each for name in inner for each in commands(f"{path} {name}", inner[name])] or [path]


def test_every_command_and_every_function_that_takes_a_path_is_covered():
    functions = [
        name
        for name in cbm_jax.__all__
        if inspect.isfunction(function := getattr(cbm_jax, name))
        and {"out", "folder", "path", "run", "store"} & {*inspect.signature(function).parameters}
    ]
    covered = {name.partition(" --")[0] for name in WRITERS} | {*READERS}
    assert {*commands("cbm", typer.main.get_command(app)), *functions} - covered == set()


class Inputs(dict):
    """What the writers are given. Each is made when it is first needed."""

    def __init__(self, root, planted):
        self.root, self.planted = root, planted

    def __missing__(self, name):
        path = self[name] = self.root / {"arrays": "a.npz", "concepts": "c.json"}.get(name, name)
        if name == "arrays":
            np.savez(path, **self.planted)
        elif name == "store":
            (self.root / "names.txt").write_text("\n".join("abcdefghijkl"))
            call(f"import {self['arrays']} --store {path} --concepts {self.root}/names.txt")
        elif name == "run":
            call(f"run --store {self['store']} --out {path} {QUICK}")
        elif name == "photos":
            paint_images(path, 8)
        elif name == "concepts":
            path.write_text(json.dumps({"blue": ["sky"], "green": ["leaf"], "red": ["rose"]}))
        elif name == "photo_run":
            options = f"--backbone {self['backbone']} --method random --set baselines=false"
            call(f"run --images {self['photos']} --out {path} --nec 1 {options}")
        else:
            import tiny_models

            {"backbone": tiny_models.vision, "detector": tiny_models.owl}[name](path)
        return path


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, planted):
    return Inputs(tmp_path_factory.mktemp("inputs"), planted)


def call(command):
    with pytest.raises(SystemExit) as stop:
        main(command.split())
    if stop.value.code:
        raise CbmError(command)


def write(name, inputs, out):
    if callable(writer := WRITERS[name]):
        writer(inputs, out)
    else:
        command = name.removeprefix("cbm ").partition(" --")[0]
        call(f"{command} {writer.replace('{out}', str(out)).format_map(inputs)}")


def files_in(folder):
    files = (file for file in sorted(folder.rglob("*")) if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"The user's own {name}")


def marks_of(name):
    marks = [needs_torch] if name in WITH_PYTORCH else []
    return marks + ([] if name in ("cbm run", "save", "write_report") else [pytest.mark.slow])


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in WRITERS])
def test_a_users_files_are_left_as_they_are(name, inputs, tmp_path, capsys, monkeypatch):
    """Each file that the writer makes is in turn the user's, and it is refused before any work."""

    def folder_with(names):
        out = tmp_path / f"out{next(numbers)}"
        if name in INTO_A_RUN:
            shutil.copytree(untested, out)
        plant(out, names)
        return out, files_in(out)

    numbers, untested = itertools.count(), tmp_path / "untested"
    if name in INTO_A_RUN:
        cbm_jax.run(store=inputs["store"], out=untested, baselines=False, **SETTINGS)
        call(f"train --store {inputs['store']} --out {untested} --overwrite {QUICK}")
    if name == "cbm concepts propose":
        from cbm_jax.precompute.proposals.filters import Proposal

        lists = {"blue": ["sky"], "green": ["leaf"], "red": ["rose"]}
        monkeypatch.setattr("cbm_jax.runs.proposals.language_model", lambda *_: None)
        monkeypatch.setattr("cbm_jax.runs.proposals.gather", lambda *_: Proposal(lists, []))

    out, before = folder_with(() if name in INTO_A_STORE else BYSTANDERS)
    write(name, inputs, out)
    written = files_in(out).keys() - before.keys()
    plant(out, BYSTANDERS)
    write(name, inputs, out)  # its own files it may replace
    assert all(files_in(out)[each].startswith(b"The user's") for each in BYSTANDERS)

    # The names of checkpoints and trials are digests, and those of locks are reserved.
    names = [n for n in written if not any(x in n for x in ("checkpoint-", "trials/", "lock"))]
    assert names
    for taken in names:
        out, before = folder_with([taken, *BYSTANDERS])
        capsys.readouterr()
        with pytest.raises(CbmError):
            write(name, inputs, out)
        assert {k: v for k, v in files_in(out).items() if not k.endswith(".lock")} == {
            k: v for k, v in before.items() if not k.endswith(".lock")
        }, taken
        if name not in INTO_A_STORE:
            said = capsys.readouterr().err.splitlines()
            assert [line for line in said if not line.startswith(("Error", "Warning"))] == [], taken


def test_a_concept_list_in_the_runs_folder_is_kept(cbm, planted_store, tmp_path):
    (tmp_path / "concepts.csv").write_text(text := "concept\nwings\n")
    options = "--store", planted_store, "--concepts", tmp_path / "concepts.csv", "--out", tmp_path
    assert "This would replace 'concepts.csv'" in cbm("run", *options, status=2).err
    assert files_in(tmp_path) == {"concepts.csv": text.encode()}


def test_a_result_that_the_user_has_edited_is_theirs(cbm, inputs, tmp_path):
    run = shutil.copytree(inputs["run"], tmp_path / "run")
    (run / "concepts.csv").write_text((run / "concepts.csv").read_text() + "my note\n")
    before, train = files_in(run), ["train", "--store", inputs["store"], *QUICK.split()]
    for command in (["evaluate", run], [*train, "--out", run, "--overwrite"]):
        assert "This would replace 'concepts.csv'" in cbm(*command, status=2).err
    assert files_in(run) == before


def test_a_users_files_in_a_bucket_are_left_as_they_are(inputs, tmp_path, monkeypatch):
    monkeypatch.setenv("CBM_JAX_CACHE", str(tmp_path / "first"))
    bucket, theirs = fsspec.filesystem("memory"), {"/b/report.html": b"1", "/b/page.html": b"2"}
    bucket.pipe(theirs)
    try:
        for name in ("save", "write_report"):
            with pytest.raises(CbmError, match="This would replace"):
                write(name, inputs, "memory://b")
        assert bucket.cat(bucket.find("/b")) == theirs
        for machine in ("second", "third"):
            monkeypatch.setenv("CBM_JAX_CACHE", str(tmp_path / machine))
            write("write_report", inputs, "memory://c")
        assert bucket.find("/c") == ["/c/.page.html.checksums.json", "/c/page.html"]
    finally:
        bucket.store.clear()


@pytest.mark.parametrize("release", sorted(FIXTURES.iterdir()), ids=lambda path: path.name)
def test_what_earlier_releases_wrote_is_ours_and_a_users_file_among_it_is_not(release, tmp_path):
    markers = ("run.json", "model.json", "metrics.json", "trials.csv", "runs.csv", "theory.json")
    folders = {file.parent for marker in markers for file in release.rglob(marker)}
    for number, folder in enumerate(sorted(folders)):
        names = [f.name for f in folder.iterdir() if f.is_file() and f.name != "checksums.json"]
        Output(folder, names)
        copy = tmp_path / str(number)
        copy.mkdir()
        for name in [*names, *(["checksums.json"] * (folder / "checksums.json").exists())]:
            shutil.copy(folder / name, copy)
        for name in {"concepts.csv", "audit.json", "report.html", "sparsity.png", "accuracy.png"}:
            plant(copy, [name])
            with pytest.raises(CbmError, match=f"This would replace '{name}'"):
                Output(copy, [name])


def test_an_old_report_can_be_written_again_wherever_it_is(tmp_path):
    Output.of_file(Path(shutil.copy(FIXTURES / "release-e336d57/grouped/report.html", tmp_path)))
    plant(tmp_path, ["report.html"])
    with pytest.raises(CbmError, match="This would replace"):
        Output.of_file(tmp_path / "report.html")


def test_adding_checksums_does_not_adopt_a_users_file(tmp_path):
    run = shutil.copytree(FIXTURES / "format-1/run", tmp_path / "run")
    plant(run, ["audit.json", "report.html", "store/my-notes/a.txt"])
    assert not cbm_jax.verify(run, add=True).damaged
    with pytest.raises(CbmError, match=r"would replace 'report\.html', 'audit\.json'"):
        cbm_jax.load(run).save(run, overwrite=True)
    assert list(files_in(run / "store/my-notes")) == ["a.txt"]


def test_a_writer_that_is_stopped_at_any_step_leaves_nothing_in_its_own_way(tmp_path, monkeypatch):
    def write_files(folder, names, text):
        with Output(folder, ["a", "b", "marker"]).replacing() as draft:
            for name in names:
                write_text(draft / name, text)

    def counted(change):
        def call(*arguments, **options):
            if next(steps) == last:
                raise KeyboardInterrupt
            return change(*arguments, **options)

        return call

    for last in itertools.count():
        write_files(folder := tmp_path / str(last), ["a", "b", "marker"], "old")
        steps = itertools.count()
        with monkeypatch.context() as patch:
            for verb in ("replace", "unlink"):
                patch.setattr(Path, verb, counted(getattr(Path, verb)))
            try:
                write_files(folder, ["a", "marker"], "new")
                break
            except KeyboardInterrupt:
                pass
        held = {name: text for name, text in files_in(folder).items() if "checksums" not in name}
        assert "marker" not in held or held == dict.fromkeys(["a", "b", "marker"], b"old")
        write_files(folder, ["marker"], "third")
    assert last > 5
    assert [file.name for file in sorted(folder.glob("[!.c]*"))] == ["a", "marker"]
