"""One request cannot make a step, or its own preparation, take long."""

import random

import pytest
from llama_cpp import llama_cpp as native

import stoker
from stoker_engine.backend.vocabulary import Vocabulary
from stoker_engine.grammar.compiler import GrammarCompiler, ParserVocabulary
from stoker_engine.grammar.sources import format_source
from stoker_engine.prompt import template
from stoker_protocol.formats import RegexFormat
from tests import llama_cpp_source, tiny_models
from tests.kit import HELLO, say


@pytest.fixture
def vocabulary_of(cleanup):
    def load(path):
        parameters = native.llama_model_default_params()
        parameters.vocab_only = True
        model = native.llama_model_load_from_file(str(path).encode(), parameters)
        cleanup.callback(native.llama_model_free, model)
        return Vocabulary(model)

    return load


def test_a_long_forced_run_is_tokenised_a_little_at_a_time(vocabulary_of, models):
    sizes = []

    class Watched(ParserVocabulary):
        def encode(self, text):
            sizes.append(len(text))
            return super().encode(text)

    vocabulary = vocabulary_of(models["dense"])
    source = format_source(RegexFormat("(éth){10000}"))
    matcher = (
        GrammarCompiler(vocabulary).compile(source, Watched(vocabulary, frozenset())).after(b"")
    )
    sizes.clear()
    text = b""
    while not matcher.finished:
        tokens = matcher.forced()
        assert matcher.allowed().nonzero()[0].tolist() == tokens[:1]
        assert all(map(matcher.accept, tokens))
        text += b"".join(map(vocabulary.piece, tokens))
    assert text.decode() == "éth" * 10000
    assert max(sizes) <= 300


def test_choices_share_the_limit_on_a_run_that_each_must_find(client):
    def ask(regex, n):
        wanted = {"type": "regex", "regex": regex}
        answer = client.chat.completions.create(
            messages=HELLO, response_format=wanted, n=n, max_tokens=3
        )
        return {choice.message.content[1:] for choice in answer.choices}

    assert ask("a{30000}", 64) == ask("[xy]a{30000}", 2) == {"aa"}
    with pytest.raises(stoker.InvalidRequestError, match="forces 30000 bytes"):
        ask("[xy]a{30000}", 64)


def array_of(items):
    return {"type": "json_object", "schema": {"type": "array", "items": items, "minItems": 9000}}


@pytest.mark.parametrize(
    ("wanted", "text"),
    [
        ({"type": "grammar", "grammar": "start: /x/ run\nrun: /a{40000}/ run"}, "xaaa"),
        (array_of({"const": "a" * 40000}), '["aa'),
        (array_of({"const": {"description": "a" * 40000}}), '[{"d'),
        (array_of({"type": "string", "pattern": "^a{40000}$"}), '["aa'),
    ],
    ids=["grammar", "const", "nested const", "pattern"],
)
def test_a_format_that_forces_a_gigabyte_is_followed_a_token_at_a_time(client, wanted, text):
    answer = client.chat.completions.create(messages=HELLO, response_format=wanted, max_tokens=4)
    assert answer.choices[0].message.content == text


@pytest.mark.parametrize("name", ["tiny", "llama-spm", "phi-3", "gpt-neox", "bert-bge"])
def test_a_text_with_many_markers_is_tokenised_in_sections_as_it_would_be_whole(
    vocabulary_of, tmp_path, name
):
    vocabulary = vocabulary_of(
        tiny_models.write(tmp_path / "model.gguf", add_bos=True)
        if name == "tiny"
        else llama_cpp_source.models_folder() / f"ggml-vocab-{name}.gguf"
    )
    words = [*vocabulary.specials, *[" ", "\n", "the", " a", "<"] * len(vocabulary.specials)]
    text = "".join(random.Random(0).choices(words, k=9000))
    assert len([*vocabulary._sections(text, True)]) > 3
    for markers in (True, False):
        for framed in (True, False):
            whole = vocabulary._encode(text, markers, framed)
            assert vocabulary.encode(text, parse_special=markers, add_special=framed) == whole


def test_a_template_has_a_limit_on_its_work(monkeypatch):
    monkeypatch.setattr(template, "MAX_LOOKUPS", 1000)
    source = "{% for a in messages %}{% for b in messages %}{{ b.content }}{% endfor %}{% endfor %}"
    quadratic = template.ChatTemplate(source, "", "")
    with pytest.raises(stoker.RequestTooLargeError, match="fewer messages"):
        quadratic.render(say("a") * 40, 0)
    assert quadratic.render(say("a") * 30, 0) == "a" * 900


def test_more_messages_than_the_context_holds_are_refused_before_they_are_rendered(client):
    with pytest.raises(stoker.ContextWindowSizeExceededError, match="at least 9000 tokens"):
        client.chat.completions.create(messages=say("a") * 9000)
