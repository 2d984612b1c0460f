"""Heads at an exact NEC, their variants, and ANEC."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import blobs, judge
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression

import cbm_jax as cbm
from cbm_jax.data.table import Table
from cbm_jax.solver.path import ridge_path
from cbm_jax.solver.problem import Problem
from cbm_jax.solver.pruning import prune_head
from cbm_jax.solver.training_set import Options

X, Y = blobs(rows=1500, concepts=80, classes=12, signal=0.25)


def test_each_head_is_the_largest_weights_of_a_solution_just_above_its_target():
    heads = cbm.fit_at_nec(X, Y)
    assert list(heads) == [5, 10, 15, 20, 25, 30]
    sources = cbm.elastic_net_path(X, Y, [head.lam for head in heads.values()], tol=1e-3)
    for (nec, head), source in zip(heads.items(), sources, strict=True):
        assert np.count_nonzero(head.weight) == nec * 12
        assert nec <= head.source_nec <= 1.05 * nec
        assert head.converged
        assert judge(X, Y, source).kkt <= 1e-3
        # The tolerance leaves open the weights that are about to enter or leave.
        sparser, denser = cbm.elastic_net_path(X, Y, [1.02 * head.lam, head.lam / 1.02], tol=1e-3)
        assert sparser.nec <= head.source_nec <= denser.nec
        kept = head.weight != 0
        np.testing.assert_allclose(head.weight[kept], source.weight[kept], atol=0.01)
        assert abs(source.weight[~kept]).max() <= abs(source.weight[kept]).min() + 0.01


@pytest.mark.parametrize("targets", [[2], [1, 2, 3], [3, 5]])
def test_a_head_with_few_weights_is_the_one_just_before_another_enters(targets):
    X, y = load_wine(return_X_y=True)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    peer = LogisticRegression(solver="saga", l1_ratio=0.99, tol=1e-6, max_iter=5000)
    for nec, head in cbm.fit_at_nec(X, y, targets, tol=1e-3).items():
        here, beyond = (
            np.count_nonzero(peer.set_params(C=1 / (lam * len(y))).fit(X, y).coef_)
            for lam in (1.002 * head.lam, head.lam / 1.05)
        )
        assert here == 3 * nec < beyond


def test_the_papers_protocol_prunes_the_first_of_its_authors_solutions_to_reach_the_target():
    grid = np.geomspace(0.1, 0.1 / 2**15, 150) / 0.99
    path = cbm.elastic_net_path(X, Y, [*grid[1:30] * grid[0] / grid[30], *grid[:100]])
    for nec, head in cbm.fit_at_nec(X, Y, (5, 20), protocol="paper").items():
        source = next(solution for solution in path if solution.nec >= nec)
        assert (head.lam, head.source_nec) == pytest.approx((source.lam, source.nec), rel=1e-5)
        kept = head.weight != 0
        assert kept.sum() == nec * 12
        np.testing.assert_allclose(head.weight[kept], source.weight[kept], atol=1e-4)
        assert abs(source.weight[~kept]).max() <= abs(head.weight[kept]).min() + 1e-4


def test_equal_weights_are_pruned_to_the_exact_count():
    problem = Problem.of(X, Y, Options())
    tied = problem.null.params._replace(weight=np.ones((12, 80), np.float32))
    head = prune_head(problem, problem.null._replace(params=tied), 5)
    assert np.count_nonzero(head.weight) == 60


@pytest.mark.parametrize(
    "data", [(np.tile(X[:, :20], 4), Y), blobs(classes=2)], ids=["twins", "two"]
)
def test_counts_that_jump_in_ties_are_still_exact(data):
    heads = cbm.fit_at_nec(*data, (1, 3, 7))
    assert [head.nec for head in heads.values()] == [1, 3, 7]
    assert all(head.converged for head in heads.values())


def test_pruning_uncentred_data_keeps_the_mean_logits():
    (head,) = cbm.fit_at_nec(X + 2, Y, 5, protocol="paper").values()
    (source,) = cbm.elastic_net_path(X + 2, Y, [head.lam], tol=3e-3)
    assert head.source_nec > 5
    means = [h.logits(X + 2).mean(axis=0) for h in (head, source)]
    np.testing.assert_allclose(*(mean - mean.mean() for mean in means), atol=2e-3)


def test_too_few_concepts_is_reported():
    with pytest.warns(cbm.NecWarning, match="NEC 10, 15 cannot .* only 8 concepts"):
        assert list(cbm.fit_at_nec(X[:, :8], Y, (5, 10, 15))) == [5]


def separable():
    X, y = blobs(signal=0.1)
    X[:, :5] = 3 * np.eye(5)[y] + 0.05 * X[:, :5]
    return X, y


def test_separable_data_is_reported():
    with pytest.warns(cbm.NecWarning, match="NEC 25, 30 cannot .* separable"):
        result = cbm.anec(*separable(), *separable(), nec=(1, 25, 30))
    assert list(result.accuracy) == list(result.heads) == [1]
    assert result.average is None


def test_the_papers_protocol_scores_its_authors_last_solution_for_a_nec_out_of_reach():
    X, y = separable()
    with pytest.warns(cbm.NecWarning, match="NEC 25, 30 cannot .* scored instead"):
        result = cbm.anec(X, y, X, y, nec=(1, 25, 30), protocol="paper")
    last = result.heads[30]
    assert last.lam == pytest.approx(0.1 / 0.99 / 2**15)
    assert last.nec == last.source_nec == result.heads[25].nec == 1  # the planted concepts
    assert judge((X - result.mean) / result.std, y, last).kkt <= 0.01
    assert result.average == pytest.approx(np.mean(list(result.accuracy.values())))


def test_the_papers_protocol_goes_on_below_the_default_path():
    X, y = blobs(signal=1)
    end = cbm.elastic_net_path(X, y)[-1]
    target = int(end.nec) + 2
    head = cbm.fit_at_nec(X, y, target, protocol="paper")[target]
    assert head.nec == target
    assert head.lam < end.lam


@pytest.mark.parametrize("nec", [0, -5, 2.5, (), "5", [5, None]])
def test_bad_targets_are_refused(nec):
    with pytest.raises(cbm.CbmError, match="whole numbers"):
        cbm.fit_at_nec(X, Y, nec)


def test_a_refit_is_optimal_on_the_pruned_support():
    pruned, refit = (cbm.fit_at_nec(X, Y, 5, refit=refit)[5] for refit in (False, True))
    np.testing.assert_array_equal(refit.weight != 0, pruned.weight != 0)
    assert judge(X, Y, refit, refit=True).kkt <= 0.01
    assert judge(X, Y, refit, refit=True).objective < judge(X, Y, pruned, refit=True).objective
    assert (pruned.variant, refit.variant) == ((), ("refit",))


@pytest.mark.parametrize("nonnegative", [False, True])
def test_a_budget_for_each_class_leaves_none_without_concepts(nonnegative):
    X, y = blobs(shares=[0.45, 0.45, 0.04, 0.03, 0.03])
    plain = cbm.fit_at_nec(X, y, 3, nonnegative=nonnegative)[3]
    fair = cbm.fit_at_nec(X, y, 3, per_class=True, nonnegative=nonnegative)[3]
    assert np.count_nonzero(plain.weight, axis=1).min() == 0
    assert np.count_nonzero(fair.weight, axis=1).tolist() == [3] * 5
    assert judge(X, y, fair, refit=True).kkt <= 0.01
    assert "per_class" in fair.variant
    assert fair.weight.min() == 0 or not nonnegative


def test_anec_standardises_on_the_training_rows_alone():
    raw = X * np.geomspace(0.01, 100, 80) + 40
    raw[:, 0] = 3
    names = np.array(list("abcdefghijkl"))[Y]
    result = cbm.anec(raw[:1000], names[:1000], raw[1000:], names[1000:], nec=(5, 10))
    np.testing.assert_allclose(result.mean, raw[:1000].mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(result.std[1:], raw[:1000, 1:].std(axis=0), rtol=1e-3)
    test = (raw[1000:] - result.mean) / result.std
    for nec, head in result.heads.items():
        by_hand = head.classes[(test @ head.weight.T + head.bias).argmax(axis=1)]
        assert result.accuracy[nec] == pytest.approx((by_hand == names[1000:]).mean(), abs=0.003)
    assert result.average == pytest.approx((result.accuracy[5] + result.accuracy[10]) / 2)
    assert result.accuracy[5] > 2 / 12


def test_anec_checks_the_test_split_before_it_solves():
    with pytest.raises(cbm.CbmError, match="X_train has 80 columns, and X_test has 79"):
        cbm.anec(X, Y, X[:, 1:], Y)
    with pytest.raises(cbm.CbmError, match=r"X_test\[0, 0\] is inf"):
        cbm.anec(X, Y, X + np.inf, Y)
    with pytest.raises(cbm.CbmError, match="none is in both"):
        cbm.anec(X, Y, X, Y.astype(str))
    with pytest.warns(cbm.CbmWarning, match="no row of 12"):
        cbm.anec(X, Y, X, Y + 1, nec=5)


def test_a_head_refuses_rows_that_it_cannot_score():
    head = cbm.fit_at_nec(X, Y, 5)[5]
    with pytest.raises(cbm.CbmError, match="fitted on 80"):
        head.predict(X[:, :5])
    with pytest.raises(cbm.CbmError, match="is nan"):
        head.logits(X * np.nan)


@pytest.mark.parametrize("path", ["cpu", "accelerator"])
def test_the_probes_solver_agrees_with_scikit_learn(monkeypatch, path):
    monkeypatch.setenv("CBM_JAX_SOLVER", path)
    *_, head = ridge_path(Table.of(X), Y, [0.1, 0.01])
    peer = LogisticRegression(C=1 / (0.01 * len(X)), tol=1e-8, max_iter=5000).fit(X, Y)
    exact = replace(head, weight=peer.coef_, bias=peer.intercept_)
    assert judge(X, Y, head).objective == pytest.approx(judge(X, Y, exact).objective, abs=1e-3)
    assert head.converged


def test_standardising_is_exact_when_the_first_row_is_an_outlier():
    column = np.zeros((50_000, 2), np.float32)
    column[::1000, 0], column[0, 1] = 7.3, 100.1
    np.testing.assert_allclose(Table.of(column).moments.std, column.astype(float).std(axis=0), 1e-5)


def test_a_small_l1_share_still_finds_the_true_nec():
    X, y = blobs()
    head = cbm.fit_at_nec(X, y, 5, l1_ratio=0.02)[5]
    (exact,) = cbm.elastic_net_path(X, y, [head.lam], l1_ratio=0.02, tol=1e-3)
    assert exact.nec == pytest.approx(5, abs=0.4)


def test_an_unreached_target_is_put_down_to_its_real_cause():
    X, y = blobs()
    with pytest.warns(cbm.NecWarning, match="all that 40 concepts allow"):
        cbm.fit_at_nec(X, y, 39)
    with pytest.warns(cbm.NecWarning, match="Standardise"):
        cbm.fit_at_nec(X * np.where(np.arange(40) == 0, 1e4, 1), y, 10)
