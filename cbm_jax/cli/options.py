"""Options that several commands share, and printing."""

import functools
import inspect
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console, RenderableType

from cbm_jax.errors import CbmError
from cbm_jax.io.remote import with_urls
from cbm_jax.methods import DEFAULT_METHOD, METHOD_FOR_PHOTOS, METHODS

if TYPE_CHECKING:
    from cbm_jax.runs.config import Config

ConfigFile = Annotated[
    Path | None, typer.Argument(metavar="[CONFIG]", help="A TOML file. Options override it.")
]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
Images = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH",
        help="Class folders, CUB's folder, tfds:NAME, or a table of images. Repeat it for a table "
        "of each split, or name their folder.",
    ),
]
Concepts = Annotated[Path | None, typer.Option(help="Concepts by class (JSON), or a flat list.")]
Store = Annotated[Path | None, typer.Option(help="The store of precomputed arrays.")]
Out = Annotated[Path | None, typer.Option(help="The folder for the results.")]
Preset = Annotated[
    str | None, typer.Option(help="The models: light (the default), or paper for VLG-CBM's.")
]
Backbone = Annotated[
    str | None, typer.Option(help="Replaces the preset's, as in timm:resnet18.a1_in1k.")
]
Checkpoint = Annotated[Path | None, typer.Option(help="Local weights for the backbone.")]
Detector = Annotated[
    str | None, typer.Option(help="Replaces the preset's: a hub name or a folder.")
]
Prompts = Annotated[
    str | None,
    typer.Option(help="Ask each image about its own class's concepts, or all: class | all."),
]
Device = Annotated[
    str | None, typer.Option(help="For PyTorch. By default the GPU, if there is one.")
]
Method = Annotated[
    str | None,
    typer.Option(
        help=f"One of {', '.join(METHODS)}. "
        f"[default: {METHOD_FOR_PHOTOS} from photos, else {DEFAULT_METHOD}]",
    ),
]
MovedStore = Annotated[Path | None, typer.Option(help="Where the run's store is, if it has moved.")]
Truth = Annotated[
    Path | None,
    typer.Option(help="True concept labels: a table, a folder of them, or CUB's folder."),
]
Truths = Annotated[
    list[Path] | None,
    typer.Option(help="True concept labels: a table, a folder of them, or CUB's. Repeatable."),
]
Places = Annotated[
    Path | None, typer.Option(help="True points or boxes of concepts: a CSV, or CUB's folder.")
]
Seed = Annotated[int | None, typer.Option(help="Decides the validation split and the training.")]
Nec = Annotated[str | None, typer.Option(metavar="N,N,…", help="The targets. [default: 5,10,…,30]")]
Grid = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=V,V,…", help="An axis, as in train.threshold=0.1,0.2. Repeatable."),
]
Folds = Annotated[int | None, typer.Option(help="Validate on each of this many folds.")]
Methods = Annotated[
    str | None, typer.Option(metavar="M,M,…", help="By default all that the store can serve.")
]
Seeds = Annotated[str | None, typer.Option(metavar="N,N,…", help="[default: 0,1,2]")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the results in --out.")]
Changes = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Any config key, as in train.epochs=20. Repeatable."
    ),
]

# The options that each stand for a key of the config.
_OF_CONFIG = {
    "images": Images,
    "concepts": Concepts,
    "truth": Truths,
    "places": Places,
    "out": Out,
    "store": Store,
    "preset": Preset,
    "method": Method,
    "backbone": Backbone,
    "checkpoint": Checkpoint,
    "detector": Detector,
    "prompts": Prompts,
    "device": Device,
    "nec": Nec,
    "seed": Seed,
    "grid": Grid,
    "folds": Folds,
    "methods": Methods,
    "seeds": Seeds,
}
_LIST_KEYS = {"nec": "nec", "methods": "compare.methods", "seeds": "compare.seeds"}


def with_config(names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command CONFIG, `--set` and the named options. It gets them as its `config`."""
    shared = {"file": ConfigFile, **{n: _OF_CONFIG[n] for n in names.split()}, "changes": Changes}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command, assigned=("__name__", "__doc__"))
        def parsed(**given: Any) -> None:
            command(configure(**{name: given.pop(name) for name in shared}), **given)

        config, *own = inspect.signature(command).parameters.values()
        added = [config.replace(name=n, annotation=a, default=None) for n, a in shared.items()]
        parsed.__signature__ = inspect.Signature(added + own)  # type: ignore[attr-defined]
        parsed.__annotations__ = {each.name: each.annotation for each in added + own}
        return parsed

    return decorate


def configure(file: Path | None, changes: list[str] | None, **options: Any) -> "Config":
    """The config in `file`, changed by `--set` and then by the named options."""
    from cbm_jax.runs.config import config_of

    lists = {key: options.pop(name, None) for name, key in _LIST_KEYS.items()}
    axes = _split_pairs(options.pop("grid", None), "--grid")
    lists |= {f"sweep.grid.{key}": text for key, text in axes.items()}
    options |= {key: parse_values(text) for key, text in lists.items() if text is not None}
    options["sweep.folds"] = options.pop("folds", None)
    given = {name: value for name, value in options.items() if value is not None}
    pairs = _split_pairs(changes, "--set").items()
    return config_of(file, {key: _parse_value(text) for key, text in pairs} | given)


def _split_pairs(texts: list[str] | None, option: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or []:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise CbmError(f"{option} takes KEY=VALUE, not {text!r}.")
        if pairs.get(key := key.strip(), value) != value:
            raise CbmError(f"{option} gives {key} twice, as {pairs[key]} and {value}. Keep one.")
        pairs[key] = value
    return pairs


def parse_values(text: str) -> list[Any]:
    return [_parse_value(part) for part in text.strip("[]").split(",")]


def _parse_value(text: str) -> Any:
    """A TOML value; anything else is a string, so that it needs no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()


def show(result: RenderableType) -> None:
    """Print a result on standard output; of several hosts, the first does."""
    from cbm_jax import devices, progress

    if devices.is_main_host():
        console = Console(markup=False, highlight=False, emoji=False)
        result = with_urls(result) if isinstance(result, str) else result
        with progress.printing():
            console.print(result, soft_wrap=isinstance(result, str))
