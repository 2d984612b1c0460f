"""Records a release for `end_to_end/test_releases.py`: its interface, and files that it saved.

Run it with a checkout of the release first on the path, and never edit what it wrote:

    PYTHONPATH=CHECKOUT python tests/record_release.py tests/fixtures/release-NAME

Every file is made by the release's own commands, from painted photos and tiny random models.
"""

import dataclasses
import enum
import inspect
import json
import os
import re
import shutil
import sys
import tempfile
import typing
import warnings
from pathlib import Path

import numpy as np
import typer
from PIL import Image

import cbm_jax
import cbm_jax.sklearn
from cbm_jax.cli import app
from cbm_jax.methods import METHODS
from cbm_jax.methods.settings import dotted
from cbm_jax.runs.config import Config

TINTS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
LISTS = {
    "fresh": ["green stain", "blue stain", "bright light"],
    "ripe": ["red stain", "bright light", "dim light"],
    "stale": ["green stain", "blue stain", "dim light"],
}
PHOTOS = {
    "images": "slides.csv",
    "embed": {"backbone": "backbone", "crops": 1},
    "annotate": {"detector": "detector"},
    "encode": {"model": "encoder", "grid": 2},
}
COLUMNS = {"group": "patient", "concepts": ["stain", "bright"]}
ONE_CLASS = {"store": "store", "concepts": "concepts.json", "table": COLUMNS | {"label": "state"}}
SEVERAL_LABELS = {
    "store": "multilabel-store",
    "table": COLUMNS | {"label": "findings", "separator": "|"},
}
QUICK = {"epochs": 30, "learning_rate": 0.02}
TRUE_LABELS = {"method": "located-cbm", "train": QUICK | {"labels": "truth", "ridge": 1}}
RUNS = {
    "grouped": ONE_CLASS | {"method": "supervised", "train": QUICK},
    "joint": ONE_CLASS | {"method": "supervised", "train": QUICK | {"scheme": "joint"}},
    "located": ONE_CLASS | {"method": "located-cbm", "places": "places.csv", "train": QUICK},
    "located-grouped": ONE_CLASS | TRUE_LABELS,
    "vlg-cbm": ONE_CLASS | {"train": QUICK | {"hidden_layers": 1, "labels": "combined"}},
    "lf-cbm": ONE_CLASS
    | {"method": "lf-cbm", "train": QUICK | {"activation_cutoff": -1, "fit_cutoff": -1}},
    **{m: ONE_CLASS | {"method": m, "train": QUICK} for m in ("cf-cbm", "cdm", "labo", "lm4cv")},
    **{m: ONE_CLASS | {"method": m} for m in ("random", "probe")},
    "multilabel": SEVERAL_LABELS | {"method": "supervised", "train": QUICK},
    "located-multilabel": SEVERAL_LABELS | TRUE_LABELS,
}
# Members whose names the manual uses only for something else.
NAMESAKES = re.compile(r"(Model\.(measure|names)|Data\.(array|source|table)|Evidence\.to_json)$")
KEPT_WHOLE = ("grouped", "studies")  # elsewhere pages and plots are dropped, as they are large


def describe_interface():
    """Every name, command and setting, with what it takes."""
    settings = {name: dotted(Config(method=name).model_dump(mode="json")) for name in METHODS}
    return {
        "python": dict(describe_python()),
        "commands": dict(describe_command("cbm", typer.main.get_command(app))),
        "config": settings,
    }


def describe_python():
    """Each public name and member with its parameters, or with `None` if it cannot be called."""
    for path, value in public_names().items():
        if not inspect.isclass(value):
            yield path, parameters(value) if callable(value) else None
            continue
        is_users_to_build = not (issubclass(value, Exception) or path.endswith("Model"))
        yield path, parameters(value) if is_users_to_build else None
        if dataclasses.is_dataclass(value):
            yield from ((f"{path}.{field.name}", None) for field in dataclasses.fields(value))
        ours = [base for base in value.__mro__ if base.__module__.startswith("cbm_jax")]
        for name in {name for base in ours for name in vars(base) if name[0] != "_"}:
            member = getattr(value, name)
            yield f"{path}.{name}", parameters(member) if inspect.isfunction(member) else None


