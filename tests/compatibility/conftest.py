import json
import shutil

import pytest

from tests.compatibility import RELEASES


@pytest.fixture(params=sorted(each.name for each in RELEASES.iterdir()))
def release(request):
    return RELEASES / request.param


@pytest.fixture
def recorded(release):
    """Reads one of the release's JSON documents."""
    return lambda name: json.loads((release / f"{name}.json").read_text())


@pytest.fixture
def files(release, home):
    """A home that holds a copy of the files that the release stored."""
    return shutil.copytree(release / "files", home, dirs_exist_ok=True)
