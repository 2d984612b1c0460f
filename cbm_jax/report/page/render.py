"""From a survey to the page's text."""

from cbm_jax.analyses.corrections.curves import Corrections
from cbm_jax.data.origin import Json
from cbm_jax.report.page import overview
from cbm_jax.report.page.content import page_content
from cbm_jax.report.page.names import without_folders
from cbm_jax.report.page.templates import filled
from cbm_jax.report.results import HANDFUL
from cbm_jax.report.survey import Survey

_SCRIPTS = ("charts", "lists", "overview", "gallery", "concepts", "classes", "main")


def render(name: str, survey: Survey, audit: Json | None, corrections: Corrections | None) -> str:
    overviews = {
        key: overview.Overview.of(survey, key, audit is not None) for key in survey.classifiers
    }
    charted = {
        "corrections": corrections,
        "reliability": {key: each.reliability for key, each in overviews.items()},
    }
    return filled(
        "template.html",
        _SCRIPTS,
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
    )


def _verdict(audit: Json) -> list[str]:
    """The audit's verdict, without the folder of a local detector."""
    detector = (audit.get("labels") or {}).get("model") or ""
    return [text.replace(detector, without_folders(detector)) for text in audit["verdict"]]
