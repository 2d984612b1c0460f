"""Drafts that a kill left behind are removed, and nothing else is."""

import os

from helpers import start_python

from cbm_jax.io.files import draft_beside, remove_drafts_of, write_text

KILLED_WHILE_WRITING = """
import os, pathlib, sys
from cbm_jax.io.files import staged
with staged(pathlib.Path(sys.argv[1])) as draft:
    (draft / "inner").mkdir(parents=True)
    os._exit(9)
"""


def test_a_draft_goes_when_it_is_a_day_old_or_its_target_is_locked(tmp_path):
    start_python("-c", KILLED_WHILE_WRITING, tmp_path / "entry").communicate()
    (killed,) = tmp_path.iterdir()
    live, old = draft_beside(tmp_path / "other-entry"), draft_beside(tmp_path / "a")
    users = {tmp_path / ".draft-letter.txt", tmp_path / ".draft-20240101-entry"}
    live.touch()
    for file in (old, *users):
        file.touch()
        os.utime(file, (0, 0))

    write_text(new := tmp_path / "new", "")
    assert set(tmp_path.iterdir()) == {killed, live, new, *users}
    remove_drafts_of(tmp_path / "entry")
    assert set(tmp_path.iterdir()) == {live, new, *users}
