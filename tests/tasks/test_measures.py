"""The measures of one class and of several labels, against scikit-learn and brute force."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from cbm_jax.tasks import ONE_CLASS, SEVERAL_LABELS, Calibration
from cbm_jax.tasks.one_class import top_accuracy
from cbm_jax.tasks.several_labels import best_thresholds


def measured(logits, y):
    count = logits.shape[1]
    return ONE_CLASS.measure(logits, np.array(y), Calibration.none(count), [*range(count)])


def test_measures_of_one_class_are_scikit_learns():
    rng = np.random.default_rng(0)
    y = rng.choice(8, 300, p=[0.4, 0.2, 0.1, 0.1, 0.1, 0.05, 0.03, 0.02])
    logits = rng.normal(size=(300, 8)) + 1.5 * np.eye(8)[y]
    found, predicted = measured(logits, y), logits.argmax(axis=1)
    assert found.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(y, predicted))
    assert found.macro_f1 == pytest.approx(metrics.f1_score(y, predicted, average="macro"))
    assert top_accuracy(logits, y) == pytest.approx(metrics.top_k_accuracy_score(y, logits, k=5))
    auroc = metrics.roc_auc_score(y, softmax(logits, axis=1), multi_class="ovr")
    assert found.auroc == pytest.approx(auroc)


def test_a_class_that_never_occurs_counts_only_in_f1_and_only_if_predicted():
    found = measured(np.eye(4)[[0, 2, 1, 1]], [0, 0, 1, 1])
    assert found.balanced_accuracy == pytest.approx((0.5 + 1) / 2)
    assert found.macro_f1 == pytest.approx((2 / 3 + 1 + 0) / 3)
    assert measured(np.zeros((3, 2)), [0, 0, 0]).auroc is None
    assert top_accuracy(np.zeros((8, 8)), np.arange(8)) == 5 / 8  # ties earn nothing


@pytest.fixture
def labelled():
    """Logits with ties, and labels of which a fifth are unknown."""
    rng = np.random.default_rng(1)
    targets = (rng.random((200, 3)) < [0.5, 0.1, 0.9]).astype(np.int8)
    logits = (rng.normal(size=(200, 3)) + targets).round(1).astype(np.float32)
    return logits, np.where(rng.random((200, 3)) < 0.2, np.int8(-1), targets)


def test_measures_of_several_labels_are_scikit_learns_on_the_known_ones(labelled):
    (logits, targets), thresholds = labelled, np.array([0.45, 1.05, -0.35])
    calibration = Calibration.none(3)._replace(thresholds=thresholds)
    found = SEVERAL_LABELS.measure(logits, targets, calibration, [*range(3)])
    for k, label in enumerate(found.labels):
        z, y = logits[targets[:, k] >= 0, k], targets[targets[:, k] >= 0, k]
        assert label.auroc == pytest.approx(metrics.roc_auc_score(y, z))
        assert label.average_precision == pytest.approx(metrics.average_precision_score(y, z))
        *wanted, _ = metrics.precision_recall_fscore_support(y, z > thresholds[k], average="binary")
        assert [label.precision, label.recall, label.f1] == pytest.approx(wanted)
    right = ((logits > thresholds) == targets)[targets >= 0]
    assert found.accuracy == pytest.approx(right.mean())


def test_no_threshold_has_a_better_f1(labelled):
    logits, targets = labelled
    for k, threshold in enumerate(best_thresholds(logits, targets)):
        z, y = logits[targets[:, k] >= 0, k], targets[targets[:, k] >= 0, k]
        best = max(metrics.f1_score(y, z >= level) for level in np.unique(z))
        assert metrics.f1_score(y, z > threshold) == pytest.approx(best)
