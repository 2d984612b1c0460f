"""`load_data`: a store or a run's data as `ConceptData`."""

from pathlib import Path

from cbm_jax.data.splits import Splits
from cbm_jax.errors import CbmError, some
from cbm_jax.io import remote
from cbm_jax.io.store.dataset import Sources, Wanted, find_sources
from cbm_jax.io.store.loading import splits_of
from cbm_jax.io.store.store import Store
from cbm_jax.runs import run_folder
from cbm_jax.runs.reopening import SAMPLE_STORE, Run
from cbm_jax.runs.truth import with_truth


def load_data(
    store: str | Path | None = None, *, run: str | Path | None = None, **entries: str
) -> Splits:
    """Everything in a store, as `.train`, `.val` and `.test` over memory maps.

    `.val` is `None` if the store has no validation split. `fit` then holds out the same share of
    the training rows that the command does for that seed.

    Args:
        store: a store's folder; or a run's, for just what that run was trained on. By default
            the built-in sample of 1,000 Fashion-MNIST images.
        run: a run whose `store` has moved, for just what it was trained on.
        **entries: where the store has several of a kind, the one to take, as in
            `features="features-fbe0944d33ee"`. These are the `use.*` keys of a config.

    Examples:
        >>> sample = cbm.load_data()
        >>> len(sample.train), len(sample.test)
        (700, 300)
    """
    path = SAMPLE_STORE if store is None else remote.local_copy(store)
    roles = [role for role in Sources._fields if role not in ("store", "parts", "places")]
    if unknown := [role for role in entries if role not in roles]:
        raise CbmError(f"load_data chooses among {some(roles, 20)}, and not {some(unknown)}.")
    if run or (run_folder.is_run(path) and not Store.exists(path)):
        held = Run(remote.local_copy(run), path if store else None) if run else Run(path)
        if entries:
            raise CbmError(
                f"{held.path} is a run, whose entries are chosen already. Name its store."
            )
        return held.judged_splits
    opened, wanted = Store(path), {role: Wanted(name) for role, name in entries.items()}
    needs = ["features" if opened.entries("features") or "features" in entries else "embeddings"]
    optional = [role for role in roles if role != "truth" or role in entries]
    sources = find_sources(opened, needs, optional, wanted)
    return splits_of(with_truth(sources)._replace(parts=opened.last_import("parts")))
