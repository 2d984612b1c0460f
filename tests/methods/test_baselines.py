"""Each baseline's own mechanism, and the comparison of them all."""

import csv
import itertools
import json

import numpy as np
import pytest
from helpers import trial_of
from planted_scenes import TRAIN, plant_scenes
from scipy.spatial.distance import mahalanobis
from scipy.special import softmax
from sklearn.covariance import oas
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import cbm_jax
from cbm_jax.analyses.comparison import plots, tables
from cbm_jax.io.store.importing import import_arrays
from cbm_jax.methods import METHODS, labo, lf_cbm, lm4cv
from cbm_jax.metrics import decisions


def fit(splits, method, nec=(3,), **settings):
    return cbm_jax.fit(splits.train, method, nec=nec, **settings)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def test_the_cubed_cosine_is_its_formula_and_ignores_padding():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 30, 4)) * [[[1e-7]], [[1]]] + [[[0]], [[5]]]
    x, y = ((m[:20] - m[:20].mean(axis=0)) ** 3 for m in (a, b))
    found = lf_cbm.cubed_cosine(np.float32(a), np.float32(b), np.float32(np.arange(30) < 20))
    np.testing.assert_allclose(found, (unit(x.T) * unit(y.T)).sum(axis=1), atol=1e-3)


def test_a_batch_of_padding_has_a_finite_fit():
    assert np.isfinite(lf_cbm.cubed_cosine(np.eye(3), np.eye(3), np.zeros(3))).all()


def test_lf_cbm_recovers_a_planted_projection_and_filters_the_rest(scenes):
    """The backbone is blind to trait 0, and no image is like the text of trait 1."""
    rng, cosines = np.random.default_rng(0), unit(scenes.features) @ scenes.texts.T
    mixing = np.linalg.qr(rng.normal(size=(17, 17)))[0]
    own = scenes.texts.copy()
    own[0], own[1] = (
        unit(unit(rng.normal(size=40)) + unit(scenes.features.mean(0))),
        -unit(scenes.features.mean(0)),
    )
    features = np.float32(cosines[:, 1:] @ mixing)
    data = scenes.splits(texts=own, features=features)
    with pytest.warns(cbm_jax.CbmWarning) as caught:
        model = fit(data, "lf-cbm", activation_cutoff=0.1, fit_cutoff=0.8, epochs=300)
    assert "activation filter dropped 1 of 18" in str(caught[0].message)
    assert model.provenance.training["dropped_concepts"] == ["trait 1", "trait 0"]
    scores = model.concept_scores(features[TRAIN:])
    assert (
        min(np.corrcoef(s, c)[0, 1] for s, c in zip(scores.T, cosines[TRAIN:, 2:].T, strict=True))
        > 0.97
    )
    with pytest.raises(cbm_jax.CbmError, match=r"drops every concept.*activation_cutoff"):
        fit(data, "lf-cbm", activation_cutoff=0.99)


@pytest.mark.parametrize("seed", range(5))
def test_labos_selection_is_greedy_and_near_the_best_by_brute_force(seed):
    rng = np.random.default_rng(seed)
    vectors, merit = unit(rng.normal(size=(9, 4))), 0.5 * rng.random(9)
    similarity = vectors @ vectors.T

    def value(chosen):
        return merit[list(chosen)].sum() + (similarity[list(chosen)].max(axis=0) + 1).sum()

    chosen = labo.select(merit, similarity, 4)
    for step in range(4):
        rest = set(range(9)) - set(chosen[:step])
        assert chosen[step] == max(rest, key=lambda c: value([*chosen[:step], c]))
    assert value(chosen) > 0.9 * max(map(value, itertools.combinations(range(9), 4)))


def test_discriminability_ranks_concepts_when_similarities_are_negative():
    affinity = np.array(
        [[3.0, -1, -1], [-1, 3, -1], [-1, -1, 3], [1, 1, -1], [-1, 1, 1], [1, -1, 1], [0, 0, 0]]
    )
    merit = labo.discriminability(affinity)
    assert merit[0] == pytest.approx(np.log(3) * 4 / 27)
    assert merit[0] > merit[3] > merit[6] == pytest.approx(0)


