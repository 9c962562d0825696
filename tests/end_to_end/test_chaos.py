"""A short chaos run: concurrent clients, while the worker is killed again and again."""

from tests import chaos, tiny_models


def test_every_call_ends_once_and_nothing_leaks(spawn, models):
    run = chaos.Chaos(spawn(None, chaos.CONFIG), [models[k] for k in tiny_models.KINDS], seed=1)
    run.run(kills=8, requests=200)
    assert run.outcomes.keys() >= chaos.ACTIONS.keys()
