"""The rule that a command changes only the files that this library wrote.

A folder of results lists those files, with their checksums, in `checksums.json`. Whatever else has
the name of a result is the user's, and so is a result that they have edited. A writer names its
files before the work, and later writes them into a draft folder:

    output = Output(out, ["table.csv", "summary.json"])  # raises if anything is in the way
    result = long_work()
    with output.replacing() as draft:
        write_csv(draft / "table.csv", result.rows)
        write_json(draft / "summary.json", result.summary)
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryFile

from cbm_jax.errors import CbmError, argument, some
from cbm_jax.io import checksums, remote
from cbm_jax.io.checksums import CHECKSUMS
from cbm_jax.io.files import draft_beside, remove, remove_drafts_of

# It carries its own checksum, and is replaced in one rename, so that a folder never lacks it.
RUN_RECORD = "run.json"

_EXPORT = ("model.json", r'"format": "cbm-jax export"')
_HEADS = ("metrics.json", r'"anec_avg": .*"heads": \{.*"kkt": ')
_CORRECTIONS = ("corrections.json", r'"labelled_images": .*"corrected": ')
_SWEEP = ("trials.csv", r"\A[^\n]*\bval,[^\n]*,converged\n")
_COMPARISON = ("comparison.csv", r"\Aname,method,features,variant,runs,")
_THEORY = ("theory.json", r'"draws": .*"errors": \[.*"simulated": ')
_REPORT = r"img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'\">\n<title>.* · "
# Earlier releases listed only some of their files. Each of the others is known by a pattern in
# its own text, or in that of a file that was always written with it.
_UNLISTED: dict[str, tuple[str, str]] = {
    RUN_RECORD: (RUN_RECORD, r'"format":\s*"cbm-jax run"'),
    "metrics.json": ("metrics.json", _HEADS[1] + r'|"levels": \[.*"kl_weights": '),
    "anec.png": _HEADS,
    "heads.npz": ("metrics.json", r'\A\{\s*"accuracy": .*' + _HEADS[1]),
    "sparsity.png": ("metrics.json", r'"kl_weights": .*"search": '),
    "concepts.csv": ("concepts.csv", r"\Aconcept,(train_positives,val_positives,|val_fit\n)"),
    "shifted.json": ("shifted.json", r'\A\[\s*\{\s*"store": .*"images": .*"accuracy": '),
    "audit.json": ("audit.json", r'"verdict": \[.*"weights_by_class": '),
    **dict.fromkeys(("corrections.json", "corrections.png"), _CORRECTIONS),
    **dict.fromkeys(("model.json", "model.safetensors", "weights.csv", "anec"), _EXPORT),
    **dict.fromkeys(("trials.csv", "summary.csv", "best.json", "sweep.png"), _SWEEP),
    **dict.fromkeys(("comparison.csv", "comparison.md", "comparison.tex"), _COMPARISON),
    **dict.fromkeys(("comparison.png", "runs.csv"), _COMPARISON),
    **dict.fromkeys(("theory.json", "error.png"), _THEORY),
    "accuracy.png": ("theory.json", r'"widths": \[.*"imitation": '),
}
_GATED_SWEEP = ("trials.csv", r"\A[^\n]*,val_active,[^\n]*,converged\n")
_SEARCHED_BYTES = 2**22


class Output:
    """The files that a command is about to write in a folder.

    Making one changes nothing. It raises `CbmError` if the folder cannot be written, or if
    something that this library did not write has one of the names.

    Args:
        folder: need not exist yet.
        names: paths within it, of every file that may be written. They are put in place in this
            order, so the last one can mark the result as whole. A name that ends in a slash is a
            subfolder that the command fills by itself, with files named by their digests.
        overwrite: if false, a result that is there already is refused too.
        record: the name of the list of files.
    """

    def __init__(
        self, folder: Path, names: Sequence[str], overwrite: bool = True, record: str = CHECKSUMS
    ) -> None:
        self.folder, self._names, self._record = folder, names, record
        self._files = [name for name in names if not name.endswith("/")]
        require_writable(folder)
        self._require_ours()
        if not overwrite and (folder / self._files[-1]).exists():
            raise CbmError(f"{folder} already holds results. {another_folder()}")

    @classmethod
    def of_file(cls, path: Path, overwrite: bool = True) -> "Output":
        """One file, anywhere. Unless its folder lists it, it has a hidden list of its own."""
        if not overwrite and os.path.lexists(path):
            raise CbmError(f"{path} exists. {another_folder()}")
        try:
            is_listed = path.name in checksums.recorded(path.parent)
        except CbmError:  # a file of that name, which is not ours
            is_listed = False
        record = CHECKSUMS if is_listed else f".{path.name}.{CHECKSUMS}"
        remote.local_copy(remote.location_of(path.with_name(record)))  # it travels with the file
        return cls(path.parent, [path.name], record=record)

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yield an empty folder, whose files then replace those of these names.

        An old file that was not written again is removed, as it would pass for a new one. If the
        block fails, nothing changes. With several hosts, only one may call this.
        """
        record = self.folder / self._record
        self.folder.mkdir(parents=True, exist_ok=True)
        with checksums.lock(self.folder) if self._record == CHECKSUMS else nullcontext():
            remove_drafts_of(record)
            (draft := draft_beside(record)).mkdir()
            try:
                yield draft
                self._move_in(draft)
            finally:
                remove(draft)

    def _move_in(self, draft: Path) -> None:
        """Every file agrees with the list at every moment, so a kill leaves none in the way."""
        written = checksums.checksums_under(draft)
        assert written.keys() <= {*self._files}, f"not named beforehand: {written.keys()}"
        listed = self._require_ours()  # the work may have taken hours
        for name in reversed(self._files):
            if name != RUN_RECORD:
                (self.folder / name).unlink(missing_ok=True)
                listed.pop(name, None)
        new = {name: value for name, value in written.items() if name != RUN_RECORD}
        checksums.write_list(self.folder, listed | new, self._record)
        for name in (name for name in self._files if name in written):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(self.folder / name)

    def _require_ours(self) -> dict[str, str]:
        """Returns the folder's list of files."""
        listed = checksums.recorded(self.folder, self._record)
        taken = [name for name in self._names if self._is_in_the_way(name, listed)]
        if not taken:
            return listed
        them = "it" if len(taken) == 1 else "them"
        raise CbmError(
            f"This would replace {some(taken)} in {self.folder}, which cbm-jax did not write, or "
            f"which changed since. Move or delete {them}, or write somewhere else."
        )

    def _is_in_the_way(self, name: str, listed: Mapping[str, str]) -> bool:
        folders = [*Path(name).parents[:-1], *([Path(name)] if name.endswith("/") else [])]
        if any(os.path.lexists(at := self.folder / each) and not at.is_dir() for each in folders):
            return True
        if name.endswith("/") or not os.path.lexists(self.folder / name):
            return False
        return not is_ours(self.folder, name, listed)


