"""The random-CBL error against closed forms and direct least squares, and `cbm theory`."""

import json

import jax
import numpy as np
import pytest
from helpers import SHARED, needs_shared, trial_of
from PIL import Image

from cbm_jax import CbmError, CbmWarning, anec, load_data, theory
from cbm_jax.analyses.baselines import dense_probe
from cbm_jax.analyses.random_cbl import linear_probe

D, KS = 24, [0, 1, 6, 12, 20]


def rotated(variances, seed=0):
    vectors = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(variances),) * 2))[0]
    return vectors * variances @ vectors.T


def weights(*shape):
    return np.random.default_rng(1).normal(size=shape)


def assert_agrees(result, expected, spread=0.0):
    allowed = 4 * np.hypot(result.standard_error, spread) + 1e-5 * np.asarray(expected)
    assert (abs(result.simulated - expected) <= allowed).all()


@pytest.mark.parametrize("variances", [theory.power_law(D), theory.spiked(D, 3, 20)])
def test_the_bound_holds_and_the_prediction_is_near(variances):
    w = weights(3, D)
    result = theory.random_cbl_error(rotated(variances), w, KS, draws=400)
    bound = variances.max() * (1 - np.array(KS) / D) * np.sum(w**2)
    np.testing.assert_allclose(result.bound, bound)
    assert (result.simulated + 4 * result.standard_error < result.bound).all()
    np.testing.assert_allclose(result.predicted, result.simulated, rtol=0.08)


def test_isotropic_features_meet_the_bound_with_a_beta_distributed_error():
    w, k = weights(D), np.array(KS)
    result = theory.random_cbl_error(3 * np.eye(D), w, KS, draws=2000)
    np.testing.assert_allclose(result.predicted, result.bound)
    assert_agrees(result, result.bound)
    deviation = 3 * w @ w * np.sqrt(2 * k * (D - k) / (D**2 * (D + 2)))
    np.testing.assert_allclose(result.standard_error, deviation / 2000**0.5, rtol=0.15, atol=1e-5)


def test_the_error_is_zero_from_d_and_ks_keep_their_order():
    result = theory.random_cbl_error(rotated(theory.power_law(D)), weights(D), [99, D - 1, D])
    for values in (result.simulated, result.standard_error, result.predicted, result.bound):
        assert (values > 0).tolist() == [False, True, False]
        assert values[0] == values[2] == 0


@pytest.mark.parametrize(("rank", "outputs"), [(D, 3), (15, 3), (15, 40)])
def test_it_agrees_with_least_squares_on_sampled_data(rank, outputs):
    rng = np.random.default_rng(2)
    Z = 5 + rng.exponential(size=(150, rank)) / np.arange(1, rank + 1) @ rng.normal(size=(rank, D))
    w = weights(outputs, D)
    logits, direct = Z @ w.T + 7, np.zeros((400, len(KS)))
    for draw, i in np.ndindex(direct.shape):
        concepts = np.column_stack([Z @ rng.normal(size=(D, KS[i])), np.ones(len(Z))])
        residual = logits - concepts @ np.linalg.lstsq(concepts, logits)[0]
        direct[draw, i] = np.square(residual).sum() / len(Z)
    result = theory.random_cbl_error(theory.feature_covariance(Z), w, KS, draws=400)
    assert result.rank == rank
    assert_agrees(result, direct.mean(axis=0).round(12), direct.std(axis=0) / 20)


@pytest.mark.parametrize("exponent", [1, 12])
def test_float32_draws_match_float64_on_steep_spectra(exponent):
    variances, w, ks = theory.power_law(64, exponent), weights(2, 64), [1, 30, 60]
    exact = np.zeros(3)
    for draw, (i, k) in ((draw, pair) for draw in range(2) for pair in enumerate(ks)):
        layer = jax.random.normal(jax.random.fold_in(jax.random.key(5), draw), (60, 64))
        q = np.linalg.qr((np.asarray(layer, float)[:k] * variances**0.5).T, mode="complete")[0]
        exact[i] += np.square(w * variances**0.5 @ q[:, k:]).sum() / 2
    result = theory.random_cbl_error(variances[::-1], w[:, ::-1], ks, draws=2, seed=5)
    np.testing.assert_allclose(result.simulated, exact, rtol=1e-3)
    assert not jax.config.jax_enable_x64


