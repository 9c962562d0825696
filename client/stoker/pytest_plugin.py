"""The `stoker_worker` fixture. pytest finds this module through an entry point."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from stoker.testing import ScriptedWorker


@pytest.fixture
def stoker_worker(monkeypatch: pytest.MonkeyPatch) -> Iterator["ScriptedWorker"]:
    """A `stoker.testing.ScriptedWorker`, to which `stoker.connect()` and `shared()` attach."""
    # pytest imports this module in every run, including those that do not use Stoker.
    from stoker.testing import ScriptedWorker

    with ScriptedWorker() as worker:
        monkeypatch.setenv("STOKER_ENDPOINT", worker.endpoint)
        yield worker
