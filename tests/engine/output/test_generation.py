import math

import pytest

import stoker
from tests import tiny_models
from tests.kit import HELLO, chat, fold, only, say, take
from tests.tiny_models import END, START, VOCABULARY

FIXED = {"seed": 1, "max_tokens": 40, "ignore_eos": True}
HELLO_TOKENS = 2 + len("user\nHello\n") + 1 + len("assistant\n")


def test_streamed_and_unstreamed_answers_agree(client, each_model):
    streamed = fold(chat(client, model=each_model, n=2, **FIXED))
    whole = client.chat.completions.create(messages=HELLO, model=each_model, n=2, **FIXED)
    assert {each.index: each.message.content for each in whole.choices} == streamed.texts
    assert streamed.finishes == {0: "length", 1: "length"}
    assert streamed.tokens[0] != streamed.tokens[1]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (HELLO_TOKENS, 80)
    assert streamed.usage == (HELLO_TOKENS, 80)


def test_batching_saves_steps_and_changes_no_answer(client, each_model):
    def ask(i):
        return chat(client, say(f"{i} " * 9 * i), model=each_model, **FIXED | {"max_tokens": 150})

    before = client.status().counters.steps
    together = [fold(stream) for stream in [ask(i) for i in range(8)]]
    assert client.status().counters.steps - before < 8 * 150 / 2
    assert together == [fold(ask(i)) for i in range(8)]


def test_a_prefill_batched_with_long_streams_changes_no_answer(client):
    long_chat = {"messages": say("deep " * 150), "n": 2, "seed": 1, "ignore_eos": True}
    new_chat = {"messages": say("new " * 60), "temperature": 0, "max_tokens": 5, "ignore_eos": True}
    with chat(client, max_tokens=4000, on_token=lambda _: None, **long_chat) as streams:
        chunks = take(streams, 4)
        beside = fold(chat(client, **new_chat))
        streams.interrupt()
        disturbed = fold([*chunks, *streams]).tokens
    assert beside == fold(chat(client, **new_chat))
    alone = fold(chat(client, max_tokens=max(map(len, disturbed.values())), **long_chat)).tokens
    assert all(tokens == alone[index][: len(tokens)] for index, tokens in disturbed.items())


def test_the_next_turn_hits_the_prefix_cache_and_matches_an_uncached_answer(
    client, each_model, spawn
):
    options = {"logit_bias": only("abcdefg"), **FIXED}
    first = client.chat.completions.create(messages=say("x" * 99), model=each_model, **options)
    messages = [*say("x" * 99), first.choices[0].message, *say("More")]
    warm = list(chat(client, messages, model=each_model, **options))
    assert warm[-1].usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1

    cold = list(chat(spawn(each_model), messages, **options))
    assert cold[-1].usage.prompt_tokens_details.cached_tokens == 0
    assert fold(cold) == fold(warm)


def test_an_edited_prompt_gets_the_same_logits_as_without_a_cache(client, each_model, spawn):
    def logprobs(worker, prompt):
        answer = worker.completions.create(model=each_model, prompt=prompt, logprobs=0, **FIXED)
        return answer.choices[0].logprobs.token_logprobs

    text = "".join(map(str, range(150)))
    logprobs(client, text)
    edited = text[:100] + "!"
    assert logprobs(client, edited) == pytest.approx(logprobs(spawn(None), edited), abs=1e-4)


def test_seed_zero_is_repeatable_and_no_seed_is_random(client):
    def tokens(seed):
        return fold(chat(client, **FIXED | {"seed": seed})).tokens

    assert tokens(0) == tokens(0) != tokens(-1)
    assert tokens(None) != tokens(None)


@pytest.mark.parametrize("greedy", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_each_filter_at_its_extreme_is_greedy(client, greedy):
    assert fold(chat(client, **FIXED, **greedy)) == fold(chat(client, **FIXED, temperature=0))


@pytest.mark.parametrize(
    "penalty", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 5}]
)
def test_each_penalty_reaches_the_sampler(client, penalty):
    def distinct(**options):
        answer = chat(client, temperature=0, **FIXED | {"max_tokens": 100}, **options)
        return len(set(fold(answer).tokens[0]))

    assert distinct(**penalty) > distinct()


