"""Several labels, penalty factors and the grouped penalty: against peers, and in float64."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from helpers import blobs
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score

import cbm_jax as cbm

X, Y = blobs()
RNG = np.random.default_rng(1)
LABELS = (X[:, :6] @ RNG.normal(size=(6, 5)) + RNG.logistic(size=(600, 5)) > 1).astype(float)
PATCHY = np.where(RNG.random(LABELS.shape) < 0.2, RNG.choice([np.nan, -1], LABELS.shape), LABELS)
FACTORS = np.array([0, np.inf, 3, 0.2] + [1] * 36)


def kkt(head, y, factor=1.0, grouped=False):
    """The optimality conditions, written from the objective and apart from the solver."""
    W, logits = head.weight.astype(float), X.astype(float) @ head.weight.T + head.bias
    if y.ndim == 2:
        known = (y == 0) | (y == 1)
        residual = np.where(known, expit(logits) - y, 0) / known.sum(axis=0)
    else:
        residual = (softmax(logits, axis=1) - np.eye(len(W))[y]) / len(X)
    factor = np.broadcast_to(factor, W.shape)
    assert not W[np.isinf(factor)].any()
    finite = np.where(np.isinf(factor), 1e9, factor)
    l1, slope = head.lam * head.l1_ratio * finite, residual.T @ X
    slope += head.lam * (1 - head.l1_ratio) * finite * W
    size = (lambda a: np.linalg.norm(a, axis=0)) if grouped else abs
    used = size(W) > 0
    stationary = size(slope + l1 * W / np.where(used, size(W), 1))
    worst = np.where(used, stationary, size(slope) - l1).max()
    return max(worst, abs(residual.sum(axis=0)).max()) / head.lam


def saga(X, y, lam, l1_ratio=0.99):
    options = {"solver": "saga", "tol": 1e-7, "max_iter": 20_000, "random_state": 0}
    return LogisticRegression(C=1 / (lam * len(X)), l1_ratio=l1_ratio, **options).fit(X, y)


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (PATCHY, {"multilabel": True}),
        (Y, {"penalty_factor": FACTORS}),
        (Y, {"grouped": True}),
    ],
    ids=["several labels", "factors", "grouped"],
)
@pytest.mark.slow
def test_paths_are_certified_on_every_backend(backend, y, options):
    path = cbm.elastic_net_path(X, y, [0.08, 0.02, 0.004], **options)
    assert 0 < path[0].nec < path[1].nec < path[2].nec
    for head in path:
        exact = kkt(head, y, options.get("penalty_factor", 1.0), "grouped" in options)
        assert exact <= 0.01
        assert head.kkt == pytest.approx(exact, abs=1e-3)


def test_the_options_combine():
    options = {"multilabel": True, "grouped": True, "penalty_factor": FACTORS}
    for head in cbm.elastic_net_path(X, PATCHY, [0.1, 0.01], **options):
        assert kkt(head, PATCHY, FACTORS, grouped=True) <= 0.01


def test_each_label_is_a_binary_regression_on_the_rows_where_it_is_known():
    (head,) = cbm.elastic_net_path(X, PATCHY, [0.02], tol=1e-3, multilabel=True)
    for label, weight, chances in zip(PATCHY.T, head.weight, head.predict_proba(X).T, strict=True):
        peer = saga(X[label >= 0].astype(float), label[label >= 0], 0.02)
        np.testing.assert_allclose(weight, peer.coef_[0], atol=2e-3)
        np.testing.assert_allclose(chances, peer.predict_proba(X)[:, 1], atol=2e-3)


def test_under_the_lasso_a_factor_is_a_rescaled_column():
    factors = np.array([np.inf, 3, 0.2] + [1] * 37)
    (head,) = cbm.elastic_net_path(X, Y, [0.02], 1, tol=1e-3, penalty_factor=factors)
    peer = saga(X / factors, Y, 0.02, l1_ratio=1)
    np.testing.assert_allclose(head.predict_proba(X), peer.predict_proba(X / factors), atol=3e-3)


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs Debian's r-cran-glmnet")
def test_the_grouped_penalty_is_glmnets(tmp_path):
    np.savetxt(tmp_path / "data.txt", np.column_stack([Y, X]))
    script = """d <- as.matrix(read.table("data.txt"))
        fit <- glmnet::glmnet(d[, -1], factor(d[, 1]), "multinomial", alpha = 0.9, thresh = 1e-12,
            lambda = c(0.1, 0.03), standardize = FALSE, type.multinomial = "grouped")
        write(sapply(fit$beta, function(b) b[, 2]), "weights.txt", 40)"""
    (tmp_path / "fit.R").write_text(script)
    subprocess.run(["Rscript", "fit.R"], cwd=tmp_path, check=True)
    (head,) = cbm.elastic_net_path(X, Y, [0.03], 0.9, tol=1e-3, grouped=True)
    np.testing.assert_allclose(head.weight, np.loadtxt(tmp_path / "weights.txt"), atol=1e-3)
    assert 3 < head.nec == head.weight.any(axis=0).sum() < 37


def test_each_class_can_be_held_to_its_own_concepts_at_an_exact_nec():
    factors = np.where(np.arange(40) % 5 == np.arange(5)[:, None], 1, np.inf)
    factors[0, 5] = 0
    (head,) = cbm.fit_at_nec(X, Y, 3, penalty_factor=factors).values()
    assert head.nec == 3
    assert head.weight[0, 5] != 0
    assert not head.weight[np.isinf(factors)].any()
    with pytest.warns(cbm.NecWarning, match="only 8 concepts a class are allowed"):
        cbm.fit_at_nec(X, Y, 9, penalty_factor=factors)


def test_grouped_heads_share_their_concepts():
    (head,) = cbm.fit_at_nec(X, Y, 6, grouped=True).values()
    assert head.nec == head.weight.any(axis=0).sum() == 6


def test_anec_of_several_labels_gives_scikit_learns_measures():
    result = cbm.anec(X[:400], LABELS[:400], X[400:], LABELS[400:], nec=3, multilabel=True)
    logits = result.heads[3].logits((X[400:] - result.mean) / result.std)
    assert result.heads[3].nec == 3
    assert result.auroc[3] == pytest.approx(roc_auc_score(LABELS[400:], logits))
    assert result.average_precision[3] == pytest.approx(
        average_precision_score(LABELS[400:], logits)
    )
    assert result.accuracy[3] == pytest.approx(((logits > 0) == LABELS[400:]).mean())
    assert result.auroc[3] > 0.75


def test_data_frames_are_matched_by_name():
    frame = pd.DataFrame(X, columns=[f"c{k}" for k in range(40)])
    turned = frame[frame.columns[::-1]]
    plain, named = (cbm.anec(frame, Y, test, Y, nec=3) for test in (X, turned))
    assert named.accuracy == plain.accuracy
    assert named.heads[3].concepts == tuple(frame.columns)
    (head,) = cbm.elastic_net_path(frame, Y, [0.02], penalty_factor={"c2": np.inf, "c7": 0})
    assert head.weight[:, 7].any()
    assert not head.weight[:, 2].any()
    np.testing.assert_allclose(head.logits(turned), head.logits(X), atol=1e-5)
    with pytest.raises(cbm.CbmError, match="no column 'c39'"):
        head.logits(turned.rename(columns={"c39": "other"}))


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (Y, {"multilabel": True}, "600 rows × labels"),
        (2 * LABELS, {"multilabel": True}, "is 2. A label is from 0 to 1"),
        (2 * LABELS - 1, {"multilabel": True}, "−1 and no 0"),
        (LABELS * [1, 0, 1, 1, 1], {"multilabel": True}, "label 1 is never present"),
        (Y, {"penalty_factor": [1, 2]}, "each of 40 concepts"),
        (Y, {"penalty_factor": -FACTORS}, r"penalty_factor\[1\] is -inf"),
        (Y, {"penalty_factor": 1 + np.eye(5, 40), "grouped": True}, "same for every class"),
    ],
)
def test_bad_input_is_refused(y, options, message):
    with pytest.raises(cbm.CbmError, match=message):
        cbm.elastic_net_path(X, y, **options)
