"""`stoker-client` repeats part of `stoker`'s metadata, and must stay a subset of it."""

import ast
import re
import sys
import tomllib

from tests import ROOT

FULL, LIGHT = (
    tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    for folder in (ROOT, ROOT / "client")
)


def test_the_two_distributions_agree():
    for key in ("version", "license", "requires-python", "scripts", "entry-points"):
        assert LIGHT[key] == FULL[key]
    assert {*LIGHT["dependencies"]} < {*FULL["dependencies"]}
    assert LIGHT["optional-dependencies"].items() <= FULL["optional-dependencies"].items()


def test_neither_distribution_asks_an_index_for_the_other():
    for project in (FULL, LIGHT):
        groups = [project["dependencies"], *project["optional-dependencies"].values()]
        assert not [each for group in groups for each in group if each.startswith("stoker")]


def test_the_light_distribution_requires_all_that_its_code_imports():
    imported = set()
    for package in ("client/stoker", "protocol/stoker_protocol"):
        for path in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import):
                    imported |= {each.name.partition(".")[0] for each in node.names}
                elif isinstance(node, ast.ImportFrom):
                    imported.add(node.module.partition(".")[0])
    required = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in LIGHT["dependencies"]}
    # These are extras, tools that import Stoker themselves, or needed only by type checkers.
    optional = {"PySide6", "ray", "PyInstaller", "pytest", "typing_extensions"}
    provided = {*sys.stdlib_module_names, "stoker", "stoker_protocol", "zmq"}
    assert imported - required - optional - provided == set()