def test_labo_keeps_telling_concepts_and_its_head_is_a_softmax(scenes):
    """Each class lists two traits that it shows, and two texts that tell nothing."""
    idle = np.linalg.svd(np.vstack([scenes.features[scenes.y == c].mean(0) for c in range(6)]))[2][
        -12:
    ]
    lists = [[18 + 2 * c, 3 * c + 1, 19 + 2 * c, 3 * c + 2] for c in range(6)]
    data = scenes.splits(
        concepts=[f"trait {k}" for k in range(18)] + [f"idle {k}" for k in range(12)],
        texts=np.vstack([scenes.texts, idle]),
        class_attributes=[np.isin(np.arange(30), listed) for listed in lists],
        concept_labels=None,
    )
    model = fit(data, "labo", fraction=0.5, coverage=0.1, epochs=100)
    assert sorted(model.concepts) == sorted(f"trait {k}" for k in range(18) if k % 3)
    module = model.module("dense")
    weight = np.asarray(module.head.weight[...] * model.arrays.scoring.inverse_std)
    shares = weight / model.provenance.training["logit_scale"]
    np.testing.assert_allclose(shares, softmax(np.log(shares), axis=1), atol=1e-5)
    np.testing.assert_array_equal(shares.argmax(axis=1) // 2, np.arange(6))
    X, chosen = scenes.features[TRAIN:], [int(name.split()[1]) for name in model.concepts]
    peer = X @ scenes.texts[chosen].T @ weight.T
    np.testing.assert_allclose(model.logits(X, "dense"), peer, atol=1e-2)
    assert (peer.argmax(axis=1) == scenes.y[TRAIN:]).mean() > 0.6


def test_a_singular_pool_is_shrunk_as_scikit_learn_does():
    pool = np.random.default_rng(0).normal(size=(60, 20)) * np.arange(1, 21)
    np.testing.assert_allclose(lm4cv.pool_covariance(pool[:12]), oas(pool[:12])[0])
    np.testing.assert_allclose(lm4cv.pool_covariance(pool), np.cov(pool.T, bias=True))
    assert lm4cv.nearest_unused(np.array([[1, 0.2, 0], [1, 0, 0.1]]), np.eye(3)) == [0, 2]


def test_lm4cv_recovers_a_planted_dictionary(scenes):
    """Two of nine traits decide the class. An atom's sign is free, so each has its opposite."""
    rng, texts = np.random.default_rng(0), np.vstack([np.eye(40)[:9], -np.eye(40)[:9]])
    angle = 2 * np.pi * scenes.y / 6
    features = rng.normal(size=(len(angle), 40))
    features[:, [4, 7]] = (
        3 * np.column_stack([np.cos(angle), np.sin(angle)]) + 0.3 * features[:, [4, 7]]
    )
    data = scenes.splits(texts=texts, embeddings=features)
    with pytest.warns(cbm_jax.NecWarning, match="NEC 30 cannot be reached"):
        model = fit(data, "lm4cv", nec=(4, 8, 30))
    chosen = model.provenance.training["dictionaries"]["4"]["concepts"]
    assert {4, 7} <= {int(name.split()[1]) % 9 for name in chosen}
    assert [head.nec for head in model.heads.values()] == [4, 8]
    assert np.count_nonzero(model.heads[4].weight.any(axis=0)) == 4
    assert (model.logits(features[TRAIN:], 4).argmax(axis=1) == scenes.y[TRAIN:]).mean() > 0.95


def test_the_mahalanobis_term_is_the_gap_to_the_pools_own_mean_distance(scenes):
    pool = unit(np.random.default_rng(0).normal(size=(90, 40)) * np.arange(1, 41))
    job, _ = lm4cv._jobs(trial_of(scenes.splits(), "lm4cv", mahalanobis=3), pool, [2, 5])
    inverse = np.linalg.inv(np.cov(pool.T))

    def distance(points):
        return np.mean([mahalanobis(p, pool.mean(axis=0), inverse) ** 2 for p in points])

    gap = abs(distance(unit(job.model.atoms.get_value()[:2])) / distance(pool) - 1)
    loss = job.loss(
        job.model, job.validation.read(np.arange(4)), np.full(4, 0.25), job.constants, None
    )
    assert loss == pytest.approx(np.log(6) + 3 * gap, rel=1e-3)


def test_the_dense_probe_is_scikit_learns_logistic_regression(planted_data, planted):
    model, (train, _) = fit(planted_data, "probe"), planted_data.for_training()
    X, lam = train.features, model.provenance.training["dense"]["lam"]
    peer = LogisticRegression(C=1 / (lam * len(X)), tol=1e-8, max_iter=2000)
    peer.fit((X - X.mean(axis=0)) / X.std(axis=0), train.labels)
    chances = peer.predict_proba((planted["X_test"] - X.mean(axis=0)) / X.std(axis=0))
    np.testing.assert_allclose(
        softmax(model.logits(planted["X_test"], "dense"), 1), chances, atol=0.05
    )
    assert model.heads[3].nec == 3


def test_missing_labels_are_masked_and_not_taken_as_absent(scenes):
    """Four in five labels are missing. Read as absent, they would leave a fifth of each rate."""
    hidden = np.random.default_rng(0).random(scenes.present.shape) < 0.8
    data = scenes.splits(concept_labels=np.where(hidden, np.nan, scenes.present))
    model = fit(data, "supervised", epochs=60, learning_rate=0.005)
    probabilities, truth = model.concept_probabilities(data.test), scenes.present[TRAIN:]
    assert roc_auc_score(truth, probabilities) > 0.85
    assert probabilities.mean() == pytest.approx(truth.mean(), rel=0.2)
    known = ~hidden[TRAIN:, 0]
    assert cbm_jax.evaluate(model, data.test).by_concept["test_auc"][0] == pytest.approx(
        roc_auc_score(truth[known, 0], probabilities[known, 0]), abs=1e-6
    )


def test_the_studies_of_decisions_by_hand():
    weight = np.array([[5, -4, 3, 2, 1, 0.5, 0], [0, 0, 0, 0, 0, 0, 1.0]])
    np.testing.assert_array_equal(decisions.keep_largest(weight)[0], [5, -4, 3, 2, 1, 0, 0])
    scores = np.array([[1, -1, 1, 1, -0.1, -1, -9], [1, 1, 1, 1, 1, 1, -2.0]])
    assert decisions.negated_reasons(scores, weight) == (2 + 1, 5 + 1)
    assert decisions.contributing_concepts(scores, weight).tolist() == [4, 1]


def test_compare_gives_each_methods_own_figures_and_resumes(cbm, scenes, tmp_path):
    rows = {"cdm.train.epochs": 5, "labo.train.epochs": 5}
    options = [
        "--store",
        scenes.path,
        "--nec",
        "2,5",
        *(f"--set=compare.rows.{k}={v}" for k, v in rows.items()),
    ]
    call = ["compare", *options, "--seeds", "0,1", "--out", tmp_path, "--methods", "probe,labo,cdm"]
    shown = cbm(*call).out
    cbm("run", *options[:4], "--method", "probe", "--seed", 1, "--out", tmp_path / "run")
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    with (tmp_path / "runs.csv").open() as file:
        first, second, *_ = csv.DictReader(file)
    for key in ("anec_avg", "accuracy_dense", "top5_changed", "not_reasons"):
        assert float(second[key]) == metrics[key]
    pair = [100 * float(row["anec_5"]) for row in (first, second)]
    cell = f"{np.mean(pair):.2f} ± {np.std(pair, ddof=1):.2f}"
    assert cell in shown
    assert f"| probe | {cell} |" in (tmp_path / "comparison.md").read_text()
    assert "cdm & high & " in (tmp_path / "comparison.tex").read_text()
    again = cbm(*call)
    assert (again.out, again.err.count("of which 2 are done")) == (shown, 3)
    assert "vlg-cbm: " in cbm(*call[:-1], "probe,vlg-cbm", status=2).err


def test_compare_leaves_out_what_the_store_cannot_serve(cbm, tmp_path, planted):
    import_arrays(tmp_path / "store", {k: v for k, v in planted.items() if k[0] != "C"})
    outcome = cbm("compare", "--out", tmp_path, "--nec", 2, "--seeds", 0, "--set=head.refit=true")
    assert outcome.err.count("Left out") == len(METHODS) - 2
    assert "one seed" in outcome.out
    assert "probe (refit: not ANEC)" in outcome.out


def test_names_stay_text_in_every_table(tmp_path):
    name = r"[b]<script>$x$|50%_\ &"
    row = {
        "name": name,
        "features": "f",
        "runs": 1,
        "levels": "",
        "anec_5": 0.5,
        "anec_avg": None,
        "anec_5_std": None,
    }
    latex = r"{[}b]\textless{}script\textgreater{}\$x\$\textbar{}50\%\_\textbackslash{} \& & 50.00"
    table = cbm_jax.Comparison(summary=[row], runs=[])
    assert latex in tables.as_latex(table)
    markdown = tables.as_markdown(table)
    assert r"| \[b\]\<script\>\$x\$\|50%\_\\ \& | 50.00 | not reached |" in markdown
    table.summary[0]["name"] = r"$\nonsense$"
    plots.plot_comparison(table, tmp_path / "plot.svg")
    assert r"$\nonsense$" in (tmp_path / "plot.svg").read_text()


def test_a_shifted_store_is_matched_by_class_name(cbm, tmp_path, planted_store, planted):
    cbm(
        "train",
        "--store",
        planted_store,
        "--out",
        tmp_path / "run",
        "--method",
        "probe",
        "--nec",
        5,
    )
    some = planted["y_test"] >= 2
    X, names = (
        planted["X_test"][some] + 0.3,
        np.array(["ant", "bee", "cat", "dog"])[planted["y_test"][some]],
    )
    import_arrays(tmp_path / "shifted", {"X_train": X, "y_train": np.strings.upper(names)})
    cbm("evaluate", tmp_path / "run", "--shifted", tmp_path / "shifted", "--all-rows")
    assert (
        "On 20 test images"
        in cbm("evaluate", tmp_path / "run", "--shifted", tmp_path / "shifted").out
    )
    whole, _ = json.loads((tmp_path / "run" / "shifted.json").read_text())
    assert whole["accuracy"] == (cbm_jax.load(tmp_path / "run").predict(X) == names).mean()
    other = plant_scenes(tmp_path / "other").path
    assert "kind 0" in cbm("evaluate", tmp_path / "run", "--shifted", other, status=2).err
