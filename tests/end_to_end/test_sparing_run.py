"""The default run from photos computes only what its model and its baselines read."""

from collections import Counter

import numpy as np
import pytest
from helpers import paint_images

import cbm_jax
from cbm_jax import progress
from cbm_jax.io.listing import Images
from cbm_jax.io.store.store import Store
from cbm_jax.precompute import forecast
from cbm_jax.precompute.specs import PRESETS
from cbm_jax.runs import fill
from cbm_jax.runs.config import config_of

pytest.importorskip("transformers")

import tiny_encoders
import tiny_models

pytestmark = pytest.mark.filterwarnings("ignore::cbm_jax.CbmWarning")


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fill, "_LEAST_BOXED", 9)
    paint_images(tmp_path / "photos/train", 12)
    paint_images(tmp_path / "photos/test", 4)
    (tmp_path / "c.json").write_text('{"blue": ["sea"], "green": ["moss"], "red": ["brick"]}')
    return {
        "images": "photos",
        "concepts": "c.json",
        "out": "a",
        "backbone": tiny_models.vision(tmp_path / "b"),
        "detector": tiny_models.owl(tmp_path / "d"),
        "encode.model": tiny_encoders.siglip(tmp_path / "e"),
        "nec": [1],
        "train.epochs": 5,
    }


def test_each_model_sees_only_the_photos_that_are_used(settings, tmp_path, monkeypatch, capsys):
    opened, open_photo = Counter(), Images.open
    monkeypatch.setattr(Images, "open", lambda s, row: opened.update([row]) or open_photo(s, row))
    totals, track = {}, progress.track
    monkeypatch.setattr(progress, "track", lambda *a: totals.update([a[:2]]) or track(*a))
    sources = fill.sources_for(config := config_of(None, settings))
    assert (totals["Detecting concepts"], totals["Embedding images for text"]) == (9, 36)
    assert f"{settings['detector']} on 9 pictures" in capsys.readouterr().err
    assert [opened[row] for row in range(36, 48)] == [1] * 12  # the test photos
    assert Counter(opened[row] for row in range(36)) == {2: 27, 3: 9}
    boxed = np.unique(sources.boxes.table("boxes")["row"])
    assert np.bincount(sources.store.labels[boxed]).tolist() == [3, 3, 3]

    opened.clear()
    assert fill.sources_for(config).identity() == sources.identity()
    assert not opened
    assert "To be run" not in capsys.readouterr().err

    # Another method completes the store, and the first one goes on reading its own entries.
    other = {"method": "vlg-cbm", "train.labels": "combined"}
    whole = fill.sources_for(config_of(None, settings | other))
    assert fill.sources_for(config).identity() == sources.identity()
    from_the_store = fill.sources_for(config_of(None, {"store": "a/store", "out": "b"}))
    assert from_the_store.identity() == sources.identity()
    assert cbm_jax.load_data("a/store").test.embeddings.shape[0] == 12
    few, all_ = sources.boxes.table("boxes"), whole.labels.table("boxes", rows=boxed)
    np.testing.assert_allclose(few["score"], all_["score"], atol=1e-5)

    paint_images(tmp_path / "photos/train", 13)
    renewed = fill.sources_for(config)
    assert len(np.unique(renewed.boxes.table("boxes")["row"])) == 9
    assert renewed.features.recipe == sources.features.recipe


@pytest.mark.slow
def test_the_run_and_its_store_serve_the_other_commands(settings, tmp_path):
    model = cbm_jax.run(**settings)
    assert model.provenance.training["boxes"] == "detector"
    assert not Store("a/store").entries("detections")
    assert "no longer holds" not in (tmp_path / "a/report.html").read_text()
    assert "`cbm annotate`" in " ".join(cbm_jax.audit("a").verdict)

    data = cbm_jax.load_data("a")
    again = cbm_jax.run(store="a/store", out="again", nec=[1], train={"epochs": 5}, baselines=False)
    np.testing.assert_array_equal(again.logits(data.test), model.logits(data.test))
    pooled = cbm_jax.fit(data.train, "random", nec=1)
    photo = tmp_path / "photos" / data.test.image_name(data.test.rows[0])
    np.testing.assert_allclose(pooled.embed([photo]), data.test.features[:1], atol=1e-4)
    for method, lacking in {"vlg-cbm": "concept labels", "cdm": "embeddings of the test"}.items():
        with pytest.raises(cbm_jax.CbmError, match=f"has no {lacking}"):
            cbm_jax.run(store="a/store", out=method, method=method)

    fill.Stages(config_of(None, settings | {"prompts": "all"})).annotate()
    assert cbm_jax.audit("a").labels.prompts == "all"


def test_the_forecast_is_the_work_over_the_machines_rate(monkeypatch, capsys):
    monkeypatch.setattr(forecast, "_gigaflop_a_second", lambda _: 115 / 0.7)
    forecast.announce(Counter({PRESETS["light"].detector: 570, "mine": 3, "done": 0}), None)
    said = capsys.readouterr().err
    assert "about 10 min, besides mine," in said
    assert "done" not in said
