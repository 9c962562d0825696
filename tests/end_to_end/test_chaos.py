from tests import chaos, tiny_models


def test_every_call_ends_once_and_nothing_is_left(spawn, models):
    run = chaos.Chaos(spawn(None, chaos.CONFIG), [models[k] for k in tiny_models.KINDS], seed=1)
    run.run(kills=8, requests=200)
    assert run.outcomes.keys() >= chaos.ACTS.keys()
