"""The sparse head as a scikit-learn classifier. Needs the `sklearn` extra."""

import numbers
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import check_cv
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from cbm_jax.errors import CbmError
from cbm_jax.metrics.anec import DEFAULT_NEC
from cbm_jax.solver.cross_validation import Measure, cv_path
from cbm_jax.solver.head import Head
from cbm_jax.solver.inputs import ClassWeight
from cbm_jax.solver.nec import fit_at_nec, fit_below
from cbm_jax.solver.path import elastic_net_path

__all__ = ["SparseClassifier", "SparseClassifierCV"]


class _HeadClassifier(ClassifierMixin, BaseEstimator):
    """What the estimators share. They differ in how they choose the head."""

    def _validated(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        X, y = validate_data(self, X, y, dtype=[np.float64, np.float32])
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        return X, y

    def _adopt(self, head: Head) -> Self:
        self.coef_, self.intercept_ = head.weight.astype(float), head.bias.astype(float)
        self.nec_, self.lam_ = head.nec, head.lam
        self.kkt_, self.converged_ = head.kkt, head.converged
        self.n_iter_ = max(head.steps, 1)
        return self

    def _shared_options(self) -> dict[str, Any]:
        names = ("l1_ratio", "tol", "max_iter", "nonnegative", "class_weight", "penalty_factor")
        return {name: getattr(self, name) for name in (*names, "grouped")} | {
            "concepts": getattr(self, "feature_names_in_", None)
        }

    def decision_function(self, X: Any) -> np.ndarray:
        logits = self._logits(X)
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        return softmax(self._logits(X), axis=1)

    def predict(self, X: Any) -> np.ndarray:
        best = self._logits(X).argmax(axis=1)
        return self.classes_[best]

    def _logits(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False) @ self.coef_.T + self.intercept_


class SparseClassifier(_HeadClassifier):
    """Multinomial elastic net with `nec` non-zero weights a class, or at the strength `lam`.

    Give one of the two; with neither, `nec` is 5. If `nec` cannot be reached, fitting warns and
    uses the largest that can. The other parameters are those of `cbm_jax.fit_at_nec`. Columns are
    not rescaled: put a `StandardScaler` first.

    Attributes:
        coef_: classes × features, for two classes too.
        intercept_: one for each class.
        classes_: the labels, sorted.
        nec_, lam_, kkt_, converged_, n_iter_: as on a `cbm_jax.Head`.
    """

    def __init__(
        self,
        nec: int | None = None,
        *,
        lam: float | None = None,
        l1_ratio: float = 0.99,
        tol: float = 1e-2,
        max_iter: int = 1000,
        min_ratio: float = 1e-4,
        refit: bool = False,
        per_class: bool = False,
        nonnegative: bool = False,
        class_weight: ClassWeight = None,
        penalty_factor: Any = None,
        grouped: bool = False,
    ) -> None:
        self.nec = nec
        self.lam = lam
        self.l1_ratio = l1_ratio
        self.tol = tol
        self.max_iter = max_iter
        self.min_ratio = min_ratio
        self.refit = refit
        self.per_class = per_class
        self.nonnegative = nonnegative
        self.class_weight = class_weight
        self.penalty_factor = penalty_factor
        self.grouped = grouped

    def fit(self, X: Any, y: Any) -> Self:
        return self._adopt(self._solve(*self._validated(X, y)))

    def _solve(self, X: np.ndarray, y: np.ndarray) -> Head:
        options = self._shared_options()
        if self.lam is not None:
            if self.nec is not None or self.refit or self.per_class:
                raise CbmError("lam cannot be combined with nec, refit or per_class.")
            return elastic_net_path(X, y, [self.lam], **options)[0]
        nec = DEFAULT_NEC if self.nec is None else self.nec
        options |= {"refit": self.refit, "per_class": self.per_class, "min_ratio": self.min_ratio}
        (head,) = (fit_at_nec(X, y, [nec], **options) or fit_below(X, y, nec, **options)).values()
        return head


class SparseClassifierCV(_HeadClassifier):
    """Multinomial elastic net, with its strength and L1 ratio chosen by cross-validation.

    Parameters that are not described here are those of `cbm_jax.cv_path`. Columns are not rescaled:
    put a `StandardScaler` first.

    Args:
        cv: the number of stratified folds, or a scikit-learn splitter or list of splits in which
            every row is tested once and trained on otherwise.
        rule: `"best"` takes the lowest held-out loss, and `"one_se"` the sparsest head within one
            standard error of it.
        random_state: the seed for dealing rows into folds.

    Attributes:
        cv_results_: the `cbm_jax.CrossValidation`.
        l1_ratio_: the one that was chosen. The other attributes are those of `SparseClassifier`.
    """

    def __init__(
        self,
        lambdas: Any = None,
        *,
        l1_ratio: float | Sequence[float] = 0.99,
        cv: Any = 5,
        rule: Literal["best", "one_se"] = "best",
        measure: Measure = "log_loss",
        tol: float = 1e-2,
        max_iter: int = 1000,
        nonnegative: bool = False,
        class_weight: ClassWeight = None,
        penalty_factor: Any = None,
        grouped: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.lambdas = lambdas
        self.l1_ratio = l1_ratio
        self.cv = cv
        self.rule = rule
        self.measure = measure
        self.tol = tol
        self.max_iter = max_iter
        self.nonnegative = nonnegative
        self.class_weight = class_weight
        self.penalty_factor = penalty_factor
        self.grouped = grouped
        self.random_state = random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Rows with the same name in `groups`, such as a patient's, stay within one fold."""
        if self.rule not in ("best", "one_se"):
            raise CbmError(f'rule must be "best" or "one_se", but is {self.rule!r}.')
        X, y = self._validated(X, y)
        folds = self.cv
        if not isinstance(folds, numbers.Integral):
            folds, groups = _fold_of_rows(check_cv(folds, y, classifier=True), X, y, groups), None
        self.cv_results_ = cv_path(
            X,
            y,
            self.lambdas,
            folds=folds,
            groups=groups,
            measure=self.measure,
            seed=check_random_state(self.random_state).randint(2**31 - 1),
            **self._shared_options(),
        )
        head = getattr(self.cv_results_, self.rule)
        self.l1_ratio_ = head.l1_ratio
        return self._adopt(head)


def _fold_of_rows(splitter: Any, X: np.ndarray, y: np.ndarray, groups: Any) -> np.ndarray:
    fold, times_tested, complete = np.zeros(len(y), int), np.zeros(len(y), int), True
    for index, (train, test) in enumerate(splitter.split(X, y, groups)):
        fold[test] = index
        times_tested[test] += 1
        complete &= len(np.setdiff1d(train, test)) + len(test) == len(y)
    if not complete or (times_tested != 1).any():
        raise CbmError("cv must test every row once and train on it otherwise, as KFold does.")
    return fold
