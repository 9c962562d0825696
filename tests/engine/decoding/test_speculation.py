import pytest

from tests import tiny_models
from tests.kit import HELLO, chat, fold, only

# A greedy tiny model soon repeats itself, and one with two tokens to choose from often does.
REPETITIVE = [{"temperature": 0}, {"logit_bias": only("a") | {98: 97}, "stop": "bbb"}]
# Without "t", no two letters merge into one token.
LETTERS = {"seed": 3, "max_tokens": 200, "logit_bias": only("abcdefghijklmnopqrsuvwxyz")}
LETTERS |= {"temperature": 5, "top_p": 1, "min_p": 0}


@pytest.mark.parametrize("kind", tiny_models.KINDS)
def test_drafts_save_steps_and_change_no_token(spawn, models, kind):
    plain, client = spawn(None, {"speculation": False}), spawn()
    # A new worker has measured no costs, so it is sure to verify this partly wrong draft.
    request = LETTERS | {"model": models[kind], "max_tokens": 20}
    expected = plain.chat.completions.create(messages=HELLO, **request).choices[0].message.content
    prediction = {"type": "content", "content": expected[:2] + "0123456789"}
    assert fold(chat(client, **request, prediction=prediction)) == fold(chat(plain, **request))
    for options in REPETITIVE:
        request = {"model": models[kind], "seed": 5, "n": 2, "max_tokens": 301, "ignore_eos": True}
        assert fold(chat(client, **request, **options)) == fold(chat(plain, **request, **options))
    drafts, no_drafts = client.status().counters, plain.status().counters
    assert 0 == no_drafts.drafted_tokens < drafts.accepted_tokens < drafts.drafted_tokens
    assert drafts.steps < no_drafts.steps - 20  # The plain worker gave one answer more.


def test_little_is_drafted_for_text_that_does_not_repeat(client):
    before = client.status().counters.drafted_tokens
    fold(chat(client, seed=1, max_tokens=500, ignore_eos=True, top_k=0, min_p=0, top_p=1))
    assert client.status().counters.drafted_tokens - before < 25


def answer_and_accepted(client, **keywords):
    before = client.status().counters.accepted_tokens
    answer = client.chat.completions.create(messages=HELLO, **LETTERS | keywords)
    return answer, client.status().counters.accepted_tokens - before


def test_a_clients_earlier_answer_drafts_for_that_client_alone(spawn, connect, models):
    client = spawn()
    other = connect(client.endpoint)
    other.reload(models["dense"])
    runs = [answer_and_accepted(each) for each in (client, other, client)]
    assert len({answer.choices[0].message.content for answer, _ in runs}) == 1
    first, by_another, repeated = (accepted for _, accepted in runs)
    assert max(first, by_another) < 10 < 50 < repeated


def test_a_prediction_drafts_and_is_counted_and_changes_no_token(spawn, connect, each_model):
    owner = spawn(each_model)
    text = answer_and_accepted(owner)[0].choices[0].message.content
    edited = text[:80] + "0123456789" + text[100:]
    prediction = {"type": "content", "content": [{"type": "text", "text": edited}]}
    answer, accepted = answer_and_accepted(
        connect(owner.endpoint), model=each_model, prediction=prediction
    )
    details = answer.usage.completion_tokens_details
    assert (answer.choices[0].message.content, answer.usage.completion_tokens) == (text, 200)
    assert details.accepted_prediction_tokens + details.rejected_prediction_tokens == 190
    assert 180 <= details.accepted_prediction_tokens <= 186
    assert accepted > 50
