import numpy as np
import pytest
from helpers import blobs
from sklearn.linear_model import LogisticRegression
from sklearn.utils.estimator_checks import check_estimator

from cbm_jax import CbmError, NecWarning
from cbm_jax.sklearn import SparseClassifier, SparseClassifierCV

X, Y = blobs()


@pytest.mark.filterwarnings("ignore::cbm_jax.errors.CbmWarning")  # its data is too narrow
@pytest.mark.parametrize(
    "estimator",
    [SparseClassifier(), SparseClassifier(lam=0.01), SparseClassifierCV([0.3, 0.03], cv=2)],
    ids=repr,
)
def test_check_estimator(estimator):
    results = check_estimator(estimator, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_lam_gives_scikit_learns_probabilities_on_uncentred_data():
    ours = SparseClassifier(lam=0.01, tol=1e-3).fit(X + 300.0, Y)
    peer = LogisticRegression(C=1 / 6, l1_ratio=0.99, solver="saga", tol=1e-7, max_iter=9999)
    expected = peer.fit(X.astype(float), Y).predict_proba(X)
    np.testing.assert_allclose(ours.predict_proba(X + 300.0), expected, atol=2e-3)


def test_nec_is_exact_or_announced():
    assert np.count_nonzero(SparseClassifier(nec=7).fit(X, Y).coef_) == 35
    with pytest.warns(NecWarning) as caught:
        narrow = SparseClassifier().fit(X[:, :3], Y)
    assert f"NEC {narrow.nec_:.0f} is used instead" in str(caught[-1].message)
    with pytest.raises(CbmError, match="cannot be combined"):
        SparseClassifier(nec=5, lam=0.1).fit(X, Y)
