"""The random-CBL study, from a spectrum, a matrix or features to a folder of results."""

import inspect
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cbm_jax import devices, progress
from cbm_jax.analyses.random_cbl import (
    ErrorStudy,
    ImitatedProbe,
    TheoryResult,
    accuracy_on_test,
    accuracy_study,
    error_study,
    linear_probe,
    plot_accuracy,
    plot_error,
)
from cbm_jax.drawing import in_every_format
from cbm_jax.errors import CbmError, argument, some
from cbm_jax.io.arrays import read_array
from cbm_jax.io.files import write_json
from cbm_jax.io.outputs import Output
from cbm_jax.io.store.dataset import Wanted, find_sources
from cbm_jax.io.store.importing import import_arrays
from cbm_jax.io.store.loading import splits_of
from cbm_jax.io.store.store import Store
from cbm_jax.methods.base import Trial
from cbm_jax.runs.config import Config
from cbm_jax.theory import feature_covariance, isotropic, power_law, spiked
from cbm_jax.theory.error import Eigenbasis
from cbm_jax.theory.inputs import concept_counts, error_share, whole_number

SPECTRA: dict[str, Callable[..., np.ndarray]] = {
    "isotropic": isotropic,
    "power-law": power_law,
    "spiked": spiked,
}
RESULTS, ERROR_PLOT, ACCURACY_PLOT = "theory.json", "error", "accuracy"
FILES = (*in_every_format(ERROR_PLOT, ACCURACY_PLOT), RESULTS)


@dataclass(frozen=True)
class TheoryStudy:
    """What to measure. `checked` refuses mistakes at once, as the probe is slow to fit."""

    ks: Sequence[int] | None
    shares: Sequence[float]
    draws: int
    seed: int
    widths: Sequence[int]

    @classmethod
    def checked(cls, ks: Any, shares: Any, draws: int, seed: int, widths: Any) -> "TheoryStudy":
        return cls(
            None if ks is None else concept_counts(ks).tolist(),
            [error_share(share) for share in shares],
            whole_number(argument("draws"), draws, 2),
            whole_number(argument("seed"), seed, 0),
            [whole_number(f"Each of {argument('widths')}", width, 1) for width in widths or ()],
        )

    def errors_in(self, basis: Eigenbasis) -> ErrorStudy:
        return error_study(basis, self.ks, self.shares, self.draws, self.seed)


def named_spectrum(name: str, arguments: Sequence[Any]) -> np.ndarray:
    if name not in SPECTRA:
        raise CbmError(f"There is no spectrum {name!r}. Choose from {some(SPECTRA)}.")
    parameters = inspect.signature(SPECTRA[name]).parameters
    if not 1 <= len(arguments) <= len(parameters):
        form = f"{name}:{','.join(parameters).upper()}"
        raise CbmError(f"Write this spectrum as {form}, with at least D, as in {name}:512.")
    return SPECTRA[name](*arguments)


def study_covariance(
    covariance: np.ndarray, source: str, weights: str | None, study: TheoryStudy
) -> TheoryResult:
    """Imitate the classifier in the file `weights`, or else a random one of unit length."""
    w = read_array(weights) if weights else None
    with _naming(f"{source} with {weights}" if weights else source):
        basis = Eigenbasis.of(covariance, w)
    return TheoryResult(source=source, weights=weights, errors=study.errors_in(basis))


def study_store(store: Store, source: str, study: TheoryStudy, config: Config) -> TheoryResult:
    """Fit a linear probe on the store's training rows, and imitate it."""
    sources = find_sources(store, wanted={"features": Wanted(config.use.features)})
    splits = splits_of(sources)
    splits.train.task.require_one_class("The study of random concept layers")
    train, val = splits.for_training(study.seed)
    trial = Trial(
        method="probe", train=train, val=val, settings=None, seed=study.seed, head=config.head
    )
    test = splits.require_test()
    progress.say("Fitting the linear probe")
    probe, covariance = linear_probe(trial), feature_covariance(train.table())
    return TheoryResult(
        source=source,
        probe=ImitatedProbe(accuracy_on_test(probe, test), probe.lam),
        errors=study.errors_in(Eigenbasis.of(covariance, probe.weight)),
        widths=accuracy_study(trial, test, probe, covariance, study.widths) if study.widths else [],
    )


def study_arrays(
    arrays: Mapping[str, np.ndarray], source: str, study: TheoryStudy, config: Config
) -> TheoryResult:
    """`study_store` on a temporary store, so that arrays are checked as by `cbm import`."""
    with tempfile.TemporaryDirectory(prefix="cbm-theory-") as folder:
        with _naming(source):
            store = import_arrays(Path(folder) / "store", arrays)
        return study_store(store, source, study, config)


def write_results(result: TheoryResult, output: Output) -> None:
    if devices.is_main_host():
        with output.replacing() as draft:
            plot_error(result, draft / ERROR_PLOT)
            if result.widths:
                plot_accuracy(result, draft / ACCURACY_PLOT)
            write_json(draft / RESULTS, result.to_json())


@contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except CbmError as error:
        raise CbmError(f"{source}: {error}") from error
