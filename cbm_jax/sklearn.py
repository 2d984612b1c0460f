"""The sparse head as a scikit-learn classifier. Needs the `sklearn` extra."""

from typing import Any, Self

import numpy as np
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from cbm_jax.errors import CbmError
from cbm_jax.metrics.anec import DEFAULT_NEC
from cbm_jax.solver.head import Head
from cbm_jax.solver.inputs import ClassWeight
from cbm_jax.solver.nec import fit_at_nec, fit_below
from cbm_jax.solver.path import elastic_net_path

__all__ = ["SparseClassifier"]


class SparseClassifier(ClassifierMixin, BaseEstimator):
    """Multinomial elastic net with `nec` non-zero weights a class, or at the strength `lam`.

    Give one of the two; with neither, `nec` is 5. If `nec` cannot be reached, fitting warns and
    uses the largest that can. The other parameters are those of `cbm_jax.fit_at_nec`. Columns are
    not rescaled: put a `StandardScaler` first.

    Attributes:
        coef_: classes × features, for two classes too.
        intercept_: one for each class.
        classes_: the labels, sorted.
        nec_, lam_, kkt_, converged_, n_iter_: as on a `cbm_jax.Head`, for the centred columns.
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

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=[np.float64, np.float32])
        check_classification_targets(y)
        mean = X.mean(
            axis=0, dtype=np.float64
        )  # the intercept takes it, so the problem is the same
        head = self._solve(X - mean.astype(X.dtype), y)
        self.classes_ = np.unique(y)
        self.coef_ = head.weight.astype(np.float64)
        self.intercept_ = head.bias - self.coef_ @ mean
        self.nec_, self.lam_ = head.nec, head.lam
        self.kkt_, self.converged_ = head.kkt, head.converged
        self.n_iter_ = max(head.steps, 1)
        return self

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

    def _solve(self, X: np.ndarray, y: np.ndarray) -> Head:
        shared = ("l1_ratio", "tol", "max_iter", "nonnegative", "class_weight")
        options = {name: getattr(self, name) for name in shared}
        if self.lam is not None:
            if self.nec is not None or self.refit or self.per_class:
                raise CbmError("lam cannot be combined with nec, refit or per_class.")
            return elastic_net_path(X, y, [self.lam], **options)[0]
        nec = DEFAULT_NEC if self.nec is None else self.nec
        options |= {"refit": self.refit, "per_class": self.per_class, "min_ratio": self.min_ratio}
        (head,) = (fit_at_nec(X, y, [nec], **options) or fit_below(X, y, nec, **options)).values()
        return head
