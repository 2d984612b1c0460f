"""The certificate is of the data as given, whatever its type, offset, scale or tails."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import blobs, judge
from scipy.special import softmax

import cbm_jax as cbm
from cbm_jax.sklearn import SparseClassifier, SparseClassifierCV

X, Y = blobs(rows=200, concepts=10, classes=3)
X = X.astype(float)
STAMPED = X + 1e9 * (np.arange(10) == 2)
beyond_float64 = pytest.mark.filterwarnings("ignore:.*Its weights are right")


def awkward_problem(seed):
    """Columns of any type, offset and scale, and a λ that suits them."""
    rng = np.random.default_rng(seed)
    data, y = blobs(rows=300, concepts=12, classes=4, seed=seed, signal=rng.uniform(0.2, 1.5))
    dtype = [np.float64, np.float32, np.int64, np.float16, np.int32, np.float64][seed % 6]
    smallest, largest, farthest = {"f": (-6, 6, 9), "i": (1, 3, 6)}[np.dtype(dtype).kind]
    if dtype in (np.float32, np.float16):
        smallest, largest, farthest = (-6, 6, 5) if dtype == np.float32 else (-1, 1, 2)
    scale = 10 ** rng.uniform(smallest, largest)
    offsets = 10 ** rng.uniform(0, rng.uniform(0, farthest), 12) * (rng.random(12) < 0.5)
    columns = (data * rng.uniform(0.5, 2, 12) + offsets) * scale
    return columns.astype(dtype), y, scale * 10 ** rng.uniform(-3, -1)


def assert_honest(data, y, head, tol=0.01):
    """Converged heads pass the judge, and no head claims much less than the judge finds."""
    exact = judge(data, y, head).kkt
    assert head.converged == (head.kkt <= tol)
    assert exact <= (tol if head.converged else 3 * head.kkt)


@beyond_float64
def test_any_type_offset_and_scale_is_certified_and_predicted_as_given(backend):
    converged, seeds = 0, range(48 if backend == "native" else 6)
    for seed in seeds:
        data, y, lam = awkward_problem(seed)
        (head,) = cbm.elastic_net_path(data, y, [lam], l1_ratio=1)
        assert_honest(data, y, head)
        converged += head.converged
        exact = data.astype(float)
        (centred,) = cbm.elastic_net_path(exact - exact.mean(axis=0), y, [lam], l1_ratio=1)
        expected = softmax((exact - exact.mean(axis=0)) @ centred.weight.T + centred.bias, axis=1)
        np.testing.assert_allclose(head.predict_proba(data), expected, atol=0.02)
    assert converged >= 0.6 * len(seeds)


def test_the_pure_function_claims_no_more_than_it_has():
    for seed in range(0, 48, 6):
        data, y, lam = awkward_problem(seed)
        head = cbm.elastic_net(data, y, lam, n_classes=4, l1_ratio=1.0)
        assert not head.converged or judge(data, y, head).kkt <= 0.01
    data, y = blobs(rows=300, concepts=12, classes=4)  # the same shape, so the same program
    stamped = data + 1e9 * (np.arange(12) == 2)
    far, near = (cbm.elastic_net(given, y, 0.01, n_classes=4) for given in (stamped, data))
    np.testing.assert_allclose(far.weight, near.weight, atol=5e-3)


@pytest.mark.parametrize("offset", [1e2, 1e4, 1e5])
def test_every_entry_certifies_float64_columns_far_from_zero(offset):
    far = X + offset
    cv = cbm.cv_path(far, Y, [0.1, 0.03, 0.01], measure="error")
    np.testing.assert_allclose(
        cv.mean, cbm.cv_path(X, Y, cv.lambdas, measure="error").mean, atol=0.006
    )
    stable = cbm.stability(far, Y, lam=0.01, resamples=2)
    for head in (*cbm.elastic_net_path(far, Y, [0.01]), cv.best, cv.one_se, stable.head):
        assert head.converged
        assert head.kkt == pytest.approx(judge(far, Y, head).kkt, abs=1e-3)
    refit = cbm.fit_at_nec(far, Y, 3, refit=True)[3]
    assert judge(far, Y, refit, refit=True).kkt <= 0.01


def test_a_time_stamp_changes_no_weight_and_the_warning_says_why_it_is_not_certified():
    (near,) = cbm.elastic_net_path(X, Y, [0.01])
    with pytest.warns(cbm.ConvergenceWarning, match="weights are right.*column 2's mean of 1e"):
        (far,) = cbm.elastic_net_path(STAMPED, Y, [0.01])
    assert near.weight[:, 2].any()
    np.testing.assert_allclose(far.weight, near.weight, atol=5e-3)
    np.testing.assert_allclose(far.predict_proba(STAMPED), near.predict_proba(X), atol=5e-3)


@beyond_float64
@pytest.mark.parametrize(
    "fit",
    [
        lambda X: cbm.fit_at_nec(X, Y, 4)[4],
        lambda X: cbm.cv_path(X, Y, [0.1, 0.01]).best,
        lambda X: SparseClassifier(nec=4).fit(X, Y),
        lambda X: SparseClassifierCV([0.1, 0.01]).fit(X, Y),
    ],
)
def test_predictions_do_not_depend_on_an_offset(fit):
    np.testing.assert_allclose(
        fit(STAMPED).predict_proba(STAMPED), fit(X).predict_proba(X), atol=0.01
    )


@pytest.mark.parametrize(
    "given", [STAMPED, X * np.geomspace(1e-50, 1, 10), (X * 1e6).astype(int) + 10**15]
)
def test_anec_standardises_before_it_rounds(given):
    plain, result = (cbm.anec(x[:120], Y[:120], x[120:], Y[120:], nec=(2, 4)) for x in (X, given))
    assert result.accuracy == plain.accuracy
    np.testing.assert_allclose(result.heads[4].weight, plain.heads[4].weight, atol=1e-3)
    np.testing.assert_allclose(
        (given - result.mean) / result.std, (X - plain.mean) / plain.std, atol=1e-4
    )


def test_a_column_that_varies_only_by_rounding_is_constant():
    ones = softmax(X, axis=1).sum(axis=1, keepdims=True)
    assert ones.std() > 0
    data = np.hstack([ones, X])
    assert not cbm.anec(data, Y, jnp.asarray(data), Y, nec=6).heads[6].weight[:, 0].any()


@pytest.mark.parametrize(("command", "key"), [("anec", "weight_2"), ("path", "weight_best")])
def test_the_commands_do_not_depend_on_an_offset(cbm, tmp_path, command, key):
    weights = []
    for name, data in {"near": X, "far": STAMPED}.items():
        np.savez(tmp_path / f"{name}.npz", X_train=data, y_train=Y, X_test=data, y_test=Y)
        options = ["--nec", 2] if command == "anec" else ["--folds", 2]
        cbm(command, tmp_path / f"{name}.npz", "--out", tmp_path / name, *options)
        weights.append(np.load(tmp_path / name / "heads.npz")[key])
    np.testing.assert_allclose(*weights, atol=1e-3)


def test_a_model_takes_features_that_float32_can_hold_and_refuses_others():
    def fit(features, method="probe"):
        return cbm.fit(cbm.ConceptData(features=features, labels=Y), method, nec=[3])

    assert (fit(X + 1e4).predict(X + 1e4) == fit(X).predict(X)).mean() > 0.99
    for method in ("probe", "random"):
        with pytest.raises(cbm.CbmError, match=r"Column 2 of features varies by .* about 1e\+09"):
            fit(STAMPED, method)
