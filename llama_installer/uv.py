"""Runs uv, and reads the binding's entry in its lock file."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

from stoker_protocol.gpus import BINDING

ROOT = Path(__file__).parents[1]


class InstallError(Exception):
    """One way of getting the binding has failed. The message says why."""


class LockedBinding(NamedTuple):
    """The release of the binding that `uv.lock` pins, and its source distribution."""

    version: str
    url: str
    hash: str


def locked_binding() -> LockedBinding:
    packages = tomllib.loads((ROOT / "uv.lock").read_text("utf-8"))["package"]
    entry = next(package for package in packages if package["name"] == BINDING)
    return LockedBinding(entry["version"], entry["sdist"]["url"], entry["sdist"]["hash"])


def executable() -> str:
    return os.path.abspath(shutil.which(os.environ.get("UV", "uv")) or ROOT / ".tools/bin/uv")


def pip_install(*arguments: str | Path, stdin: str = "") -> None:
    """Install packages, but not their dependencies, for the running interpreter."""
    command = [executable(), "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
    result = subprocess.run([*command, *arguments], input=stdin, stderr=subprocess.PIPE, text=True)
    if result.returncode:
        raise InstallError(f"uv failed: {' '.join(result.stderr.split())}")
