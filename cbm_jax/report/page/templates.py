"""Filling a page's template, with its styles and scripts inline. This needs no JAX."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

_STYLES = ("base", "charts", "browse", "decision")
# In this order, and before a page's own: the scripts share one scope.
_DECISION_VIEW = (
    *("data", "task", "groups", "model", "gates", "address", "steadiness", "elements"),
    *("patches", "intervention", "reasons", "decision"),
)


def filled(template: str, scripts: Sequence[str], **values: Any) -> str:
    """The page's text. It has the scripts of the decision view, and then `scripts`."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string(str(_read(template))).render(
        styles=[_read(f"styles/{name}.css") for name in _STYLES],
        scripts=[_read(f"scripts/{name}.js") for name in (*_DECISION_VIEW, *scripts)],
        **values,
    )


def _read(name: str) -> Markup:
    return Markup(files(__package__).joinpath(name).read_text(encoding="utf-8"))
