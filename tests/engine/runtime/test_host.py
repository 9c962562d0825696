"""The measurement of the cores that other programs leave free."""

import pytest

from stoker_engine.runtime.host import FreeCores


@pytest.mark.parametrize(("spare", "cores"), [(8, 8), (7.8, 8), (7.1, 7), (2.5, 2), (0.1, 1)])
def test_cores_that_other_programs_keep_busy_are_not_free(spare, cores):
    now = spare_seconds = 0.0
    free = FreeCores(lambda: now, lambda: spare_seconds)
    now, spare_seconds = 2.0, 2 * spare
    assert free.count(was_idle=False) == cores
    now = 4.0  # Other programs used every core while this process was idle.
    assert free.count(was_idle=True) == cores
