"""Every command, option, config key and name that the manual shows is tried, in prose too."""

import fnmatch
import pkgutil
import re
import tomllib
from functools import cache

import pytest
import typer
from helpers import ROOT

import cbm_jax
from cbm_jax.cli import app
from cbm_jax.methods import METHODS
from cbm_jax.methods.settings import dotted
from cbm_jax.runs.config import Config, read_config

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SECTIONS = [key for key, value in Config().model_dump().items() if isinstance(value, dict)]
KEY = rf"(?<![\w./-])((?:{'|'.join(SECTIONS)})\.[a-z_0-9]+)\b"
FILE_SUFFIXES = ("csv", "json", "png", "py", "md", "npy", "npz", "txt")
OTHER_PROGRAM = re.compile(r"\b(curl|git|make|pip|pytest|python|sbatch|srun|uv) ")


@cache
def text_under(pattern):
    return "".join(path.read_text(encoding="utf-8") for path in ROOT.glob(pattern))


def options_of(command):
    return {name for p in command.params for name in (*p.opts, *p.secondary_opts)} | {"--help"}


def every_option(command):
    return options_of(command).union(*map(every_option, getattr(command, "commands", {}).values()))


@cache
def program():
    return typer.main.get_command(app)


def bad_options(code):
    """After `cbm COMMAND`, an option is that command's. Alone, it is any command's or script's."""
    command, flags = program(), re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", code)
    if not code.startswith("cbm "):
        known = every_option(command) | {*re.findall(r"--[a-z-]+", text_under("scripts/*.py"))}
        return [] if OTHER_PROGRAM.search(code) else [f for f in flags if f not in known]
    known = options_of(command)
    words = [word for word in code.split()[1:] if re.fullmatch("[a-z]+", word) and word != "auto"]
    while words and hasattr(command, "commands"):
        if (command := command.commands.get(word := words.pop(0))) is None:
            return [f"cbm {word}"]
        known |= every_option(command)
    return [flag for flag in flags if flag not in known]


def is_accepted(settings):
    """Whether some method's config takes these keys with these values."""
    for method in METHODS:
        try:
            read_config(None, {"method": method} | settings)
        except cbm_jax.CbmError:
            continue
        return True
    return False


@cache
def every_key():
    tables = (Config(method=method).model_dump() for method in METHODS)
    return {k for t in tables for k in (*t, *(f"{s}.{key}" for s in SECTIONS for key in t[s]))}


def parsed(text):
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip("'\"")


def bad_keys(code):
    shown = [key for key in re.findall(KEY, code) if key.rpartition(".")[2] not in FILE_SUFFIXES]
    bad = [key for key in shown if key not in every_key() and not is_attribute(key)]
    pairs = re.findall(r"--set '?([a-z_.0-9]+)=([^\s']+)", code)
    pairs += re.findall(rf"^{KEY} = (.+)", code)
    values = [(key, parsed(text)) for key, text in pairs if not re.fullmatch("[A-Z,…]+", text)]
    return bad + [f"{key}={value}" for key, value in values if not is_accepted({key: value})]


def with_subclasses(kind):
    return [kind, *(each for sub in kind.__subclasses__() for each in with_subclasses(sub))]


def is_attribute(name):
    """The manual calls a `Model` model, and a `Head` head."""
    variable, attribute = name.split(".")
    kinds = {"model": cbm_jax.Model, "head": cbm_jax.Head}
    return variable in kinds and any(
        hasattr(kind, attribute) or attribute in getattr(kind, "__annotations__", ())
        for kind in with_subclasses(kinds[variable])
    )


def exists(name):
    try:
        pkgutil.resolve_name(re.sub(r"^cbm\b", "cbm_jax", name))
    except (ImportError, AttributeError):
        return False
    return True


def bad_names(code):
    project = tomllib.loads(text_under("pyproject.toml"))["project"]
    bad = [n for n in re.findall(r"(?<![\w./-])cbm(?:_jax)?(?:\.\w+)+", code) if not exists(n)]
    of_models = re.findall(r"(?<![\w./-])model\.(?!json|onnx|safetensors|py)\w+", code)
    bad += [name for name in of_models if not is_attribute(name)]
    sources = text_under("cbm_jax/**/*.py") + text_under("tests/conftest.py")
    bad += [name for name in re.findall(r"CBM_JAX_\w+", code) if f'"{name}"' not in sources]
    extras = ",".join(re.findall(r'"\.\[([a-z0-9,]+)\]"', code)).split(",")
    bad += [name for name in extras if name and name not in project["optional-dependencies"]]
    paths = re.findall(r"(?<![\w./-])(?:configs|scripts|tests|cbm_jax)/[\w/]+\.\w+", code)
    return bad + [path for path in paths if not (ROOT / path).exists()]


def mistakes_in(text):
    """What the text shows in inline code, shell commands and TOML, but does not exist."""
    blocks = re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL)
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    codes = [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", prose)]
    for language, block in blocks:
        lines = block.replace("\\\n", " ").splitlines() if language == "sh" else []
        lines = [line.strip() for line in lines if not line.startswith("#")]
        codes += [re.sub('^.*?[ "](?=cbm )', "", re.split(" [#>&|]", line)[0]) for line in lines]
    bad = [each for c in codes for each in (*bad_options(c), *bad_keys(c), *bad_names(c))]
    configs = [block for language, block in blocks if language == "toml"]
    return bad + [block for block in configs if not is_accepted(dotted(tomllib.loads(block)))]


def test_the_judge_finds_what_does_not_exist():
    good = "`cbm run --seed 1` `--top` `head.nec = [3]` `head.kkt` `cbm.fit` `model.explain(X)`"
    bad = [
        *("--shard", "cbm fly", "--no-such", "annotate.outputs", "train.epochs=-1"),
        *("cbm.theory.nothing", "model.nothing", "CBM_JAX_NOTHING", "configs/nothing.toml"),
    ]
    written = {"--shard": "cbm run --shard", "train.epochs=-1": "--set train.epochs=-1"}
    text = " ".join([good, *(f"`{written.get(each, each)}`" for each in bad)])
    assert mistakes_in(f"{text}\n```toml\nsead = 1\n```") == [*bad, "sead = 1\n"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_shows_exists(page):
    assert mistakes_in(page.read_text(encoding="utf-8")) == []


def test_the_table_of_keys_has_only_keys():
    table = re.search(r"^\| Key \|.*?\n\n", text_under("docs/config.md"), re.DOTALL | re.MULTILINE)
    cells = " ".join(row.split("|")[1] for row in table[0].strip().splitlines())
    assert len(keys := re.findall("`([^`]+)`", cells)) > 40
    assert [key for key in keys if not fnmatch.filter(every_key(), key)] == []
