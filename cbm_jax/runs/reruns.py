"""Whether a folder holds the run that is asked for; and if it holds another, what differs."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from cbm_jax.data.origin import Json
from cbm_jax.errors import CbmError, argument, some
from cbm_jax.io.outputs import another_folder
from cbm_jax.io.store.dataset import Sources
from cbm_jax.io.store.entry import PlannedEntry
from cbm_jax.io.store.store import Store
from cbm_jax.methods.fitting import Experiment
from cbm_jax.methods.settings import dotted
from cbm_jax.runs import run_folder
from cbm_jax.runs.reopening import Run

_ROLES = {"rows": "images or classes", "labels": "concept labels", "truth": "true concept labels"}
# These may change under a finished run, if it was only judged by them.
JUDGES = ("truth", "places")


def held_run(out: Path, experiment: Experiment) -> Run | None:
    """The run in `out`, if there is one. Raises unless it has these settings."""
    if not run_folder.is_run(out):
        return None
    held, way_out = Run(out), another_folder()
    if banned := held.record.get("banned"):
        raise CbmError(f"{out} holds a run with {some(banned)} banned. {way_out}")
    if held.record["store"] is None:
        raise CbmError(f"{out} holds a model that was saved from Python. {way_out}")
    before, now = (dotted(each.experiment()) for each in (held.experiment, experiment))
    if changed := [key for key, value in now.items() if before.get(key) != value]:
        raise _differs(held, some(changed))
    return held


def require_same_sources(held: Run, sources: Sources) -> None:
    """Raise unless `held` was trained on these entries."""
    _require_same_rows(held, sources.store)
    for role, name in sources.identity().items():
        if held.record["sources"].get(role) != name:
            raise _other_entry(held, sources.store, role, sources.entry(role).recipe)
    for role, name in held.record["sources"].items():
        is_dropped = role not in ("rows", *JUDGES) and getattr(sources, role) is None
        if is_dropped and (sources.store.folder / name).is_dir():  # else deleted, to free space
            raise _differs(held, f"its {_ROLES.get(role, role)}, which are now left out")
    for role, digest in digests_of(sources).items():
        if held.record.get("digests", {}).get(role, digest) != digest:
            raise _differs(held, f"its {_ROLES.get(role, role)}, which were computed again")


def digests_of(sources: Sources) -> dict[str, str]:
    """By role, a digest of each entry's content."""
    return {role: getattr(sources, role).digest for role in sources.identity() if role != "rows"}


def allow_only_its_sources(held: Run, store: Store) -> None:
    """Have a stage raise before it begins an entry in place of one that `held` was trained on."""
    _require_same_rows(held, store)
    store.on_plan = partial(_require_same_entry, held, store)


def _require_same_rows(held: Run, store: Store) -> None:
    if held.record["sources"]["rows"] != store.digest:
        raise _differs(held, f"its {_ROLES['rows']}")


def _require_same_entry(held: Run, store: Store, planned: PlannedEntry) -> None:
    for role, name in held.record["sources"].items():
        is_rival = name.startswith(f"{planned.kind}-") and name != planned.path.name
        if is_rival and role not in JUDGES:
            raise _other_entry(held, store, role, planned.recipe)


def _other_entry(held: Run, store: Store, role: str, recipe: Json) -> CbmError:
    name, what = held.record["sources"].get(role), _ROLES.get(role, role)
    if not (name and (store.folder / name).is_dir()):
        return _differs(held, f"its {what}")
    before = store.entry(name).recipe
    keys = [key for key in before | recipe if before.get(key) != recipe.get(key)]
    if {"concepts", "class_concepts"} & set(keys):
        changes = _concept_changes(before.get("concepts", []), recipe.get("concepts", []))
        return _differs(held, f"its concepts ({'; '.join(changes) or 'their order or classes'})")
    return _differs(held, f"its {what} ({some(keys)})")


def _concept_changes(before: Iterable[str], now: Iterable[str]) -> Iterator[str]:
    for word, names in (("added", set(now) - set(before)), ("removed", set(before) - set(now))):
        if names:
            yield f"{word}: {some(sorted(names), 3)}"


def _differs(held: Run, what: str) -> CbmError:
    store = argument("store", run_folder.store_of(held.path, held.record))
    return CbmError(
        f"{held.path} holds a run that differs in {what}. {another_folder()} With "
        f"{store}, another run shares this one's store."
    )
