"""What the layout of the code promises, beyond the layers that import-linter holds."""

import ast

from helpers import ROOT, python

from cbm_jax.methods import METHODS
from cbm_jax.models.families import FAMILIES

SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted(ROOT.glob("cbm_jax/**/*.py"))
}
FAMILY_NAMES = {family.__name__ for family in FAMILIES.values()}


def switches_in(tree):
    """The lines that compare a method or a model's kind with a name, or ask for a model's class."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare | ast.Match):
            subject = ast.unparse(node.subject if isinstance(node, ast.Match) else node)
            texts = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
            if ("method" in subject and texts & {*METHODS}) or (
                "kind" in subject and texts & {*FAMILIES}
            ):
                yield node.lineno
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
            classes = ast.unparse(node.args[1])
            if any(name in classes for name in FAMILY_NAMES):
                yield node.lineno


def test_nothing_switches_on_a_methods_name_or_a_models_class():
    planted = 'run.method in ("cdm", "x")\nisinstance(m, GatedModel | int)\nm.kind == "gated"'
    assert sorted(switches_in(ast.parse(planted))) == [1, 2, 3]
    assert [f"{name}:{line}" for name, tree in SOURCES.items() for line in switches_in(tree)] == []


def test_the_package_and_the_help_load_nothing_heavy():
    program = (
        "import sys, contextlib, cbm_jax\n"
        "heavy = {'jax', 'torch', 'matplotlib', 'pydantic'}\n"
        "assert not heavy & {*sys.modules}\n"
        "from cbm_jax.cli import main\n"
        "with contextlib.suppress(SystemExit): main(['--help'])\n"
        "assert not (heavy - {'pydantic'}) & {*sys.modules}"
    )
    assert "Usage: cbm" in python("-c", program)


def test_the_solver_loads_nothing_that_only_stores_and_models_need():
    program = "import sys; from cbm_jax import fit_at_nec; print(*sys.modules)"
    assert not {"pyarrow", "pydantic", "scipy.optimize"} & set(python("-c", program).split())
