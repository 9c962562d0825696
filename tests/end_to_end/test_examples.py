"""Runs the example programs, and the code in the README and the docs."""

import os
import re
import subprocess
import sys

import pytest

from tests import ROOT
from tests.kit import REAL_MODEL


def run(*arguments):
    options = {"capture_output": True, "env": os.environ | {"PYTHONUTF8": "1"}, "check": True}
    return subprocess.run([sys.executable, *map(str, arguments)], **options).stdout.decode()


def test_the_asyncio_example(models):
    output = run(ROOT / "examples/async_chat.py", models["dense"])
    assert all(f"{animal}: " in output for animal in ("heron", "fox", "whale"))


def test_the_tools_example(models):
    assert run(ROOT / "examples/tools.py", models["dense"]).startswith("Looking up")


@pytest.mark.timeout(600)
def test_the_code_in_the_readme(real_home, monkeypatch):
    monkeypatch.setenv("STOKER_HOME", str(real_home))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    assert REAL_MODEL in blocks[0]
    for code in blocks:
        assert run("-c", code).strip()


def test_the_plugin_in_the_manual(spawn, models, tmp_path):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text("utf-8"), re.S)
    (plugin := tmp_path / "manual.py").write_text(code)
    entry = {"model_id": "terse", "model": models["dense"], "engine": "brief"}
    client = spawn("terse", {"models": [entry]}, plugins=[plugin])
    assert client.custom_request("shout", "hi") == "HI"
    assert client.generate("", logit_bias={97: 100, 98: 90}, max_tokens=4, temperature=0) == "abab"
