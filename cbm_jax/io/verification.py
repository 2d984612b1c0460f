"""A tally of many files' checks, which goes on past the first that is damaged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from cbm_jax.errors import CbmError
from cbm_jax.io.checksums import (
    CHECKSUMS,
    SIGNATURE,
    check_files,
    check_signed,
    recorded,
    remake,
    signed,
)
from cbm_jax.io.files import read_json, write_json


@dataclass
class Verification:
    """What a check of every file found.

    Attributes:
        intact: The files that match their checksums.
        unchecked: The files that have no checksum.
        damaged: A message for each fault, which names the file and the way out.
    """

    intact: list[Path] = field(default_factory=list)
    unchecked: list[Path] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)

    def check(self, files: Sequence[Path], test: Callable[[], bool]) -> None:
        """`test` raises if the files are damaged, and else says whether they have checksums."""
        try:
            (self.intact if test() else self.unchecked).extend(files)
        except CbmError as error:
            self.damaged.append(str(error))

    def listed_files(self, folder: Path, expected: Mapping[str, str], remedy: str) -> None:
        def test(name: str) -> bool:
            check_files(folder, {name: expected[name]}, remedy)
            return True

        for name in expected:
            self.check([folder / name], partial(test, name))

    def sealed_folder(self, folder: Path, remedy: str | None = None) -> None:
        def test() -> bool:
            self.listed_files(folder, recorded(folder), remedy or remake(folder))
            return True

        self.check([folder / CHECKSUMS], test)

    def signed_file(self, path: Path, add: bool) -> None:
        def test() -> bool:
            check_signed(path, record := read_json(path))
            if add and SIGNATURE not in record:
                write_json(path, signed(record))
            return add or SIGNATURE in record

        self.check([path], test)
