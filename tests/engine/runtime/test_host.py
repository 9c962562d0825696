"""The cores that other programs leave free, and huge pages."""

import pytest

from stoker_engine.runtime.host import FreeCores
from stoker_engine.runtime.huge_pages import collapse_files


@pytest.mark.parametrize(("spare", "cores"), [(8, 8), (7.8, 8), (7.1, 7), (2.5, 2), (0.1, 1)])
def test_cores_that_other_programs_keep_busy_are_not_free(spare, cores):
    now = spare_seconds = 0.0
    free = FreeCores(lambda: now, lambda: spare_seconds)
    now, spare_seconds = 2.0, 2 * spare
    assert free.count(was_idle=False) == cores
    now = 4.0  # Other programs used every core while this process was idle.
    assert free.count(was_idle=True) == cores


def test_collapsing_leaves_a_file_as_it_was_and_ends_if_the_file_goes(tmp_path):
    path, data = tmp_path / "weights", bytes(range(256)) * (5 * 2**12 + 1)
    path.write_bytes(data)
    assert sum(collapse_files([path])) in (0, 2)  # The kernel may not support it.
    assert path.read_bytes() == data
    pages = collapse_files([path])
    next(pages, None)
    path.unlink()
    assert list(pages) == []
