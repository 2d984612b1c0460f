"""One file for each method, which turns `ConceptData` into a model, and the registry of them."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import TYPE_CHECKING

from cbm_jax.errors import CbmError

if TYPE_CHECKING:
    from cbm_jax.methods.base import Method

# Each method's module, which defines `METHOD`. It is imported on first use, so that the command
# line can list the names without loading JAX.
_MODULES = {
    "vlg-cbm": "vlg",
    "located-cbm": "located",
    "cf-cbm": "cf_cbm",
    "cdm": "cdm",
    "lf-cbm": "lf_cbm",
    "labo": "labo",
    "lm4cv": "lm4cv",
    "supervised": "supervised",
    "cem": "cem",
    "pcbm": "pcbm",
    "random": "random_layer",
    "probe": "probe",
}
METHOD_FOR_PHOTOS, DEFAULT_METHOD = "located-cbm", "vlg-cbm"  # the second is for arrays

_registered: dict[str, "Method"] = {}


class _Registry(Mapping[str, "Method"]):
    def __getitem__(self, name: str) -> "Method":
        if name in _MODULES:
            return import_module(f"{__name__}.{_MODULES[name]}").METHOD
        return _registered[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*_MODULES, *_registered])

    def __len__(self) -> int:
        return len(_MODULES) + len(_registered)


METHODS = _Registry()


def register_method(name: str, method: "Method") -> None:
    """Make a method of your own known to `fit`, `sweep`, `compare`, `audit` and the reports.

    Registering a name again replaces your earlier method. `docs/extending.md` has an example.
    """
    if name in _MODULES:
        raise CbmError(f"{name} is a built-in method. Give yours another name.")
    _registered[name] = method
