"""A short chaos run: concurrent clients, while processes are killed again and again."""

import pytest

from tests import chaos, tiny_models
from tests.service_chaos import ServiceChaos


def test_every_call_ends_once_and_nothing_leaks(spawn, models):
    run = chaos.Chaos(spawn(None, chaos.CONFIG), [models[k] for k in tiny_models.KINDS], seed=1)
    run.run(kills=8, requests=200)
    assert run.outcomes.keys() >= chaos.ACTIONS.keys()


@pytest.mark.timeout(300)
def test_answers_outlive_their_app_their_gateway_and_the_supervisor(models, tmp_path):
    with ServiceChaos(tmp_path, {"tiny": models["dense"]}, seed=1) as run:
        run.run(lambda: all(run.faults[each] for each in ("client", "gateway", "supervisor")))
    assert run.outcomes.keys() >= {"durable", "background"}
