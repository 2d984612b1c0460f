"""`cbm plan`."""

import os
import re
import sys
from typing import Annotated, Any, get_args

import typer

from cbm_jax.cli import options as o
from cbm_jax.errors import CbmError, some

_DEFAULT_FEATURES = 2048  # a ResNet-50's


def _count(help: str, least: int = 1) -> Any:
    return typer.Option(min=least, help=help)


def plan(
    device: Annotated[
        str, typer.Option(help="a100, h100, h200, v5e or v6e, with any number of chips: v5e-8.")
    ],
    store: o.Store = None,
    shape: Annotated[
        str | None,
        typer.Option(metavar="NxKxC", help="Training rows × concepts × classes, for no store."),
    ] = None,
    features: Annotated[
        int | None, _count("The backbone's width; 0 for the heads alone. [default: 2048]", 0)
    ] = None,
    token_grid: Annotated[
        int | None, _count("Tokens along each side, to plan located-cbm too.", 0)
    ] = None,
    token_width: Annotated[int | None, _count("The features of a token. [default: 480]")] = None,
    patches: Annotated[int | None, _count("Of each image, to plan CF-CBM too.", 0)] = None,
    epochs: Annotated[int | None, _count("[default: the method's]")] = None,
    batch_size: Annotated[int | None, _count("[default: the method's]")] = None,
    hidden_layers: Annotated[int, _count("Of the concept layer.", 0)] = 0,
    precision: Annotated[str, typer.Option(help="Of training, as train.precision.")] = "default",
    nec: Annotated[int, _count("The largest target.")] = 30,
    compiler: Annotated[
        bool, typer.Option(help="For a TPU, have libtpu count the bytes if it is installed.")
    ] = True,
) -> None:
    """Say whether a job fits on an accelerator, and estimate its least time."""
    if "jax" not in sys.modules:  # leave this machine's own accelerator to the jobs that use it
        os.environ["JAX_PLATFORMS"] = "cpu"

    from cbm_jax.analyses.plan.hardware import Machine
    from cbm_jax.analyses.plan.planning import make_plan, plan_table
    from cbm_jax.analyses.plan.workload import Workload, sizes_in
    from cbm_jax.io.store.store import Store
    from cbm_jax.training import Precision

    machine = Machine.named(device)
    if (store is None) == (shape is None):
        raise CbmError("Give either --store, or --shape as in 1281167x4500x1000.")
    if precision not in get_args(Precision):
        raise CbmError(f"--precision takes one of {some(get_args(Precision))}, not {precision!r}.")
    sizes = sizes_in(Store(store)) if store else _parse_shape(str(shape))
    given = {"features": features, "token_grid": token_grid, "token_width": token_width}
    given |= {"patches": patches, "epochs": epochs, "batch_size": batch_size}
    sizes |= {name: value for name, value in given.items() if value is not None}
    sizes |= {"hidden_layers": hidden_layers, "precision": precision, "nec": nec}
    o.show(plan_table(make_plan(Workload(**sizes), machine, compiler)))


def _parse_shape(text: str) -> dict[str, Any]:
    parts = [part.strip() for part in re.split("[x×X*]", re.sub("[,_]", "", text))]
    if len(parts) != 3 or not all(part.isdecimal() for part in parts):
        raise CbmError(
            f"--shape takes rows, concepts and classes, as in 1281167x4500x1000, not {text!r}."
        )
    sizes = dict(zip(("rows", "concepts", "classes"), map(int, parts), strict=True))
    return sizes | {"features": _DEFAULT_FEATURES}
