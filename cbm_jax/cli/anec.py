"""`cbm anec`."""

from pathlib import Path
from typing import Annotated

import typer

from cbm_jax.cli import options as o
from cbm_jax.errors import CbmError

Data = Annotated[
    Path,
    typer.Argument(
        metavar="DATA",
        help="X_train, y_train, X_test and y_test, in one file or a folder of them; or the "
        "ANEC-evaluator's folder.",
    ),
]
HeadChanges = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Any head key, as in head.tol=1e-3. Repeatable."
    ),
]


def anec(
    data: Data,
    out: Annotated[Path, typer.Option(help="The folder for metrics.json, heads.npz and anec.png.")],
    nec: o.Nec = None,
    changes: HeadChanges = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Accuracy by NEC of any concept activations."""
    from cbm_jax.report.results import Results
    from cbm_jax.runs.arrays import anec_of_file

    if foreign := [change for change in changes or [] if not change.startswith("head.")]:
        raise CbmError(f"cbm anec takes only head settings, as in head.tol=1e-3, not {foreign[0]}.")
    settings = o.configure(None, changes, nec=nec).head
    o.show(Results(anec_of_file(data, out, settings, overwrite)))
    o.show(f"The results are in {out}")
