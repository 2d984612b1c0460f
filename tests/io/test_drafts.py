"""Drafts that a kill left behind are removed, and those still being written are not."""

import os

from helpers import start_python

from cbm_jax.io.drafts import draft_beside, remove_abandoned_drafts
from cbm_jax.io.files import write_text

KILLED_WHILE_WRITING = """
import os, pathlib, sys
from cbm_jax.io.files import staged
with staged(pathlib.Path(sys.argv[1])) as draft:
    (draft / "inner").mkdir(parents=True)
    os._exit(9)
"""


def test_the_next_write_removes_a_dead_writers_draft_and_no_other(tmp_path):
    start_python("-c", KILLED_WHILE_WRITING, tmp_path / "entry").communicate()
    (dead,) = tmp_path.iterdir()
    live, elsewhere = draft_beside(tmp_path / "a"), tmp_path / ".draft-00000000.1-0-b"
    old = tmp_path / ".draft-0123abcd-c"
    for draft in (live, elsewhere, old):
        draft.touch()
    os.utime(old, (0, 0))

    write_text(tmp_path / "new", "")
    assert dead.name.startswith(".draft-")
    assert set(tmp_path.iterdir()) == {live, elsewhere, tmp_path / "new"}
    remove_abandoned_drafts(tmp_path, claimed=True)
    assert set(tmp_path.iterdir()) == {live, tmp_path / "new"}
