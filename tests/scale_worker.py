"""Solves one problem and trains two models, however the devices are arranged.

Usage: scale_worker.py FOLDER NAME [OPTIONS OF cbm]. Prints the rows that the solver read.
"""

import json
import sys
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np

import cbm_jax
from cbm_jax.cli import main
from cbm_jax.data.table import Table

folder, name, options = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
paths = ["--store", str(folder / "store"), "--out", str(folder / name)]
with suppress(SystemExit):
    main([*options, "run", *paths, "--nec=3", "--set=train.epochs=4", "--set=train.batch_size=30"])
gated = ["--method=cf-cbm", "--set=train.epochs=2", "--set=train.batch_size=100"]
with suppress(SystemExit):
    main(["train", f"--store={folder}/scenes", f"--out={folder}/{name}-gated", *gated])

rows_read, reads, read = set(), [], Table.read


def recorded(self, start, stop, size):
    rows_read.update(self.rows[start:stop].tolist())
    reads.append(stop - start)
    return read(self, start, stop, size)


Table.read = recorded
X, y = np.load(folder / "X.npy", mmap_mode="r"), np.load(folder / "y.npy")
(head,) = cbm_jax.elastic_net_path(X, y, [0.015])
np.savez(folder / f"{name}-{jax.process_index()}.npz", weight=head.weight, bias=head.bias)
facts = {"devices": jax.device_count(), "rows": [min(rows_read), max(rows_read)]}
facts["most_at_once"] = max(reads[3:], default=0)  # the first three find the moments
print(json.dumps(facts | {"times_read": sum(reads) / len(X)}))
