import pytest

from stoker_engine.runtime import host


@pytest.mark.parametrize(("spare", "cores"), [(8, 8), (7.8, 8), (7.1, 7), (2.5, 2), (0.1, 1)])
def test_cores_that_other_programs_keep_busy_are_not_free(monkeypatch, spare, cores):
    clock = [0.0]
    monkeypatch.setattr(host, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(host, "_spare_seconds", lambda: clock[0] * spare)
    free = host.FreeCores()
    clock[0] = 2.0
    assert free.count(was_idle=False) == cores
    spare, clock[0] = 0, 4.0
    assert free.count(was_idle=True) == cores