def test_outputs_add_up_on_the_same_draws_at_any_scale():
    covariance, w = rotated(theory.power_law(D)), weights(3, D)
    whole = theory.random_cbl_error(1e60 * covariance, 1e-50 * w, KS, draws=400)
    parts = [theory.random_cbl_error(1e60 * covariance, row, [6], draws=400) for row in w]
    for name in ("simulated", "predicted", "bound"):
        total = 1e-100 * sum(getattr(part, name)[0] for part in parts)
        assert getattr(whole, name)[2] == pytest.approx(total, rel=1e-4, abs=0)


def test_a_classifier_that_never_varies_has_no_error():
    for covariance in (np.zeros((3, 3)), np.diag([1.0, 2.0, 0.0])):
        result = theory.random_cbl_error(covariance, [0, 0, 1], [0, 1])
        assert result.simulated.tolist() == result.predicted.tolist() == [0, 0]


def test_rounding_of_a_singular_matrix_is_accepted_and_lost_variance_is_announced():
    covariance = rotated(np.repeat([1.0, 0.0], D // 2)).astype(np.float32)
    result = theory.random_cbl_error(covariance, weights(D), [D // 2])
    assert result.simulated[0] < 1e-3 * result.variance
    with pytest.warns(CbmWarning, match="50.00% of the outputs' variance is left out"):
        theory.random_cbl_error(np.diag([1e20, 1]), [1e-10, 1], 1)


def test_concepts_needed_is_the_least_k_within_the_error():
    assert theory.concepts_needed(theory.isotropic(100), weights(100), 0.255) == 75
    covariance, w = rotated(theory.power_law(D, 2)), weights(3, D)
    k = theory.concepts_needed(covariance, w, 0.1)
    result = theory.random_cbl_error(covariance, w, [k - 1, k])
    assert result.predicted[0] > 0.1 * result.variance >= result.predicted[1]
    assert [theory.concepts_needed([1, 0, 2], [1, 1, 1], error) for error in (0, 1)] == [2, 0]


def test_feature_covariance_survives_a_large_mean():
    X = (1e4 + weights(300, 5)).astype(np.float32)
    expected = np.cov(X.astype(float).T, ddof=0)
    np.testing.assert_allclose(theory.feature_covariance(X), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"covariance": np.ones((5, 2))}, "must be square"),
        ({"covariance": [[1, 0.5], [0, 1]]}, "symmetric"),
        ({"covariance": [[1, 2], [2, 1]]}, "semidefinite"),
        ({"covariance": [1, -1]}, "negative"),
        ({"covariance": [[1, 0], [0, np.nan]]}, r"covariance\[1, 1\] is nan"),
        ({"covariance": ["a", "b"]}, "real numbers"),
        ({"w": np.ones((2, 3))}, "Transpose"),
        ({"w": 1.0}, "vector or a matrix"),
        ({"ks": []}, "empty"),
        ({"ks": [1.5]}, "whole number"),
        ({"ks": -1}, "whole number"),
        ({"draws": 1}, "draws"),
        ({"seed": 2**32}, "seed"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(CbmError, match=message):
        theory.random_cbl_error(**{"covariance": np.eye(2), "w": [1, 1], "ks": [1]} | change)


@needs_shared
def test_the_prediction_is_within_two_percent_on_cifar100():
    with np.load(SHARED / "data" / "cifar100" / "train.npz") as data:
        X, y = data["features"], data["labels"]
    covariance = theory.feature_covariance(X)
    means = np.array([X[y == label].mean(axis=0, dtype=float) for label in range(100)])
    w = np.linalg.solve(covariance, (means - means.mean(axis=0)).T).T
    result = theory.random_cbl_error(covariance, w, range(5, 501), draws=30)
    np.testing.assert_allclose(result.predicted, result.simulated, rtol=0.02)


def test_command_on_a_spectrum_writes_a_table_a_plot_and_json(cbm, tmp_path):
    args = ("theory", "--spectrum", "isotropic:24", "--error", 0.26, "--out", tmp_path)
    assert ["12", "50.00%", "50.00%"] in [
        cells[:1] + cells[3:] for cells in map(str.split, cbm(*args, "--ks", 12).out.splitlines())
    ]
    [needed] = json.loads((tmp_path / "theory.json").read_text())["needed"]
    assert needed["k"] == needed["k_by_bound"] == 18
    assert needed["simulated"] == pytest.approx(0.25, abs=4 * needed["standard_error"])
    assert Image.open(tmp_path / "error.png").width > 600
    assert "--overwrite" in cbm(*args, status=2).err
    cbm(*args, "--ks", 30, "--overwrite")


def test_command_on_a_matrix_matches_the_library(cbm, tmp_path):
    covariance, w, file = rotated(theory.spiked(D)), weights(3, D), tmp_path / "model.npz"
    np.savez(file, sigma=covariance, w=w)
    args = ("theory", "--covariance", f"{file}:sigma", "--ks", "1,20", "--draws", 400, "--json")
    rows = json.loads(cbm(*args, "--weights", f"{file}:w").out)["errors"]
    expected = theory.random_cbl_error(covariance, w, [1, 20], draws=400)
    np.testing.assert_allclose([row["simulated"] for row in rows], expected.simulated, rtol=1e-4)

    rows = json.loads(cbm(*args).out)["errors"]
    every_direction = theory.random_cbl_error(covariance, np.eye(D) / D**0.5, [1, 20], draws=400)
    assert_agrees(every_direction, *([r[n] for r in rows] for n in ("simulated", "standard_error")))


def test_command_on_features_imitates_their_probe(cbm, planted_store, planted_file, tmp_path):
    data = load_data(planted_store)
    trial = trial_of(data, "probe")
    train, test = trial.train.features, data.test.features
    args = ("--widths", "2,8,40", "--nec", 3, "--out", tmp_path)
    assert "NEC 3" in cbm("theory", planted_store, *args).out
    record = json.loads((tmp_path / "theory.json").read_text())
    probe = dense_probe(trial, data.test)
    assert record["probe"] == {"accuracy": probe.accuracy, "lam": probe.lam}
    logits = linear_probe(trial).logits(train)
    assert record["variance"] == pytest.approx(logits.var(axis=0).sum())

    narrow, middle, wide = record["widths"]
    assert narrow["unreached"] == [3]
    assert narrow["imitation"] < wide["imitation"] == record["probe"]["accuracy"]
    layer = np.random.default_rng(0).standard_normal((8, 16), np.float32).T
    direct = anec(train @ layer, trial.train.labels, test @ layer, data.test.labels, 3)
    assert middle["anec"]["3"] == pytest.approx(direct.accuracy[3], abs=0.01)
    fit = np.linalg.lstsq(np.c_[train @ layer, np.ones(len(train))], logits)[0]
    right = (test @ layer @ fit[:-1] + fit[-1]).argmax(axis=1) == data.test.class_indices
    assert middle["imitation"] == right.mean()
    assert (tmp_path / "accuracy.png").exists()

    from_file = json.loads(
        cbm("theory", planted_file, "--json", "--out", tmp_path, "--overwrite").out
    )
    assert from_file["errors"] == record["errors"]
    assert not (tmp_path / "accuracy.png").exists()
    assert "named 'other'" in cbm("theory", planted_store, "--set=use.features=other", status=2).err
    named = ("--features", f"{planted_file}:X_train", "--labels", f"{planted_file}:y_train")
    assert "16 features of rank 16" in cbm("theory", *named).out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("", "Give one of"),
        ("store --spectrum isotropic:4", "Give one of"),
        ("missing.npz", "missing.npz does not exist"),
        ("--features x.npy", "--labels"),
        ("store --weights w.npy", "Leave out --weights"),
        ("store --nec 5", "--widths"),
        ("store --widths 0", "--widths"),
        ("store --set train.epochs=1", "only head settings"),
        ("--spectrum flat:4", "'power-law'"),
        ("--spectrum spiked", "spiked:D,SPIKES,STRENGTH"),
        ("--spectrum spiked:4", "spikes must be a whole number from 0 to 4"),
        ("--spectrum power-law:4,steep", "exponent"),
        ("--spectrum spiked:4,4,0", "never vary"),
        ("--spectrum isotropic:4 --widths 2", "need features"),
        ("--spectrum isotropic:4 --error 5", "such as 0.05"),
        ("--spectrum isotropic:4 --ks 1,x", "not 'x'"),
    ],
)
def test_command_names_mistakes(cbm, args, message):
    assert message in cbm("theory", *args.split(), status=2).err
