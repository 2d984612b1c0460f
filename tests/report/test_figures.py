"""The figures that `cbm report` saves, and the choices that it refuses."""

import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from browsing import ODD

from cbm_jax.cli.report import report
from cbm_jax.errors import CbmError, CbmWarning
from cbm_jax.runs.reopening import Run


def words_in(svg):
    return [text.text for text in ElementTree.parse(svg).findall(".//{*}text")]


def test_figures_keep_odd_names_as_text(odd, tmp_path):
    run = Run(odd)
    row = run.test.rows[run.test.class_indices == 2][0]
    with pytest.warns(CbmWarning, match="made from arrays"):
        report(odd, figures=tmp_path, suffix="svg", nec=2, image=run.store.rows["id"][row].as_py())
    assert {path.stem for path in tmp_path.glob("*.svg")} == {
        "anec",
        "decision",
        "nonzero_weights",
        "path",
    }
    (why,) = run.model.explain(run.test.with_(rows=np.array([row])), nec=2)
    shown = " ".join(words_in(tmp_path / "decision.svg"))
    wanted = [f"$x$ ({why.probability:.1%})", f"{why.logit:+.2f}", *(r.text for r in why.reasons)]
    assert [text for text in wanted if text not in shown] == []
    assert {*ODD[:4], "mean (NEC): 2"} <= {*words_in(tmp_path / "nonzero_weights.svg")}
    assert {"Weights of $x$", "$x$"} <= {*words_in(tmp_path / "path.svg")}


def test_a_saved_run_keeps_the_solutions_that_its_search_passed(odd):
    model = Run(odd).model
    path = model.provenance.path
    assert len(path.lambdas) > len(model.heads)
    for head in model.heads.values():  # a head is one of them, less its smallest weights
        (at,) = np.flatnonzero(np.isclose(path.lambdas, head.lam, rtol=1e-6, atol=0))
        solution, kept = path.weights[[at]].toarray().reshape(head.weight.shape), head.weight != 0
        assert path.nec[at] == pytest.approx(head.source_nec)
        np.testing.assert_allclose(solution[kept], head.weight[kept], rtol=1e-5)


@pytest.mark.parametrize(("suffix", "magic"), [("png", b"\x89PNG"), ("pdf", b"%PDF")])
def test_figures_come_in_the_format_asked_for(cbm, demo, tmp_path, suffix, magic):
    cbm("report", demo, "--figures", tmp_path, "--format", suffix, "--concept", "Block heel")
    assert [path.read_bytes()[:4] for path in tmp_path.glob(f"*.{suffix}")] == [magic] * 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nec": 3}, "no head at NEC 3, only at 1, 2"),
        ({"image": "nowhere.png"}, "has no image 'nowhere.png'"),
        ({"concepts": ["wings"]}, "no concept 'wings'"),
        ({"figures": None, "suffix": "svg"}, "--format goes with --figures"),
    ],
)
def test_bad_choices_are_refused(odd, tmp_path, options, message):
    with pytest.raises(CbmError, match=message):
        report(odd, **{"figures": tmp_path} | options)
    assert not any(tmp_path.iterdir())


def test_a_run_needs_its_metrics_and_a_whole_audit(odd, tmp_path):
    folder = shutil.copytree(odd, tmp_path / "run")
    (folder / "audit.json").write_text('{"verdict": []}')
    with pytest.raises(CbmError, match=r"audit\.json is missing or damaged"):
        report(folder)
    (folder / "metrics.json").unlink()
    with pytest.raises(CbmError, match="cbm evaluate"):
        report(folder)
