"""From a survey to the page's text."""

from importlib.resources import files

import jinja2
from markupsafe import Markup

from cbm_jax.analyses.corrections import Corrections
from cbm_jax.data.origin import Json
from cbm_jax.report.page import overview
from cbm_jax.report.page.content import page_content
from cbm_jax.report.page.names import without_folders
from cbm_jax.report.results import HANDFUL
from cbm_jax.report.survey import Survey

# In this order: the scripts share one scope.
_STYLES = ("base", "charts", "browse", "decision")
_SCRIPTS = (
    *("data", "task", "groups", "model", "gates", "address", "steadiness", "elements"),
    *("charts", "lists", "patches", "intervention", "reasons", "decision"),
    *("overview", "gallery", "concepts", "classes", "main"),
)


def render(name: str, survey: Survey, audit: Json | None, corrections: Corrections | None) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    overviews = {
        key: overview.Overview.of(survey, key, audit is not None) for key in survey.classifiers
    }
    charted = {
        "corrections": corrections,
        "reliability": {key: each.reliability for key, each in overviews.items()},
    }
    return environment.from_string(_read("template.html")).render(
        name=name,
        metrics=survey.metrics,
        model=survey.model,
        handful=HANDFUL,
        overviews=overviews,
        tables=overview.tables(survey),
        facts=overview.facts(survey),
        settings=overview.settings(survey.model.provenance),
        verdict=_verdict(audit) if audit else [],
        content=page_content(survey, audit) | charted,
        styles=[Markup(_read(f"styles/{file}.css")) for file in _STYLES],
        scripts=[Markup(_read(f"scripts/{file}.js")) for file in _SCRIPTS],
    )


def _verdict(audit: Json) -> list[str]:
    """The audit's verdict, without the folder of a local detector."""
    detector = (audit.get("labels") or {}).get("model") or ""
    return [text.replace(detector, without_folders(detector)) for text in audit["verdict"]]


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
