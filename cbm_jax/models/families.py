"""The families of models by name, and any model as a description and plain arrays."""

from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from cbm_jax.data.groups import ConceptGroup
from cbm_jax.data.origin import Json
from cbm_jax.errors import CbmError
from cbm_jax.models.familiarity import Familiarity
from cbm_jax.models.gated.model import GatedModel
from cbm_jax.models.located import LocatedModel
from cbm_jax.models.model import Model
from cbm_jax.models.names import Names
from cbm_jax.models.provenance import Provenance
from cbm_jax.models.sparse.model import ConceptModel
from cbm_jax.solver.history import CoefficientPath
from cbm_jax.tasks import Calibration, task_of

Family = TypeVar("Family", bound=type[Model])

FAMILIES: dict[str, type[Model]] = {
    family.kind: family for family in (ConceptModel, GatedModel, LocatedModel)
}
"""By the `kind` that a saved model names."""


def register_family(family: Family) -> Family:
    """Make a subclass of `Model` known to `load`, by its `kind`. It can be used as a decorator.

    Registering a kind again replaces your earlier family. `docs/extending.md` has an example.
    """
    if not (isinstance(family, type) and issubclass(family, Model) and "kind" in vars(family)):
        raise CbmError(
            'A family is a subclass of Model with a name of its own, as in kind = "mine".'
        )
    if missing := sorted(family.__abstractmethods__):
        raise CbmError(f"{family.__name__} must define {', '.join(missing)}.")
    known = FAMILIES.get(family.kind, family)
    if known is not family and known.__module__.startswith("cbm_jax."):
        raise CbmError(f"{family.kind} is a built-in family. Give yours another kind.")
    FAMILIES[family.kind] = family
    return family


def to_saved(model: Model) -> tuple[Json, dict[str, Any]]:
    """What the family saves, together with what every model has."""
    if type(model) is not FAMILIES.get(getattr(model, "kind", "")):
        name = type(model).__name__
        raise CbmError(f"This model could not be loaded again. Call cbm.register_family({name}).")
    (description, arrays), (concepts, classes, groups, task) = model.saved(), model.names
    names = {"concepts": concepts, "classes": classes, "groups": [g._asdict() for g in groups]}
    shared: Json = {
        "calibration": {key: model.calibration(key)._asdict() for key in model.classifiers}
    }
    if model.familiarity:
        shared["familiarity"] = model.familiarity._asdict()
    if model.provenance.path:
        shared["path"] = model.provenance.path.to_arrays()
    about = {"kind": model.kind, **names, "multilabel": task.multilabel}
    return about | description, arrays | jax.tree.map(np.asarray, shared)


def from_saved(description: Json, arrays: dict[str, Any], provenance: Provenance) -> Model:
    """The inverse of `to_saved`. It also reads the earlier formats, which had no calibration."""
    if (family := FAMILIES.get(description["kind"])) is None:
        raise CbmError(
            f"This model is of the family {description['kind']!r}, which is not built in. Import "
            "its class, and call cbm.register_family with it before loading."
        )
    names = Names(
        description.get("concepts", []),
        description["classes"],
        [ConceptGroup(**group) for group in description.get("groups", ())],
        task_of(description.get("multilabel", False)),
    )
    own, none = dict(arrays), Calibration.none(len(names.classes))
    calibration = {k: none._replace(thresholds=t) for k, t in own.pop("thresholds", {}).items()}
    calibration |= {key: Calibration(**each) for key, each in own.pop("calibration", {}).items()}
    familiarity = Familiarity(**own.pop("familiarity")) if "familiarity" in own else None
    if "path" in own:
        provenance = replace(provenance, path=CoefficientPath.from_arrays(own.pop("path")))
    model = family.from_saved(description, own, names, provenance)
    return model.with_fitted(calibration, familiarity)


def to_exported(model: Model) -> tuple[Json, dict[str, Any]]:
    """What the family exports, together with every classifier's calibration."""
    description, arrays = model.exported()
    calibration = {key: model.calibration(key) for key in model.classifiers}
    shared = {
        "thresholds": {key: each.thresholds for key, each in calibration.items()},
        "calibration": {k: {"scale": c.scale, "shift": c.shift} for k, c in calibration.items()},
    }
    about = {"classes": model.classes, "concepts": model.concepts, "multilabel": model.multilabel}
    return {key: value for key, value in about.items() if value} | description, arrays | shared