def is_ours(folder: Path, name: str, listed: Mapping[str, str]) -> bool:
    """Whether this library wrote the file `name`, given the list of its `folder`."""
    if not (folder / name).is_file():
        return False
    if name in listed:
        return checksums.checksum(folder / name) == listed[name]
    signs = [_UNLISTED.get(Path(name).parts[0], (name, _REPORT))]
    signs += [_GATED_SWEEP] if name == "sparsity.png" else []
    return any(file not in listed and _shows(folder / file, pattern) for file, pattern in signs)


def _shows(file: Path, pattern: str) -> bool:
    if not file.is_file():
        return False
    with file.open(encoding="utf-8", errors="replace") as opened:
        return bool(re.search(pattern, opened.read(_SEARCHED_BYTES), re.DOTALL))


def another_folder() -> str:
    """The remedy for a folder that holds our own results."""
    return f"Name another {argument('out')}, or pass {argument('overwrite', True)}."


def require_writable(folder: Path) -> None:
    """Raise now, rather than after the work. The folder need not exist, and is not made."""
    if folder.is_file():
        raise CbmError(f"{folder} is a file. Name a folder.")
    nearest = next(at for at in (folder, *folder.parents) if os.path.lexists(at))
    try:
        with TemporaryFile(dir=nearest) as probe:
            probe.write(b"room")
    except OSError as error:
        raise CbmError(
            f"Cannot write to {folder}: {error.strerror}. Mend that, or use another folder."
        ) from error
    remote.require_writable(folder)
