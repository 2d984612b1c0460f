"""`make` installs known versions that the project allows, and the core declares what it imports."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from helpers import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
PYTHONS = re.findall(r"Python :: (3\.\d+)", " ".join(PROJECT["classifiers"]))
EXTRAS = PROJECT["optional-dependencies"]


def requirements(lines, **machine):
    """Those that hold on `machine`. A line that is none, such as an index's address, raises."""
    parsed = [Requirement(line) for line in lines if not line.startswith("#")]
    return {
        canonicalize_name(each.name): each.specifier
        for each in parsed
        if each.name != PROJECT["name"] and (not each.marker or each.marker.evaluate(machine))
    }


@pytest.mark.parametrize("system", ["linux", "darwin"])
@pytest.mark.parametrize("python", PYTHONS)
def test_every_dependency_has_a_known_version_that_the_project_allows(python, system):
    machine = {"python_full_version": f"{python}.0", "sys_platform": system}
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    known = {name: str(pin)[2:] for name, pin in requirements(lines, **machine).items()}
    for extra in ([], *EXTRAS.values()):
        needed = requirements(PROJECT["dependencies"] + extra, **machine)
        wrong = [name for name in needed if name not in known or known[name] not in needed[name]]
        assert wrong == [], "Run `make constraints`."


def test_the_declared_packages_are_those_that_are_imported():
    modules = set()
    for path in ROOT.glob("cbm_jax/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    modules -= {*sys.stdlib_module_names, "cbm_jax"}
    owners = packages_distributions()
    imported = {canonicalize_name(name) for module in modules for name in owners.get(module, ())}
    core = requirements(PROJECT["dependencies"])
    optional = requirements([line for extra in EXTRAS.values() for line in extra])
    assert sorted(core.keys() - imported) == []
    assert sorted(imported - core.keys() - optional.keys()) == []


@pytest.mark.parametrize(("refused", "installs"), [("nothing", 1), ("constraints.txt", 2)])
def test_make_lets_pip_choose_only_if_the_known_versions_fail(tmp_path, refused, installs):
    for name in ("pyproject.toml", "constraints.txt", "cbm_jax"):
        (tmp_path / name).symlink_to(ROOT / name)
    python = tmp_path / ".venv" / "bin" / "python"
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\necho "$*" >>calls\n! echo "$*" | grep -q {refused}\n')
    python.chmod(0o755)
    command, path = ["make", "-s", "-f", ROOT / "Makefile", ".venv/.core"], os.environ["PATH"]
    made = subprocess.run(command, cwd=tmp_path, env={"PATH": path}, capture_output=True, text=True)
    calls = (tmp_path / "calls").read_text().splitlines()
    assert (made.returncode, len(calls)) == (0, installs)
    assert ["--constraint constraints.txt" in call for call in calls] == [True, False][:installs]
    assert ("chooses its own" in made.stderr) == (installs == 2)