def test_an_end_token_stops_the_answer_unless_ignored(client):
    ended = fold(chat(client, logit_bias={str(END): 100}, max_tokens=1))
    assert (ended.tokens, ended.texts, ended.finishes) == ({0: [END]}, {0: ""}, {0: "stop"})
    assert END not in fold(chat(client, logit_bias={END: 100}, **FIXED)).tokens[0]


def test_a_control_token_has_no_text(client):
    assert fold(chat(client, logit_bias={START: 100}, max_tokens=3)).texts == {0: ""}


def test_max_completion_tokens_overrides_max_tokens(client):
    assert fold(chat(client, max_completion_tokens=3, **FIXED)).usage[1] == 3


def test_a_character_that_spans_tokens_is_decoded_intact(client):
    answer = fold(chat(client, logit_bias=only("é"), **FIXED))
    assert "é" in answer.texts[0]
    assert answer.texts[0] == bytes(answer.tokens[0]).removesuffix(b"\xc3").decode(errors="replace")


def test_no_part_of_a_stop_string_leaks(client):
    options = {"logit_bias": only("abc"), **FIXED}
    text = fold(chat(client, **options)).texts[0]
    stop = text[20:24]
    stopped = fold(chat(client, stop=["never", stop], **options))
    assert stopped.texts[0] == text[: text.find(stop)]
    assert (stopped.finishes[0], stopped.usage[1]) == ("stop", text.find(stop) + 4)
    released = fold(chat(client, stop=text[-5:] + "!", **options))
    assert (released.texts[0], released.finishes[0]) == (text, "length")


def test_a_choice_names_the_stop_string_that_ended_it(client):
    options = {"logit_bias": only("a"), "stop": ["b", "aaa"]}
    assert [each.choices[0].matched_stop for each in chat(client, **options)] == [None, None, "aaa"]
    create = client.chat.completions.create
    assert create(messages=HELLO, **options).choices[0].matched_stop == "aaa"
    assert create(messages=HELLO, max_tokens=2, **options).choices[0].matched_stop is None
    assert client.completions.create(prompt="a", **options).choices[0].matched_stop == "aaa"


def test_logprobs_describe_each_token(client):
    answer = client.chat.completions.create(
        messages=HELLO, temperature=0, logprobs=True, top_logprobs=20, **FIXED
    )
    entries = answer.choices[0].logprobs.content
    assert len(entries) == 40
    for entry in entries:
        top = [each.logprob for each in entry.top_logprobs]
        assert (len(top), top) == (20, sorted(top, reverse=True))
        assert entry.logprob in top[:2]  # The most likely token may be the banned end token.
        assert 20 / VOCABULARY < sum(map(math.exp, top)) < 1


def test_usage_gets_its_own_chunk_on_request(client):
    *_, last = chat(client, stream_options={"include_usage": True}, **FIXED)
    assert (last.choices, last.usage.completion_tokens) == ([], 40)
    assert all(value > 0 for value in last.usage.extra.model_dump().values())


def test_a_text_completion_takes_text_tokens_and_lists(client):
    def ask(prompt):
        return fold(client.completions.create(prompt=prompt, stream=True, temperature=0, **FIXED))

    one = ask("<|im_start|>a")
    assert one.usage[0] == 2
    assert ask([START, ord("a")]) == one
    parallel = ask(["b", "<|im_start|>a"])
    assert (parallel.tokens[1], parallel.usage) == (one.tokens[0], (3, 80))


def test_a_suffix_uses_the_fill_in_tokens_or_is_refused(client, tmp_path):
    with pytest.raises(stoker.InvalidRequestError, match="fill-in-the-middle"):
        client.completions.create(prompt="a", suffix="b")
    client.reload(tiny_models.write(tmp_path / "fim.gguf", fill_in=True))
    filled = client.completions.create(prompt="a", suffix="b", **FIXED)
    spelt = client.completions.create(
        prompt="<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>", **FIXED
    )
    assert (filled.choices, filled.usage.prompt_tokens) == (spelt.choices, 5)
    typed = {"prompt": "<|fim_suffix|>", "suffix": "<|im_end|>"}
    usage = client.completions.create(**typed, max_tokens=1).usage
    assert usage.prompt_tokens == 3 + sum(map(len, typed.values()))


