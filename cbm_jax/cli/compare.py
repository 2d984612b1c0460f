"""`cbm compare`."""

from typing import Annotated

import typer

from cbm_jax.cli import options as o

Methods = Annotated[
    str | None, typer.Option(metavar="M,M,…", help="By default all that the store can serve.")
]
Seeds = Annotated[str | None, typer.Option(metavar="N,N,…", help="[default: 0,1,2]")]


def compare(
    file: o.ConfigFile = None,
    methods: Methods = None,
    seeds: Seeds = None,
    store: o.Store = None,
    out: o.Out = None,
    images: o.Images = None,
    concepts: o.Concepts = None,
    truth: o.Truths = None,
    places: o.Places = None,
    preset: o.Preset = None,
    nec: o.Nec = None,
    changes: o.Changes = None,
) -> None:
    """Train several methods on one store, and tabulate them."""
    from cbm_jax.analyses.comparison import as_terminal
    from cbm_jax.runs import studies

    lists = {"compare.methods": methods, "compare.seeds": seeds}
    asked = {key: o.parse_values(text) for key, text in lists.items() if text}
    data = {"images": images, "concepts": concepts, "out": out, "store": store, "preset": preset}
    config = o.configure(file, changes, **data, **asked, truth=truth, places=places, nec=nec)
    o.show(as_terminal(studies.compare_config(config)))
    o.show(f"The tables and the plot are in {config.out}")
