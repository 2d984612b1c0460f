"""The training loop on a least-squares problem, against the same steps taken in NumPy."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.sparse import csr_array

from cbm_jax import CbmError, nn
from cbm_jax.data.table import Table
from cbm_jax.training import Concatenated, Examples, Job, Rows, feed, steps, train
from cbm_jax.training.copies import identity

RNG = np.random.default_rng(0)
X = RNG.normal(size=(100, 7)).astype(np.float32)
Y = X @ RNG.normal(size=(7, 11)) > 1
TRAIN, VALIDATION = np.arange(75), np.arange(75, 100)


def squared_error(model, batch, weights, constants, step):
    x, y = batch
    return (weights * jnp.square(model(x) - y).sum(axis=1)).sum() / 2


def job(arrays=(X, Y), **changes):
    model = nn.Affine(7, 11, rngs=None)
    data = Examples(arrays, TRAIN), Examples(arrays, VALIDATION)
    options = {"optimizer": "sgd", "momentum": 0.5, "weight_decay": 0.01, "precision": "float32"}
    return replace(Job(model, squared_error, None, *data, 3, 16, 0.05, **options), **changes)


def by_hand(job):
    """SGD as PyTorch defines it. Gives each epoch's mean training and validation loss."""
    x = np.c_[X, np.ones(len(X))]
    weight, velocity, losses = np.zeros((8, 11)), 0, []
    for epoch in range(job.epochs):
        order, total = np.random.default_rng([job.seed, epoch]).permutation(TRAIN), 0
        for rows in np.split(order, range(16, len(order), 16)):
            error = x[rows] @ weight - Y[rows]
            total += np.square(error).sum() / 2
            gradient = x[rows].T @ error / len(rows) + job.weight_decay * weight
            velocity = job.momentum * velocity + gradient
            weight -= job.learning_rate * velocity
        losses.append([total / 75, np.square(x[VALIDATION] @ weight - Y[VALIDATION]).sum() / 50])
    return np.array(losses)


def assert_trains_as_by_hand(*jobs, **options):
    for each, trained in zip(jobs, train(jobs, "", **options), strict=True):
        np.testing.assert_allclose(trained.validation_loss, by_hand(each)[:, 1], rtol=1e-4)


def test_the_callback_gets_each_epochs_losses_as_it_ends():
    reports = []
    train([job(callback=reports.append)], "Fitting")
    assert [report[:3] for report in reports] == [("Fitting", epoch, 3) for epoch in (1, 2, 3)]
    np.testing.assert_allclose([report[3:] for report in reports], by_hand(job()), rtol=1e-4)


def test_an_optax_optimiser_is_used_as_it_is():
    own = optax.chain(optax.add_decayed_weights(0.01), optax.sgd(0.05, momentum=0.5))
    (trained,) = train([job(optimizer=own, learning_rate=9.0, weight_decay=9.0)], "")
    np.testing.assert_allclose(trained.validation_loss, by_hand(job())[:, 1], rtol=1e-4)


def test_an_optimiser_that_needs_the_loss_gets_it():
    (trained,) = train([job(optimizer=optax.polyak_sgd(0.2))], "")
    assert trained.validation_loss[-1] < 0.7 * Y[VALIDATION].sum() / 50


@pytest.mark.parametrize("streamed", [False, True])
def test_every_kind_of_source_gives_the_same_steps(tmp_path, monkeypatch, streamed):
    if streamed:
        monkeypatch.setattr("cbm_jax.training.copies.bytes_a_device", lambda *_: np.inf)
        monkeypatch.setattr(feed, "SEGMENT_BYTES", 2000)  # segments of 3 batches and of 2
    np.save(tmp_path / "X.npy", X[::-1])
    backwards = np.load(tmp_path / "X.npy", mmap_mode="r")
    first = Table.of(backwards).take(np.arange(99, 59, -1))
    features = Concatenated(first, Rows(X.astype(float), np.arange(40, 100)))
    assert_trains_as_by_hand(job((features, csr_array(Y))))
    assert_trains_as_by_hand(job((jnp.asarray(X), Y)))


