import pytest

import stoker
from tests import tiny_models
from tests.kit import fold, kill, take

TEXT = "The quick brown fox, the naïve dog. " * 5


def score(client, prompt=TEXT, **keywords):
    request = {"echo": True, "logprobs": 1, "max_tokens": 0} | keywords
    return client.completions.create(prompt=prompt, **request)


def test_a_text_is_scored_without_generating(client):
    answer = score(client, "abc")
    [choice] = answer.choices
    assert (choice.text, choice.finish_reason) == ("abc", "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (3, 0)
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (["a", "b", "c"], [0, 1, 2])
    assert (choice.logprobs.token_logprobs[0], choice.logprobs.top_logprobs[0]) == (None, None)
    assert [len(each) for each in choice.logprobs.top_logprobs[1:]] == [1, 1]


def test_prompt_logprobs_match_the_logprobs_from_generating_the_same_tokens(client, each_model):
    made = client.completions.create(
        model=each_model, prompt=[65], max_tokens=150, logprobs=0, ignore_eos=True, stream=True
    )
    choices = [chunk.choices[0] for chunk in made]
    tokens = [65, *(each.tokens[0].id for each in choices)]
    expected = [None, *(each.logprobs.token_logprobs[0] for each in choices)]
    # The prompt is now in the prefix cache, which has no logits, so it must be computed again.
    answer = score(client, [tokens, tokens[:40]], model=each_model, n=2)
    for choice, length in zip(answer.choices, (151, 151, 40, 40), strict=True):
        assert choice.logprobs.token_logprobs == pytest.approx(expected[:length], abs=1e-3)


def test_the_answer_follows_the_prompt(client):
    request = {"max_tokens": 5, "logit_bias": {120: 100}, "stop": "fox"}
    [choice] = score(client, **request).choices
    assert choice.text == TEXT + "xxxxx"
    assert choice.logprobs.text_offset[-6:] == [*range(len(TEXT) - 1, len(TEXT) + 5)]
    [plain] = score(client, logprobs=None, **request).choices
    assert (plain.text, plain.logprobs) == (choice.text, None)


def test_an_added_start_token_has_no_text(client, tmp_path):
    model = tiny_models.write(tmp_path / "model.gguf", add_bos=True)
    [choice] = score(client, "ab", model=model).choices
    assert (choice.text, choice.logprobs.tokens) == ("ab", ["", "a", "b"])
    assert choice.logprobs.text_offset == [0, 0, 1]


def test_a_resumed_answer_does_not_repeat_the_prompt(spawn):
    client = spawn()
    request = {"max_tokens": 600, "ignore_eos": True, "seed": 1, "n": 2, "stream": True}
    expected = fold(score(client, **request))
    chunks = take(stream := score(client, **request), 1)
    kill(client)
    assert fold([*chunks, *stream]) == expected


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"echo": False}, "unless `echo`"),
        ({"suffix": "a"}, "`suffix`"),
        ({"prompt": "a" * 8000, "n": 100, "logprobs": 20}, "limit is 4000000"),
    ],
)
def test_an_invalid_echo_request_is_rejected(client, keywords, cause):
    with pytest.raises(stoker.InvalidRequestError, match=cause):
        score(client, **keywords)
