"""The commands that study settings and data, and make no run."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cbm_jax.cli import options as o
from cbm_jax.errors import CbmError

if TYPE_CHECKING:
    from cbm_jax.runs.config import Config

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


Activations = Annotated[
    Path,
    typer.Argument(
        metavar="DATA",
        help="X_train and y_train, in one file or a folder of them. It may also hold X_test and "
        "y_test, concepts (their names), groups (such as each row's patient) and penalty_factor.",
    ),
]
PathOut = Annotated[
    Path, typer.Option(help="The folder for metrics.json, heads.npz, cv.png and path.png.")
]
Ratios = Annotated[
    str,
    typer.Option(metavar="A,A,…", help="The L1 term's share of the penalty; several to choose."),
]
Lambdas = Annotated[
    str | None, typer.Option(metavar="L,L,…", help="[default: 50, from λ_max to λ_max / 500]")
]
Multilabel = Annotated[
    bool, typer.Option("--multilabel", help="y_train is rows × labels; NaN or −1 is unknown.")
]
Grouped = Annotated[bool, typer.Option("--grouped", help="All classes share a few concepts.")]
Nonnegative = Annotated[bool, typer.Option("--nonnegative", help="No weight below zero.")]
Resamples = Annotated[
    int | None,
    typer.Option(
        "--stability",
        metavar="N",
        min=2,
        help="Write stability.csv: how often each concept is chosen in N random halves.",
    ),
]
Label = Annotated[str | None, typer.Option("--class", help="Draw this class's path alone.")]


def path(
    data: Activations,
    out: PathOut,
    folds: Annotated[int, typer.Option(help="How many, with equal shares of each class.")] = 5,
    l1_ratio: Ratios = "0.99",
    lambdas: Lambdas = None,
    measure: Annotated[str, typer.Option(help="log_loss or error.")] = "log_loss",
    tol: Annotated[float, typer.Option(help="The bound on each solution's kkt.")] = 1e-2,
    multilabel: Multilabel = False,
    grouped: Grouped = False,
    nonnegative: Nonnegative = False,
    resamples: Resamples = None,
    label: Label = None,
    seed: Annotated[int, typer.Option(min=0, help="Decides the folds and the halves.")] = 0,
    overwrite: o.Overwrite = False,
) -> None:
    """Choose the penalty's strength by cross-validation, on any concept activations."""
    from cbm_jax.report.paths import cv_table
    from cbm_jax.runs.arrays import path_of_file

    given = None if lambdas is None else o.parse_values(lambdas)
    metrics = path_of_file(
        data,
        out,
        l1_ratio=o.parse_values(l1_ratio),
        label=label,
        resamples=resamples,
        overwrite=overwrite,
        cross_validation={"lambdas": given, "folds": folds, "measure": measure, "seed": seed},
        tol=tol,
        multilabel=multilabel,
        grouped=grouped,
        nonnegative=nonnegative,
    )
    o.show(cv_table(metrics))
    o.show(f"The results are in {out}")


@o.with_config("grid folds store out images concepts preset nec")
def sweep(config: "Config") -> None:
    """Train over a grid of settings, and choose on validation."""
    from cbm_jax.analyses.sweep import sweep_table
    from cbm_jax.runs.studies import sweep_config

    config.required("out")
    o.show(sweep_table(sweep_config(config)))
    o.show(f"The tables and the plot are in {config.out}")


@o.with_config("methods seeds store out images concepts truth places preset nec")
def compare(config: "Config") -> None:
    """Train several methods on one store, and tabulate them."""
    from cbm_jax.analyses.comparison.tables import as_terminal
    from cbm_jax.runs import studies

    o.show(as_terminal(studies.compare_config(config)))
    o.show(f"The tables, the figures and the models are in {config.out}")


Features = Annotated[
    Path | None,
    typer.Argument(
        metavar="[DATA]",
        help="A store, or X_train, y_train and so on in an .npz or a folder of .npy files.",
    ),
]