def test_jobs_under_vmap_keep_their_own_data_and_settings(monkeypatch):
    programs = spy_on_segments(monkeypatch)
    others = job((X, Y.copy()), seed=1, momentum=0.8, learning_rate=0.02)
    assert_trains_as_by_hand(job(), others, vmap=True)
    assert {call[0].job_axes for call in programs} == {(None, 0)}


def spy_on_segments(monkeypatch):
    calls, compiled = [], steps.train_segment
    monkeypatch.setattr(steps, "train_segment", lambda *a: calls.append(a) or compiled(*a))
    return calls


def test_an_epoch_is_one_call_with_static_loops_on_data_that_stays_put(monkeypatch):
    calls, features = spy_on_segments(monkeypatch), jnp.asarray(X)
    monkeypatch.setattr(feed, "read", None)
    train([job((features, Y))], "")
    monkeypatch.undo()
    assert len(calls) == 3
    if jax.device_count() == 1:
        assert calls[0][1][0].unsafe_buffer_pointer() == features.unsafe_buffer_pointer()
    traced = str(steps.train_segment.trace(*calls[0]).jaxpr)
    assert "scan[" in traced
    assert "while[" not in traced
    assert "cond[" not in traced


def test_bfloat16_is_asked_of_every_product_and_changes_little(monkeypatch):
    calls = spy_on_segments(monkeypatch)
    (trained,) = train([job(precision="bfloat16")], "")
    monkeypatch.undo()
    program = steps.train_segment.lower(*calls[0]).as_text()
    assert program.count("lhs_precision_type = bf16") == program.count(".dot_general") == 2
    assert trained.model.weight.dtype == np.float32
    np.testing.assert_allclose(trained.validation_loss, by_hand(job())[:, 1], rtol=0.01)


class EveryOffer:
    """Checkpoints in memory, which keep all that they are offered."""

    subject = "the data"

    def __init__(self, saved=None):
        self.saved, self.offers = saved or {}, []

    def restore(self, name):
        return self.saved.get(name)

    def offer(self, name, arrays, finished=False):
        self.offers.append({name: arrays()})


def test_training_resumes_exactly_from_every_point_and_repeats_nothing(monkeypatch):
    monkeypatch.setattr(feed, "_SEGMENT_FLOPS_ON_CPU", 1e5)  # segments of 2, 2 and 1 batches
    monkeypatch.setattr(feed, "_SEGMENT_FLOPS_ON_ACCELERATOR", 1e5)
    log, reports = EveryOffer(), []
    (whole,) = train([job(checkpoints=log, callback=reports.append)], "")
    assert len(log.offers) == 3 * 3 + 1
    for done, saved in enumerate(log.offers):
        again, later = EveryOffer(saved), []
        (resumed,) = train([job(checkpoints=again, callback=later.append)], "")
        np.testing.assert_array_equal(resumed.model.weight[...], whole.model.weight[...])
        assert resumed[1:] == whole[1:]
        assert later == reports[done // 3 :]
        assert len(again.offers) == len(log.offers) - done
    assert_trains_as_by_hand(job(checkpoints=EveryOffer(log.offers[-1]), seed=1))


def test_maps_of_one_file_share_a_copy_and_its_slices_do_not(tmp_path):
    np.save(tmp_path / "X.npy", X)
    first, second = (np.load(tmp_path / "X.npy", mmap_mode="r") for _ in range(2))
    assert identity(first[10:20]) == identity(second[10:20])
    assert identity(first[10:20]) != identity(first[20:30])
    assert identity(first[[1, 2]]) != identity(first[:2])


@pytest.mark.parametrize("mistake", [{"optimizer": optax.adam}, {"precision": "half"}])
def test_mistakes_are_named(mistake):
    with pytest.raises(CbmError, match=f"{next(iter(mistake))} must be"):
        train([job(**mistake)], "")
