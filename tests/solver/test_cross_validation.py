"""Cross-validation against separate fits on each fold, and stability on planted truth."""

import numpy as np
import pytest
from helpers import blobs, judge
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, ShuffleSplit

import cbm_jax as cbm
from cbm_jax.sklearn import SparseClassifierCV

X, Y = blobs()
LAMBDAS = np.geomspace(0.1, 0.001, 9)


def by_separate_fits(y, folds, measure, **options):
    scores = []
    for fold in range(folds.max() + 1):
        test = folds == fold
        path = cbm.elastic_net_path(X[~test], y[~test], LAMBDAS, **options)
        scores.append([measure(y[test], head, X[test]) for head in path])
    return np.mean(scores, axis=0), np.std(scores, axis=0, ddof=1) / np.sqrt(len(scores))


def test_the_curve_is_that_of_separate_fits(backend, monkeypatch):
    cv = cbm.cv_path(X, Y, LAMBDAS, folds=3)
    monkeypatch.undo()  # the separate fits need not be compiled for each backend
    assert (np.bincount(3 * Y + cv.folds) == 40).all()
    mean, error = by_separate_fits(Y, cv.folds, lambda y, h, X: log_loss(y, h.predict_proba(X)))
    np.testing.assert_allclose(cv.mean, mean, atol=2e-3)
    np.testing.assert_allclose(cv.standard_error, error, atol=2e-3)
    best = mean.argmin()
    assert 0 < best < 8
    assert cv.best.lam == LAMBDAS[best]
    assert cv.one_se.lam == LAMBDAS[mean <= mean[best] + error[best]].max()
    assert max(judge(X, Y, head).kkt for head in (cv.best, cv.one_se)) <= 0.01


def test_the_error_and_several_labels():
    cv = cbm.cv_path(X, Y, LAMBDAS, folds=3, measure="error")
    mean, _ = by_separate_fits(Y, cv.folds, lambda y, h, X: np.mean(h.predict(X) != y))
    np.testing.assert_allclose(cv.mean, mean, atol=0.006)
    labels, folds = np.eye(5)[Y][:, :3], np.arange(600) // 200
    for name, measure in {
        "log_loss": lambda y, h, X: log_loss(y.ravel(), h.predict_proba(X).ravel()),
        "error": lambda y, h, X: np.mean(h.predict(X) != y),
    }.items():
        cv = cbm.cv_path(X, labels, LAMBDAS, folds=folds, measure=name, multilabel=True)
        mean, _ = by_separate_fits(labels, folds, measure, multilabel=True)
        np.testing.assert_allclose(cv.mean, mean, atol=0.003)


@pytest.mark.slow
def test_several_ratios_each_get_their_own_lambdas():
    both, one = cbm.cv_path(X, Y, l1_ratio=(0.5, 0.99)), cbm.cv_path(X, Y)
    assert both.mean.shape == both.lambdas.shape == (2, 50)
    np.testing.assert_allclose(both.lambdas[0], both.lambdas[1] * 0.99 / 0.5, rtol=1e-6)
    np.testing.assert_allclose(both.mean[1], one.mean, atol=2e-3)
    row, column = np.unravel_index(both.mean.argmin(), (2, 50))
    assert (both.best.l1_ratio, both.best.lam) == ((0.5, 0.99)[row], both.lambdas[row, column])


def test_the_path_goes_on_while_the_loss_falls_or_concepts_await_their_turn():
    rng = np.random.default_rng(0)
    data, causes = rng.normal(size=(600, 8)), np.array([3, *[0.6] * 5, 0.02, 0.02])
    y = data @ causes + rng.logistic(size=600) > 0
    adaptive = {"penalty_factor": causes**-4}
    cv = cbm.cv_path(data, y, **adaptive)
    longest = cbm.cv_path(data, y, cv.lambdas[0] * np.geomspace(1, 1e-6, 40), **adaptive)
    assert cv.mean[:50].min() > 0.44
    assert cv.mean.min() == pytest.approx(longest.mean.min(), abs=1e-3)
    assert cv.best.weight.any(axis=0).tolist() == [True] * 6 + [False] * 2
    np.testing.assert_allclose(np.diff(np.log(cv.lambdas)), -np.log(500) / 49)


def test_groups_keep_copies_of_a_row_out_of_its_own_test():
    copies, y, groups = X[:100].repeat(6, axis=0), Y[:100].repeat(6), np.arange(600) // 6
    leaky, honest = (cbm.cv_path(copies, y, LAMBDAS, groups=g) for g in (None, groups))
    assert (np.ptp(honest.folds.reshape(100, 6), axis=1) == 0).all()
    assert leaky.best.lam == LAMBDAS[-1] < LAMBDAS[5] < honest.best.lam
    estimator = SparseClassifierCV(LAMBDAS, cv=GroupKFold(4)).fit(copies, y, groups)
    assert estimator.lam_ > LAMBDAS[5]


def test_a_rare_class_gets_a_warning_and_stays_in_every_fit():
    y = np.concatenate([[5, 6, 6], Y[3:]])
    with pytest.warns(cbm.CbmWarning, match="class 5, 6 is too rare"):
        cv = cbm.cv_path(X, y, LAMBDAS)
    assert np.isfinite(cv.mean).all()
    assert len(cv.best.classes) == 7
    with pytest.warns(cbm.CbmWarning, match="class 5, 6 lies in one fold"):
        assert cbm.cv_path(X, y, LAMBDAS, folds=np.arange(600) // 200).folds[:4].tolist() == [
            -1,
            -1,
            -1,
            0,
        ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "folds must be 2 or more"),
        ({"folds": [0, 1]}, "600 rows"),
        ({"groups": Y}, "Fewer than two folds"),
        ({"l1_ratio": (0.5, 0)}, "l1_ratio"),
        ({"l1_ratio": ()}, "l1_ratio"),
        ({"measure": "auc"}, "measure must be"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(cbm.CbmError, match=message):
        cbm.cv_path(X, Y, **options)


@pytest.mark.slow
def test_the_estimator_follows_its_rule_and_refuses_overlapping_splits():
    best, sparse = (SparseClassifierCV(rule=rule).fit(X + 3, Y) for rule in ("best", "one_se"))
    assert sparse.nec_ < best.nec_
    expected = cbm.elastic_net_path(X, Y, [best.lam_])[0].predict_proba(X)
    np.testing.assert_allclose(best.predict_proba(X + 3), expected, atol=5e-3)
    with pytest.raises(cbm.CbmError, match="every row once"):
        SparseClassifierCV(cv=ShuffleSplit(3, random_state=0)).fit(X, Y)


def test_twins_share_their_frequency_and_a_firm_reason_keeps_its_own():
    rng = np.random.default_rng(0)
    causes = rng.normal(size=(900, 3))
    y = (2 * causes + rng.gumbel(size=(900, 3))).argmax(axis=1)
    twins = causes[:, :1] + 0.02 * rng.normal(size=(900, 4))
    data = np.column_stack([twins, causes[:, 1:], rng.normal(size=(900, 5))])
    frequency = cbm.stability(data, y, nec=1, l1_ratio=1).frequency
    assert frequency.sum() == pytest.approx(3)
    assert frequency[1, 4] == frequency[2, 5] == 1
    assert frequency[0, :4].sum() == pytest.approx(1)
    assert frequency[0, :4].max() < 0.9
    at_lambda = cbm.stability(data, y, lam=0.1, resamples=4).frequency
    assert at_lambda[1, 4] == 1
    assert not at_lambda[:, 6:].any()