def public_names():
    public = {f"cbm_jax.{name}": getattr(cbm_jax, name) for name in cbm_jax.__all__}
    for module in (cbm_jax.nn, cbm_jax.theory, cbm_jax.sklearn):
        defined = [
            name
            for name, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__ and name[0] != "_"
        ]
        names = getattr(module, "__all__", defined)
        public |= {f"{module.__name__}.{name}": getattr(module, name) for name in names}
    return public


def promised_interface():
    """The interface, without the members of classes that the release's manual does not show.

    A member is shown if the manual uses it, or if its class lists it under "Attributes".
    """
    checkout, public = Path(cbm_jax.__file__).parents[1], public_names()
    pages = [checkout / "README.md", *checkout.glob("docs/*.md")]
    manual = "".join(page.read_text() for page in pages if page.name != "architecture.md")
    manual += "".join(inspect.getdoc(value) or "" for value in public.values())
    used = set(re.findall(r"(?:[\w)\]`]\.|^\| `|`, `)([a-z]\w*)", manual, re.MULTILINE))
    used |= set(re.findall(r"(?:`|def )(\w+)\(", manual))

    def is_shown(path):
        owner, _, member = path.rpartition(".")
        if path in public or (member in used and not NAMESAKES.search(path)):
            return True
        bases = (base.__doc__ or "" for base in public[owner].__mro__)
        return any(re.search(rf"^ +{member}:|`{member}`", text, re.MULTILINE) for text in bases)

    interface = describe_interface()
    return interface | {"python": {k: v for k, v in interface["python"].items() if is_shown(k)}}


def parameters(function):
    """Each as `NAME` or `NAME=DEFAULT`, after a `*` if it can only be given by keyword."""
    stars = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "**"}
    return [
        stars.get(each.kind.name, "")
        + each.name
        + ("" if each.default is each.empty else f"={each.default!r}")
        for each in inspect.signature(function).parameters.values()
    ]


def describe_command(path, command):
    """For each command, what each spelling of an option or each argument takes."""
    described, position = {}, 0
    for option in command.params:
        is_argument = option.param_type_name == "argument"
        position += is_argument
        names = [f"argument {position}"] if is_argument else option.opts + option.secondary_opts
        facts = {
            "required": option.required,
            "default": None if option.default is None else str(option.default),
            "flag": getattr(option, "is_flag", False),
            "repeats": option.multiple or option.nargs == -1,
            "choices": choices_of(typing.get_type_hints(command.callback)[option.name]),
        }
        described |= {name: {key: fact for key, fact in facts.items() if fact} for name in names}
    yield path, described
    for name, inner in getattr(command, "commands", {}).items():
        yield from describe_command(f"{path} {name}", inner)


def choices_of(annotation):
    if isinstance(annotation, enum.EnumType):
        return [choice.value for choice in annotation]
    if isinstance(annotation, str):  # within a `Literal`
        return [annotation]
    return [choice for inner in typing.get_args(annotation) for choice in choices_of(inner)]