def test_the_context_window_ends_an_answer_and_never_truncates_a_prompt(client, models):
    assert client.reload(models["dense"], context_window_size=50).context_size == 50
    answer = fold(chat(client, ignore_eos=True))
    assert (sum(answer.usage), answer.finishes[0]) == (50, "length")
    with pytest.raises(stoker.ContextWindowSizeExceededError, match=r"60 tokens.* 50 ") as caught:
        client.completions.create(prompt="a" * 60)
    assert caught.value.details == {"param": "prompt", "prompt_tokens": 60, "limit": 50}


def test_request_options_override_reload_options_which_override_the_catalogue(client, models):
    entry = {"model_id": "x", "model": models["dense"], "overrides": {**FIXED, "max_tokens": 3}}
    client.set_app_config({"model_list": [entry]})
    assert fold(chat(client, model="x")).usage[1] == 3
    client.reload("x", max_tokens=5)
    assert fold(chat(client)).usage[1] == 5
    assert fold(chat(client, max_tokens=7)).usage[1] == 7


@pytest.mark.parametrize(
    ("field", "value", "limit"),
    [
        ("temperature", -0.1, ">= 0"),
        ("temperature", math.nan, ">= 0"),
        ("temperature", math.inf, "finite"),
        ("top_p", 0, "> 0"),
        ("top_p", 1.1, "<= 1"),
        ("frequency_penalty", 2.1, "<= 2"),
        ("presence_penalty", -2.1, ">= -2"),
        ("repetition_penalty", 0, "> 0"),
        ("logit_bias", {1: 101}, "<= 100"),
        ("logit_bias", {VOCABULARY: 1}, "0 to 258"),
        ("logit_bias", {-1: 1}, "0 to 258"),
        ("max_tokens", 0, ">= 1"),
        ("n", 0, ">= 1"),
        ("n", 10**9, "128"),
        ("stop", ["a"] * 65, "64"),
        ("stop", "a" * 2000, "1024"),
        ("top_logprobs", 2, "needs `logprobs`"),
        ("messages", [], ">= 1"),
        ("messages", [{"role": "robot", "content": ""}], "system, developer"),
        ("messages", say(b"bytes"), "bytes"),
        ("messages", say("\ud800"), "surrogate"),
        ("temprature", 1, "does not support"),
        ("seed", 2**70, "64 bits"),
        ("timeout", -1, "above 0"),
        ("extra_body", {"stream": True}, "without `stream`"),
    ],
)
def test_a_bad_value_is_named_with_its_limit(client, field, value, limit):
    with pytest.raises(stoker.InvalidRequestError) as caught:
        client.chat.completions.create(**{"messages": HELLO, field: value})
    assert limit in str(caught.value)
    assert field in str(caught.value) or limit == "surrogate"
    assert fold(chat(client, **FIXED)).usage[1] == 40


@pytest.mark.parametrize("default", [{"logit_bias": {10**7: 1}}, {"stop": ["a"] * 100}])
def test_a_bad_default_is_refused_by_reload(client, models, default):
    with pytest.raises(stoker.InvalidRequestError, match=next(iter(default))):
        client.reload(models["dense"], **default)
    assert fold(chat(client, model=models["dense"], **FIXED)).usage[1] == 40


@pytest.mark.parametrize("prompt", ["<|im_end|>a" * 9000 + "a" * 2000, "a" * 10**7], ids=len)
def test_a_huge_prompt_is_refused_before_it_is_tokenised(client, prompt):
    with pytest.raises(stoker.ContextWindowSizeExceededError, match=r"at least \d+ tokens.* 8192 "):
        client.completions.create(prompt=prompt)


def test_the_tokens_of_logprobs_join_to_the_answer(client):
    bias = only("abc") | {END: 98}
    answer = client.chat.completions.create(messages=HELLO, logprobs=True, logit_bias=bias, seed=1)
    [choice] = answer.choices
    assert "".join(each.token for each in choice.logprobs.content) == choice.message.content
    assert len(choice.logprobs.content) == answer.usage.completion_tokens
