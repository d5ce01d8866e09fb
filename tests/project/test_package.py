"""What holds for all of the package's source."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import cosmo_deerflow
from tests.harness.processes import ROOT

MODULES = {path: ast.parse(path.read_text()) for path in ROOT.glob("cosmo_deerflow/**/*.py")}


def normal(name):
    return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")


def test_every_package_that_we_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    declared = {*map(normal, project["dependencies"] + extras), "pytest"}  # only pytest loads its plugin
    nodes = [node for tree in MODULES.values() for node in ast.walk(tree)]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    foreign = {name.partition(".")[0] for name in names} - {*sys.stdlib_module_names, "cosmo_deerflow"}
    providers = packages_distributions()
    assert "httpx" in foreign
    assert [name for name in foreign if declared.isdisjoint(map(normal, providers[name]))] == []


def test_every_export_can_be_imported():
    assert all(getattr(cosmo_deerflow, name) for name in cosmo_deerflow.__all__)
