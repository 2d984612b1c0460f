"""A dense linear probe on the backbone's features: the accuracy without a bottleneck."""

from cbm_jax.data.dataset import Dataset
from cbm_jax.data.entry import Record
from cbm_jax.errors import ConvergenceWarning, warn
from cbm_jax.metrics.anec import accuracies
from cbm_jax.solver.ridge import ridge_path

_LAMBDAS = (1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4)
_PATIENCE = 2


def dense_probe(dataset: Dataset) -> Record:
    """Test accuracy of L2-penalised logistic regression, with λ chosen on validation accuracy."""
    standardize = dataset.train.features.moments.standardizer()
    train, val, test = (
        s.features.then(standardize) for s in (dataset.train, dataset.val, dataset.test)
    )
    best_score, worse = -1.0, 0
    for head in ridge_path(train, dataset.train.y, _LAMBDAS):
        score = accuracies({0: head}, val, dataset.val.y)[0]
        worse = worse + 1 if score < best_score else 0
        if score > best_score:
            best, best_score = head, score
        if worse == _PATIENCE:
            break
    if not best.converged:
        warn(f"The probe stopped at kkt {best.kkt:.2g}, so it may be too low.", ConvergenceWarning)
    return {"accuracy": accuracies({0: best}, test, dataset.test.y)[0], "lam": best.lam}
