"""One request cannot make a step, or its own preparation, take a long time."""

import random
from itertools import product
from unittest.mock import Mock

import pytest
from llama_cpp import llama_cpp as native

import stoker
from stoker_engine.backend.vocabulary import Vocabulary
from stoker_engine.grammar.compiler import GrammarCompiler, ParserVocabulary
from stoker_engine.grammar.sources import format_source
from stoker_engine.prompt import template
from stoker_engine.prompt.sandbox import RenderLimits
from stoker_protocol.formats import RegexFormat
from tests import llama_cpp_source, tiny_models
from tests.kit import HELLO, say


@pytest.fixture
def load_vocab_only(cleanup):
    def load(path):
        parameters = native.llama_model_default_params()
        parameters.vocab_only = True
        model = native.llama_model_load_from_file(str(path).encode(), parameters)
        cleanup.callback(native.llama_model_free, model)
        return model

    return load


def test_a_long_forced_run_is_tokenised_a_little_at_a_time(load_vocab_only, models):
    sizes = []

    class RecordingVocabulary(ParserVocabulary):
        def encode(self, text):
            sizes.append(len(text))
            return super().encode(text)

    vocabulary = Vocabulary(load_vocab_only(models["dense"]))
    source = format_source(RegexFormat("(éth){10000}"))
    matcher = (
        GrammarCompiler(vocabulary)
        .compile(source, RecordingVocabulary(vocabulary, frozenset()))
        .matcher_after(b"")
    )
    sizes.clear()
    text = b""
    while not matcher.finished:
        tokens = matcher.forced_tokens()
        assert matcher.allowed_mask().nonzero()[0].tolist() == tokens[:1]
        assert all(map(matcher.accept, tokens))
        text += b"".join(map(vocabulary.piece, tokens))
    assert text.decode() == "éth" * 10000
    assert max(sizes) <= 300


def test_choices_share_the_limit_on_forced_text_unless_it_starts_the_format(client):
    def ask(regex, n):
        response_format = {"type": "regex", "regex": regex}
        answer = client.chat.completions.create(
            messages=HELLO, response_format=response_format, n=n, max_tokens=3
        )
        return {choice.message.content[1:] for choice in answer.choices}

    assert ask("a{30000}", 64) == ask("[xy]a{30000}", 2) == {"aa"}
    with pytest.raises(stoker.InvalidRequestError, match="forces 30000 bytes"):
        ask("[xy]a{30000}", 64)


def array_of(items):
    return {"type": "json_object", "schema": {"type": "array", "items": items, "minItems": 9000}}


@pytest.mark.parametrize(
    ("response_format", "text"),
    [
        ({"type": "grammar", "grammar": "start: /x/ run\nrun: /a{40000}/ run"}, "xaaa"),
        (array_of({"const": "a" * 40000}), '["aa'),
        (array_of({"const": {"description": "a" * 40000}}), '[{"d'),
        (array_of({"type": "string", "pattern": "^a{40000}$"}), '["aa'),
    ],
    ids=["grammar", "const", "nested const", "pattern"],
)
def test_a_format_with_huge_forced_text_is_decoded_without_fast_forwarding(
    client, response_format, text
):
    answer = client.chat.completions.create(
        messages=HELLO, response_format=response_format, max_tokens=4
    )
    assert answer.choices[0].message.content == text


@pytest.mark.parametrize("name", ["tiny", "llama-spm", "phi-3", "gpt-neox", "bert-bge"])
def test_tokenising_in_sections_gives_the_same_tokens_as_one_call(
    load_vocab_only, monkeypatch, tmp_path, name
):
    model = load_vocab_only(
        tiny_models.write(tmp_path / "model.gguf", add_bos=True)
        if name == "tiny"
        else llama_cpp_source.models_folder() / f"ggml-vocab-{name}.gguf"
    )
    vocabulary = Vocabulary(model)
    words = [*vocabulary.specials, *[" ", "\n", "the", " a", "<"] * len(vocabulary.specials)]
    text = "".join(random.Random(0).choices(words, k=9000))
    tokenize = native.llama_tokenize
    monkeypatch.setattr(native, "llama_tokenize", spy := Mock(wraps=tokenize))
    vocabulary.encode(text, parse_special=True)
    assert spy.call_count > 4

    vocab, data = native.llama_model_get_vocab(model), text.encode()
    tokens = (native.llama_token * (2 * len(data)))()
    for parse_special, add_special in product((True, False), repeat=2):
        count = tokenize(vocab, data, len(data), tokens, len(tokens), add_special, parse_special)
        in_sections = vocabulary.encode(text, parse_special=parse_special, add_special=add_special)
        assert in_sections == tokens[:count]


def test_a_template_has_a_limit_on_its_work():
    source = "{% for a in messages %}{% for b in messages %}{{ b.content }}{% endfor %}{% endfor %}"
    quadratic = template.ChatTemplate(source, "", "", RenderLimits(steps=2000, length=10_000))
    with pytest.raises(stoker.RequestTooLargeError, match="fewer messages"):
        quadratic.render(say("a") * 40, 0)
    assert quadratic.render(say("a") * 30, 0) == "a" * 900


def test_more_messages_than_the_context_holds_are_refused_before_they_are_rendered(client):
    with pytest.raises(stoker.ContextWindowSizeExceededError, match="at least 9000 tokens"):
        client.chat.completions.create(messages=say("a") * 9000)
