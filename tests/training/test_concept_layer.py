"""Training the concept layer: against planted truth, and against PyTorch."""

import dataclasses

import numpy as np
import pytest
from helpers import splits_from, trial_of
from scipy.sparse import csr_array
from sklearn.metrics import average_precision_score, roc_auc_score

from cbm_jax import CbmError, CbmWarning, evaluate, fit, load_data
from cbm_jax.data.table import Table
from cbm_jax.io.store.store import Store
from cbm_jax.methods import vlg
from cbm_jax.metrics import concepts as ranking
from cbm_jax.runs.reopening import SAMPLE_STORE
from cbm_jax.training import train


def trial(splits, seed=0, **settings):
    return trial_of(splits, "vlg-cbm", seed, **settings)


def logits(bottleneck, X):
    return Table.of(X).then(bottleneck.layer.as_step()).to_array()


@pytest.mark.parametrize("hidden_layers", [0, 1])
def test_the_defaults_recover_planted_concepts(planted_data, planted, hidden_layers):
    model = fit(planted_data.train, nec=3, hidden_layers=hidden_layers)
    auc = roc_auc_score(planted["C_test"], model.concept_scores(planted["X_test"]), average=None)
    assert auc.min() > 0.97
    np.testing.assert_allclose(
        evaluate(model, planted_data.test).by_concept["test_auc"], auc, atol=1e-3
    )


@pytest.mark.parametrize("balance", [False, True])
def test_training_follows_pytorch_step_for_step(planted_data, planted, balance):
    torch = pytest.importorskip("torch")
    settings = {"positive_weight": 0.5, "balance": balance, "hidden_layers": 1, "epochs": 3}
    own = trial(planted_data, **settings, rescale=False, learning_rate=0.01, weight_decay=0.01)
    job = vlg.task(own).job()

    X, C = (torch.tensor(planted[name], dtype=torch.float32) for name in ("X_train", "C_train"))
    share = C[own.train.rows].mean(dim=0)
    weight = 0.5 * ((1 - share) / share if balance else torch.ones(12))
    criterion = torch.nn.BCEWithLogitsLoss(pos_weight=weight)
    peer = torch.nn.Sequential(torch.nn.Linear(16, 12), torch.nn.ReLU(), torch.nn.Linear(12, 12))
    for linear, arrays in zip(peer[::2], job.model.arrays()["layers"], strict=True):
        linear.weight.data, linear.bias.data = (
            torch.tensor(arrays["weight"]),
            torch.tensor(arrays["bias"]),
        )
    adam, losses = torch.optim.Adam(peer.parameters(), lr=0.01, weight_decay=0.01), []
    for epoch in range(3):
        for rows in torch.tensor(job.rows_of_epoch(epoch)).split(32):
            adam.zero_grad()
            criterion(peer(X[rows]), C[rows]).backward()
            adam.step()
        losses.append(criterion(peer(X[own.val.rows]), C[own.val.rows]).item())

    np.testing.assert_allclose(train([job], "")[0].validation_loss, losses, rtol=2e-3)


def test_the_best_epoch_is_kept_and_not_the_last(planted):
    rng = np.random.default_rng(0)
    noise = {"X_train": rng.normal(size=(400, 200)), "X_test": rng.normal(size=(200, 200))}
    own = trial(splits_from(planted | noise), learning_rate=0.01, epochs=8)
    (fitted,) = vlg.fit([own])
    curve, rows = fitted.training["validation_loss"], own.val.rows
    z = logits(fitted, noise["X_train"][rows])
    assert fitted.training["best_epoch"] == np.argmin(curve) + 1 < 8
    assert np.mean(np.logaddexp(0, z) - z * planted["C_train"][rows]) == pytest.approx(
        min(curve), 1e-4
    )


