"""The default run from photos computes only what its model and its baselines read."""

import shutil
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import paint_images
from PIL import Image

import cbm_jax
from cbm_jax import progress
from cbm_jax.io.listing import Images
from cbm_jax.io.store.store import Store
from cbm_jax.precompute import forecast
from cbm_jax.precompute.specs import PRESETS
from cbm_jax.runs import fill, studies
from cbm_jax.runs.config import config_of
from cbm_jax.runs.stored import Demand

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

    data = cbm_jax.load_data("a")
    again = cbm_jax.run(store="a/store", out="again", nec=[1], train={"epochs": 5}, baselines=False)
    np.testing.assert_array_equal(again.logits(data.test), model.logits(data.test))
    pooled = cbm_jax.fit(data.train, "random", nec=1)
    photo = tmp_path / "photos" / data.test.image_name(data.test.rows[0])
    np.testing.assert_allclose(pooled.embed([photo]), data.test.features[:1], atol=1e-4)
    for method, lacking in {"vlg-cbm": "concept labels", "cdm": "embeddings of the test"}.items():
        with pytest.raises(cbm_jax.CbmError, match=f"has no {lacking}.*images"):
            cbm_jax.run(store="a/store", out=method, method=method)

    # The audit and bans need labels of all the photos, and so they run the detector.
    (tmp_path / "photos").rename("moved")
    with pytest.warns(cbm_jax.CbmWarning, match="detector cannot be run: The images .* no longer"):
        assert cbm_jax.audit("a").labels is None
    (tmp_path / "moved").rename("photos")
    assert cbm_jax.audit("a").labels.prompts == "all"
    (completed,) = Store("a/store").entries("detections")
    assert fill.Stages(config_of(None, settings)).annotate() == completed
    shutil.rmtree(completed.path)
    cbm_jax.ban("a", "sea", "b")
    assert Store("a/store").entries("detections") == [completed]
    fill.Stages(config_of(None, settings | {"prompts": "class"})).annotate()
    cbm_jax.ban("a", "sea", "c")  # with two sets to choose from

    shutil.rmtree(Store("a/store").entries("boxes")[0].path)
    with pytest.raises(cbm_jax.CbmError, match="has no boxes"):
        cbm_jax.audit("a")


def test_a_stopped_or_grown_run_is_forecast_and_given_only_what_is_left(
    settings, tmp_path, monkeypatch, capsys
):
    paint_images(tmp_path / "photos/train", 22)
    config, opened, open_photo = config_of(None, settings), Counter(), Images.open
    only_backbone = Demand(("tokens", "features"), few_boxes=True)

    def until_stopped(images, row):
        if row == 70:
            raise KeyboardInterrupt
        return open_photo(images, row)

    monkeypatch.setattr(Images, "open", until_stopped)
    with pytest.raises(KeyboardInterrupt):
        fill.sources_for(config.model_copy(update={"concepts": None}), only_backbone)
    monkeypatch.setattr(Images, "open", lambda s, row: opened.update([row]) or open_photo(s, row))
    capsys.readouterr()
    resumed = fill.sources_for(config.model_copy(update={"concepts": None}), only_backbone)
    assert opened == Counter(range(64, 78))
    assert f"To be run: {settings['backbone']} on 14 pictures\n" in capsys.readouterr().err
    shutil.move(resumed.features.path, "of_the_tokens_pass")
    alone = fill.sources_for(config).features
    np.testing.assert_allclose(
        np.load("of_the_tokens_pass/features.npy"), alone.array("features"), atol=1e-5
    )

    Image.new("RGB", (40, 40), (200, 3, 9)).save("photos/test/red/new.png")
    capsys.readouterr()
    fill.sources_for(config)
    assert f"To be run: {settings['backbone']} on 1 picture\n" in capsys.readouterr().err


def test_later_detections_do_not_change_what_a_run_reads(settings):
    config = config_of(None, settings | {"prompts": "class"})
    before = fill.sources_for(config).identity()
    fill.Stages(config_of(None, settings)).annotate()
    assert fill.sources_for(config).identity() == before


@pytest.mark.slow
def test_studies_detect_in_all_photos_only_if_some_experiment_needs_that(settings, monkeypatch):
    def located_sources(study, out, changes):
        """Those that the study prepares last. Nothing is trained."""
        monkeypatch.setattr(studies, "splits_of", prepared := Mock())
        for trainer in ("run_points", "compare_seeds"):
            monkeypatch.setattr(studies, trainer, Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            study(config_of(None, settings | {"out": out} | changes))
        (sources,) = prepared.call_args.args
        assert sources.tokens
        return sources

    of_a_run = fill.sources_for(config_of(None, settings)).identity()
    ridges, labels = {"train.ridge": [1.0, 2.0]}, {"train.labels": ["combined", "detector"]}
    assert located_sources(studies.sweep_config, "s", {"sweep.grid": ridges}).identity() == of_a_run
    assert located_sources(studies.sweep_config, "s2", {"sweep.grid": labels}).labels

    rows = {"compare.rows.first.method": "located-cbm"}
    assert located_sources(studies.compare_config, "c1", rows).identity() == of_a_run
    rows["compare.rows.second"] = {"method": "vlg-cbm", "train.labels": "combined"}
    shared = located_sources(studies.compare_config, "c2", rows)
    assert shared.labels
    assert not shared.store.entries("boxes")
    assert shared.store.entries("features") == [shared.features]


def test_the_forecast_is_the_work_over_the_machines_rate(monkeypatch, capsys):
    monkeypatch.setattr(forecast, "_gigaflop_a_second", lambda _: 115 / 0.7)
    forecast.announce(Counter({PRESETS["light"].detector: 570, "mine": 3, "done": 0}), None)
    said = capsys.readouterr().err
    assert "about 10 min, besides mine," in said
    assert "done" not in said
