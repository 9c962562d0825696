import pytest

from tests.kit import chat, fold, only

# A greedy tiny model soon repeats itself, and one with two tokens to choose from often does.
REPETITIVE = [{"temperature": 0}, {"logit_bias": only("a") | {98: 97}, "stop": "bbb"}]


@pytest.mark.parametrize("kind", ["dense", "sliding"])
def test_drafts_save_steps_and_change_no_token(spawn, client, models, kind):
    plain = spawn(None, {"speculation": False})
    before = client.status().counters
    for options in REPETITIVE:
        request = {"model": models[kind], "seed": 5, "n": 2, "max_tokens": 301, "ignore_eos": True}
        assert fold(chat(client, **request, **options)) == fold(chat(plain, **request, **options))
    after, without_drafts = client.status().counters, plain.status().counters
    accepted = after.accepted_tokens - before.accepted_tokens
    assert (
        0 == without_drafts.drafted_tokens < accepted < after.drafted_tokens - before.drafted_tokens
    )
    assert after.steps - before.steps < without_drafts.steps


def test_nothing_is_drafted_for_text_that_does_not_repeat(client):
    before = client.status().counters.drafted_tokens
    fold(chat(client, seed=1, max_tokens=500, ignore_eos=True))
    assert client.status().counters.drafted_tokens == before