def test_a_seed_decides_the_result_alone_batched_or_streamed(planted_data, planted, monkeypatch):
    settings = [(0, 0.01), (0, 0.01), (1, 0.01), (0, 0.002)]
    trials = [trial(planted_data, seed, learning_rate=rate, epochs=4) for seed, rate in settings]

    def trained(vmap):
        return np.stack([logits(fitted, planted["X_test"]) for fitted in vlg.fit(trials, vmap)])

    alone = trained(vmap=False)
    np.testing.assert_array_equal(alone[0], alone[1])
    assert abs(alone[2:] - alone[0]).max(axis=(1, 2)).min() > 0.01
    np.testing.assert_allclose(trained(vmap=True), alone, atol=1e-3)
    np.testing.assert_allclose(trained(vmap=None), alone, atol=1e-3)
    monkeypatch.setattr("cbm_jax.training.feed.SEGMENT_BYTES", 12_500)
    monkeypatch.setattr("cbm_jax.training.copies.bytes_a_device", lambda *_: np.inf)
    np.testing.assert_allclose(trained(vmap=False), alone, atol=1e-4)


def test_concepts_that_training_never_shows_are_dropped_by_name(planted):
    scores = planted["C_train"] * np.where(np.arange(12) == 3, 0.4, 1)
    data = splits_from(planted | {"C_train": scores})
    with pytest.warns(CbmWarning, match="Dropped 1 of 12.*'concept 3'"):
        (fitted,) = vlg.fit([trial(data, epochs=1)])
    assert fitted.concepts == [f"concept {k}" for k in range(12) if k != 3]
    assert len(vlg.fit([trial(data, epochs=1, threshold=0.3)])[0].concepts) == 12


@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.parametrize("probability", [0.3, 1.0])
def test_crops_replace_their_own_image_at_the_given_rate(probability):
    own = trial(load_data(), crop_probability=probability)
    task = vlg.task(own)
    (entry,) = Store(SAMPLE_STORE).entries("crops")
    stored = entry.table("boxes")
    order = np.concatenate([task.job().rows_of_epoch(epoch) for epoch in range(5)])
    crops = order[order >= 700] - 700
    images = np.concatenate([order[order < 700], stored["row"].to_numpy()[crops]])
    assert sorted(images) == sorted(np.tile(own.train.rows, 5))
    have_crops = np.isin(own.train.rows, stored["row"]).mean()
    assert len(crops) / len(order) == pytest.approx(probability * have_crops, abs=0.03)
    batch = task.job().train.read(crops + 700)
    np.testing.assert_array_equal(batch.features, entry.array("features")[crops])
    column = [
        task.labels.names.index(own.train.concepts[k]) for k in stored["concept"].to_numpy()[crops]
    ]
    assert batch.present[np.arange(len(crops)), column].all()


def test_what_cannot_be_trained_says_why(planted_data):
    with pytest.raises(CbmError, match="has no crops"):
        vlg.fit([trial(planted_data, crop_probability=0.5)])
    with pytest.raises(CbmError, match="Lower the threshold"):
        vlg.fit([trial(load_data(), threshold=0.99)])
    job = vlg.task(trial(planted_data, epochs=1)).job()
    with pytest.raises(CbmError, match="diverged"):
        train([dataclasses.replace(job, learning_rate=np.inf)], "")


def test_auc_and_average_precision_agree_with_scikit_learn_under_ties(monkeypatch):
    monkeypatch.setattr(ranking, "_ELEMENTS_AT_ONCE", 600)
    rng = np.random.default_rng(0)
    truth = rng.random((200, 7)) < [0, 1, 0.05, 0.2, 0.5, 0.7, 0.9]
    scores = (truth + rng.normal(size=truth.shape)).round()
    result = ranking.rank_concepts(Table.of(scores), csr_array(truth))
    assert np.isnan([*result.auc[:2], result.average_precision[0]]).all()
    for ours, peer in (
        (result.auc, roc_auc_score),
        (result.average_precision, average_precision_score),
    ):
        np.testing.assert_allclose(ours[2:], peer(truth[:, 2:], scores[:, 2:], average=None))
