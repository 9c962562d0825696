import pytest

import stoker
from stoker_protocol.chunks import ChunkAccumulator
from tests import model_families
from tests.kit import HELLO, chat, kill, only, script, take
from tests.tiny_models import END

YES = {"type": "choice", "choices": ["yes"]}


@pytest.fixture
def reasoning_model(spawn, faults, tmp_path):
    def start(family="Hermes", ending=""):
        faults()
        model, ids = model_families.write(tmp_path, family, ending)
        return spawn(model), ids

    return start


def parts(client, messages=HELLO, **keywords):
    """Return an answer's reasoning, its content and its count of reasoning tokens."""
    answer = client.chat.completions.create(messages=messages, **{"max_tokens": 200} | keywords)
    message = answer.choices[0].message
    reasoning_tokens = answer.usage.completion_tokens_details.reasoning_tokens
    return message.reasoning_content, message.content, reasoning_tokens


def test_reasoning_is_separated_counted_and_streamed_token_by_token(reasoning_model):
    (client, ids), tokens = reasoning_model(), []
    messages = script(ids["<think>"], "\nA.\n", ids["</think>"], "\n\nB.C", END)
    assert parts(client, messages, stop=".", on_token=tokens.append) == ("A.", "B", 8)
    reasoning = ["<think>", "\n", "A", ".", "\n", "</think>", "\n", "\n"]
    expected = [*((text, "reasoning") for text in reasoning), ("B", "content"), ("", "content")]
    assert [(each.text, each.part) for each in tokens] == expected
    assert parts(client, script("<think>é</think>x", END))[:2] == ("é", "x")


def test_the_template_can_open_or_close_the_reasoning_block(reasoning_model):
    client, ids = reasoning_model(ending="<think>{{ '</think>' if enable_thinking is false }}")
    messages = script("a", ids["</think>"], "b", END)
    assert parts(client, messages) == ("a", "b", 2)
    for keywords in (
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
    ):
        assert parts(client, script("a", END), **keywords) == (None, "a", 0)


def test_reasoning_effort_reaches_the_template_and_reserved_variables_are_rejected(
    client, tmp_path
):
    client.reload(model_families.write(tmp_path, "Hermes", "{{ reasoning_effort }}")[0])

    def length(**keywords):
        return client.chat.completions.create(
            messages=HELLO, max_tokens=1, **keywords
        ).usage.prompt_tokens

    assert length(reasoning_effort="high") == length() + 4
    with pytest.raises(stoker.InvalidRequestError, match="cannot set `messages`"):
        length(chat_template_kwargs={"messages": []})


def test_a_format_constrains_the_content_but_not_the_reasoning(reasoning_model):
    client, ids = reasoning_model()
    messages = script(ids["<think>"], "no", END, ids["</think>"], "\n\nno")
    assert parts(client, messages, response_format=YES, logit_bias={33: 20})[:2] == ("no!", "yes")
    assert parts(client, script("yes"), response_format=YES) == (None, "yes", 0)


def test_a_format_applies_to_the_final_channel(reasoning_model):
    client, ids = reasoning_model("gpt-oss")
    channel, message = ids["<|channel|>"], ids["<|message|>"]
    reasoning = [channel, "analysis", message, "no<|end|>", ids["<|start|>"], "assistant"]
    assert parts(client, script(*reasoning), response_format=YES)[:2] == ("no", "yes")


@pytest.mark.parametrize("family", ["Hermes", "Llama 3"])
@pytest.mark.parametrize("logprobs", [False, True])
def test_max_reasoning_tokens_closes_the_reasoning_block(client, tmp_path, family, logprobs):
    client.reload(model_families.write(tmp_path, family, "<think>")[0])
    keywords = {"logit_bias": only("a"), "max_reasoning_tokens": 5, "max_tokens": 20}
    reasoning, text, reasoning_tokens = parts(client, logprobs=logprobs, **keywords)
    assert (reasoning, text) == ("aaaaa", "a" * (20 - reasoning_tokens))
    assert reasoning_tokens == 5 + (1 if family == "Hermes" else 7)  # "th" is one token.


def test_reasoning_and_content_are_unchanged_by_a_worker_crash(reasoning_model):
    client, _ = reasoning_model("Llama 3", "<think>")
    keywords = {"seed": 1, "max_reasoning_tokens": 500, "response_format": YES, "max_tokens": 600}
    reasoning, _, reasoning_tokens = parts(client, **keywords)
    stream = chat(client, **keywords)
    chunks = take(stream, 9)
    kill(client)
    resumed = [*map(ChunkAccumulator().add, [*chunks, *stream])][-1]
    message = resumed.choices[0].message
    assert (message.reasoning_content, message.content) == (reasoning, "yes")
    assert resumed.usage.completion_tokens_details.reasoning_tokens == reasoning_tokens