def _text(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def theory(
    data: Features = None,
    features: Annotated[str | None, _text("ARRAY", "X_train, as FILE.npy or FILE.npz:KEY.")] = None,
    labels: Annotated[str | None, _text("ARRAY", "y_train, for --features.")] = None,
    spectrum: Annotated[
        str | None,
        _text("NAME:D,…", "isotropic:D, power-law:D[,EXPONENT] or spiked:D[,SPIKES,STRENGTH]."),
    ] = None,
    covariance: Annotated[str | None, _text("ARRAY", "A d × d matrix, or d variances.")] = None,
    weights: Annotated[
        str | None,
        _text("ARRAY", "Outputs × d, for a spectrum or a covariance. Else a random unit vector."),
    ] = None,
    ks: Annotated[str | None, _text("K,K,…", "Numbers of concepts. [default: 1,2,5,…]")] = None,
    error: Annotated[
        str, _text("E,E,…", "Find how many concepts leave this share of the variance.")
    ] = "0.1,0.05,0.01",
    draws: Annotated[int, typer.Option(help="How many layers to simulate.")] = 100,
    seed: Annotated[int, typer.Option(help="Decides the layers and the validation split.")] = 0,
    widths: Annotated[
        str | None, _text("N,N,…", "Also measure the accuracy of a random layer of these widths.")
    ] = None,
    nec: o.Nec = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A head key, or use.features. Repeatable."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A folder for theory.json and plots.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
    overwrite: o.Overwrite = False,
) -> None:
    """How well random concepts imitate a classifier.

    Give features, whose linear probe is then the classifier, or --spectrum or --covariance.
    """
    if sum(map(bool, (data, features, spectrum, covariance))) != 1:
        raise CbmError(
            "Give one of DATA, --features, --spectrum and --covariance, as in "
            "`cbm theory --spectrum power-law:512`."
        )
    if bool(features) != bool(labels):
        raise CbmError("--features and --labels go together. Give both.")
    if weights and (data or features):
        raise CbmError("With features the classifier is their probe. Leave out --weights.")
    if (widths or changes) and (spectrum or covariance):
        raise CbmError("--widths and --set need features. Give DATA or --features.")
    if nec and not widths:
        raise CbmError("--nec is for the accuracy of random layers. Give their --widths too.")
    if foreign := [c for c in changes or [] if not c.startswith(("head.", "use.features"))]:
        raise CbmError(f"cbm theory takes only head settings and use.features, not {foreign[0]}.")

    from cbm_jax.analyses.random_cbl import theory_tables
    from cbm_jax.io.arrays import read_array, read_bundle
    from cbm_jax.io.outputs import Output
    from cbm_jax.io.store.importing import ARRAY_NAMES
    from cbm_jax.io.store.store import Store
    from cbm_jax.runs import theory as studies

    study = studies.TheoryStudy.checked(_values(ks), _values(error), draws, seed, _values(widths))
    config = o.configure(None, changes, nec=nec)
    output = out and Output(out, studies.FILES, overwrite)
    if spectrum:
        name, _, arguments = spectrum.partition(":")
        variances = studies.named_spectrum(name, o.parse_values(arguments) if arguments else [])
        result = studies.study_covariance(variances, spectrum, weights, study)
    elif covariance:
        result = studies.study_covariance(read_array(covariance), covariance, weights, study)
    elif features and labels:
        arrays = {"X_train": read_array(features), "y_train": read_array(labels)}
        result = studies.study_arrays(arrays, features, study, config)
    elif data and Store.exists(data):
        result = studies.study_store(Store(data), str(data), study, config)
    elif data:
        arrays = read_bundle(data, ("X_train", "y_train"), [n for n in ARRAY_NAMES if n[0] != "C"])
        result = studies.study_arrays(arrays, str(data), study, config)

    o.show(json.dumps(result.to_json(), indent=2) if as_json else theory_tables(result))
    if output:
        studies.write_results(result, output)
    if out and not as_json:
        o.show(f"The results are in {out}")


def _values(text: str | None) -> list[Any] | None:
    return None if text is None else o.parse_values(text)
