"""The test suite. Its folders mirror the source, and the modules here are shared support code."""

from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.kit", "tests.http_kit", "tests.chaos")

ROOT = Path(__file__).parents[1]
FAULTS = ROOT / "tests" / "faults"