def paint_slides():
    """A slide is ripe if red, and else fresh or stale by its light. A patient has two."""
    rng, rows, places = np.random.default_rng(0), [], ["path,part,x,y"]
    Path("slides").mkdir()
    for i in range(72):
        tint, is_bright, path = list(TINTS)[i % 3], i % 2, f"slides/{i}.png"
        pixels = np.multiply(TINTS[tint], 0.5 + 0.7 * is_bright) + rng.normal(0, 30, (32, 32, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
        state = "ripe" if tint == "red" else ["stale", "fresh"][is_bright]
        findings = "|".join(["Rust"] * (tint == "red") + ["Glare"] * is_bright)
        split = "train" if i < 60 else "test"
        rows.append(f"{path},{split},p{i // 2},{state},{findings},{tint},{is_bright}")
        places.append(f"{path},stain,0.25,0.75")
    header = "path,split,patient,state,findings,stain,bright"
    Path("slides.csv").write_text("\n".join([header, *rows]))
    Path("places.csv").write_text("\n".join(places))
    Path("concepts.json").write_text(json.dumps(LISTS))


def calls_of(run, inputs):
    """For each classifier of a run, the arguments that make its model decide on `inputs`."""
    method = json.loads(Path(run, "run.json").read_text())["config"]["method"]
    if method in ("cf-cbm", "cdm"):
        low = {"low": ((inputs["embeddings"], inputs["patches"]), {})} if method == "cf-cbm" else {}
        return {"high": ((inputs["embeddings"],), {})} | low
    field = {"labo": "embeddings", "lm4cv": "embeddings", "located-cbm": "tokens"}
    X = inputs[field.get(method, "features")]
    dense = ["dense"] if method in ("labo", "probe") or Path(run).name == "joint" else []
    return {str(nec): ((X,), {"nec": nec}) for nec in [*cbm_jax.load(run).heads, *dense]}


def decisions_of(run, inputs):
    """By each classifier, the labels of all `inputs`, and the explanations of the first three."""
    model, found = cbm_jax.load(run), {}
    for key, (arrays, head) in calls_of(run, inputs).items():
        explanations = model.explain(*(array[:3] for array in arrays), **head)
        found[key] = {
            "predicted": model.predict(*arrays, **head).tolist(),
            "explained": [
                terms(each) for why in explanations for each in getattr(why, "each", [why])
            ],
        }
    return found


def terms(why):
    """What an explanation adds up, and where its reasons are."""
    found = {"label": why.label, "logit": why.logit, "bias": why.bias, "remainder": why.remainder}
    found |= {"probability": why.probability, "threshold": getattr(why, "threshold", None)}
    for reason in why.reasons:
        found[f"contribution of {reason.concept}"] = reason.contribution
        if point := getattr(reason, "point", None):
            found |= {f"x of {reason.concept}": point[0], f"y of {reason.concept}": point[1]}
    return found


def cbm(*words):
    app([str(word) for word in words], standalone_mode=False)


def record_runs():
    """Returns the names of their folders."""
    for name, settings in RUNS.items():
        cbm_jax.run(**PHOTOS, **settings, out=name, nec=[1, 2])
    cbm("ban", "grouped", "bright", "--out", "banned")
    cbm_jax.load("located").save("saved")
    cbm("audit", "grouped")
    cbm("correct", "grouped")
    cbm("evaluate", "grouped", "--shifted", "store")
    runs = [*RUNS, "banned", "saved"]
    for run in runs:
        cbm("export", run, "--out", f"{run}/export", "--no-activations")
    return runs


def record_studies(data):
    """A folder of each other command that writes one."""
    splits = {"train": data.train, "test": data.test}
    arrays = {f"X_{name}": split.features[:, :6] for name, split in splits.items()}
    arrays |= {f"y_{name}": split.class_indices for name, split in splits.items()}
    np.savez("arrays.npz", **arrays)
    study = ("--store", "store", "--nec", 1, "--out")
    cbm("sweep", "--set", "method=random", "--grid", "seed=0,1", *study, "studies/sweep")
    cbm("compare", "--methods", "random", "--seeds", 0, *study, "studies/compare")
    cbm("anec", "arrays.npz", "--nec", 1, "--out", "studies/anec")
    cbm("theory", "--spectrum", "isotropic:8", "--draws", 2, "--out", "studies/theory")


def record(folder):
    import tiny_encoders
    import tiny_models

    paint_slides()
    tiny_models.vision("backbone")
    tiny_models.owl("detector")
    tiny_encoders.siglip("encoder")
    runs, data = record_runs(), cbm_jax.load_data("store")
    record_studies(data)

    fields = ("features", "embeddings", "patches", "tokens")
    expected = {name: np.array(getattr(data.test, name)) for name in fields}
    decisions = {run: decisions_of(run, expected) for run in runs}
    for run in runs:
        for key, (arrays, head) in calls_of(run, expected).items():
            expected[f"{run} {key}"] = cbm_jax.load(run).logits(*arrays, **head)

    for name in [*runs, "store", "multilabel-store", "studies"]:
        large = [] if name in KEPT_WHOLE else ["*.html", "*.png"]
        shutil.copytree(name, folder / name, ignore=shutil.ignore_patterns(".*.lock", *large))
    shutil.copy("arrays.npz", folder)
    np.savez_compressed(folder / "expected.npz", **expected)
    for name, content in {"decisions": decisions, "interface": promised_interface()}.items():
        (folder / f"{name}.json").write_text(json.dumps(content, sort_keys=True) + "\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    fixtures = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory(prefix="cbm-release-") as scratch:
        os.chdir(scratch)
        record(fixtures)
