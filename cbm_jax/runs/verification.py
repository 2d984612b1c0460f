"""`verify`: every file of a store, a run or an export against its checksum."""

from functools import partial
from pathlib import Path

from cbm_jax.errors import CbmError
from cbm_jax.io import checksums, remote
from cbm_jax.io.files import read_json
from cbm_jax.io.store.store import Store
from cbm_jax.io.store.verification import verify_store
from cbm_jax.io.verification import Verification
from cbm_jax.runs import exports, run_folder
from cbm_jax.runs.saving import load


@remote.uploading()
def verify(folder: str | Path, *, add: bool = False) -> Verification:
    """Check every file of a store, a run or an export. A run's store is checked with it.

        assert not cbm.verify("runs/a").damaged

    Args:
        add: give checksums to the files that have none, if nothing is found damaged. They vouch
            for the files as they are now, so only later damage can be told by them.
    """
    path = remote.local_copy(folder)
    found = _verify(path, add=False)
    return _verify(path, add=True) if add and found.unchecked and not found.damaged else found


def _verify(path: Path, add: bool) -> Verification:
    found, is_run = Verification(), run_folder.is_run(path)
    is_export = (path / exports.NAMES).exists() or (path / exports.TENSORS).exists()
    if not (is_run or is_export or Store.exists(path) or checksums.is_sealed(path)):
        raise CbmError(f"{path} is not a store, a run or an export. Check the path.")
    if is_run:
        _verify_model(path, found, add)
    elif any(path.glob("checkpoint-*")):
        found.damaged.append(str(checksums.DamagedError(path / "run.json", run_folder.retrain())))
    names = [*run_folder.DERIVED * is_run, *exports.FILES * is_export]
    _verify_listed(path, [name for name in names if (path / name).is_file()], found, add)
    for store in _stores(path, found):
        verify_store(store, found, add)
    return found


def _verify_model(run: Path, found: Verification, add: bool) -> None:
    try:
        record = run_folder.read_record(run)
    except CbmError as error:
        found.damaged.append(str(error))
        return
    checkpoint = run / record["checkpoint"]
    if run_folder.CHECKPOINT_FILES in record:
        found.intact.append(run / "run.json")
        found.listed_files(checkpoint, record[run_folder.CHECKPOINT_FILES], run_folder.retrain())
        return

    def test() -> bool:
        load(run)  # without checksums, a file can still be found cut short or unreadable
        if add:
            run_folder.write_record(run, record)
        return add

    found.check([run / "run.json", *filter(Path.is_file, sorted(checkpoint.rglob("*")))], test)


def _verify_listed(folder: Path, names: list[str], found: Verification, add: bool) -> None:
    """The files that `checksums.json` lists, and those of `names` that it does not."""

    def test_unlisted(name: str) -> bool:
        if name.endswith(".json"):
            read_json(folder / name)
        if add:
            checksums.record(folder, name)
        return add

    try:
        listed = checksums.recorded(folder)
    except CbmError as error:
        found.damaged.append(str(error))
        return
    if checksums.is_sealed(folder):
        found.sealed_folder(folder, "repeat the command that made it")
    for name in names:
        if name not in listed:
            found.check([folder / name], partial(test_unlisted, name))


def _stores(folder: Path, found: Verification) -> list[Path]:
    """The folder itself, the store inside it, and the one that its run was trained on."""
    paths = [folder, folder / "store"]
    if folder / "run.json" in (*found.intact, *found.unchecked):
        paths.append(run_folder.store_of(folder, run_folder.read_record(folder)) or folder)
    stores = (path for path in paths if Store.exists(path) or (path / "rows.parquet").exists())
    return list({path.resolve(): path for path in stores}.values())
