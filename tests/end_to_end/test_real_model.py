"""End-to-end checks on small real models, which are downloaded."""

import os
import signal
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

import stoker
from tests import bert_reference
from tests.kit import REAL_MODEL, STOKER, chat, fold, say, take

pytestmark = pytest.mark.timeout(600)

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def real(real_home):
    with stoker.spawn(home=real_home) as client:
        client.reload(REAL_MODEL, temperature=0)
        yield client


def test_a_second_turn_reuses_the_first_from_the_prefix_cache(real):
    messages = say("What is the capital of France? Answer in one word.")
    first = real.chat.completions.create(messages=messages, max_tokens=100)
    assert "Paris" in first.choices[0].message.content
    assert first.choices[0].finish_reason == "stop"
    messages += [first.choices[0].message, *say("And what is the capital of Italy?")]
    second = real.chat.completions.create(messages=messages, max_tokens=20)
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_characters_that_span_tokens_are_whole(real):
    tokens = []
    answer = real.completions.create(prompt="日本語🦜" * 8, max_tokens=9, on_token=tokens.append)
    assert answer.choices[0].text == "日本語🦜"
    assert [token.text for token in tokens] == ["", "日", "本", "", "", "語", "", "", "🦜"]


def test_an_answer_resumes_after_a_kill(real):
    prompt = ", ".join(map(str, range(1, 12)))
    stream = real.completions.create(prompt=prompt, max_tokens=60, stream=True)
    chunks = take(stream, 10)
    os.kill(real.status().pid, signal.SIGKILL)
    assert fold([*chunks, *stream]).texts[0] == "".join(f", {i}" for i in range(12, 27))


def test_run_prints_the_answer_alone(real, real_home, monkeypatch):
    monkeypatch.setenv("STOKER_HOME", str(real_home))
    flags = ["--temperature", "0", "--max-tokens", "7", "--system", "Be brief."]
    done = subprocess.run([*STOKER, "run", REAL_MODEL, QUESTION, *flags], capture_output=True)
    messages = [{"role": "system", "content": "Be brief."}, *say(QUESTION)]
    assert done.stdout.decode() == fold(chat(real, messages, max_tokens=7)).texts[0] + "\n"
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("cause", ["hang-up", "newcomer"])
def test_an_aborted_prefill_step_does_not_change_any_answer(real, cause):
    prompt = f"A {cause}. " + ", ".join(map(str, range(100, 200)))
    prefilling = threading.Event()
    stream = real.completions.create(
        prompt=prompt, max_tokens=5, stream=True, on_progress=lambda _: prefilling.set()
    )
    assert prefilling.wait(60)
    if cause == "hang-up":
        stream.close()
        stream = real.completions.create(prompt=prompt, max_tokens=5, stream=True)
    assert "Paris" in fold(chat(real, say(QUESTION), max_tokens=10)).texts[0]
    assert fold(stream).texts[0] == ", 200"


def test_structured_output_and_tool_calling_work(real):
    @dataclass
    class CapitalAnswer:
        """The structured answer to `QUESTION`."""

        capital: Literal["Berlin", "Paris", "Rome"]

    assert real.chat.completions.parse(
        messages=say(QUESTION), response_format=CapitalAnswer
    ) == CapitalAnswer("Paris")
    cities = []

    def weather(city: Literal["Oslo", "Lima"]):
        """Get the weather in a city."""
        cities.append(city)
        return "Sunny"

    once = {"tool_choice": "required", "parallel_tool_calls": False, "max_rounds": 1}
    outcome = real.act(say("What is the weather in Lima?"), [weather], max_tokens=60, **once)
    assert cities == ["Lima"]
    assert outcome.content


def test_embeddings_match_the_reference_implementation(real):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [
        "The cat sat.",
        "Café naïve ÅNGSTRÖM",
        "cafe\u0301 東京 🙂",
        "한국어 문장",
        "हिन्दी भाषा",
    ]
    folder = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    ours = [each.embedding for each in real.embeddings.create(model=name, input=texts).data]
    assert min((bert_reference.embed(Path(folder), texts) * ours).sum(axis=1)) > 0.995


def test_rerank_scores_match_the_model_card_and_the_reference_implementation(real):
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    documents = [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square"
        " kilometers.",
        "Berlin is well known for its museums.",
        "Zürich zählt 400'000 Einwohner. " * 30,
    ]
    folder = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    expected = bert_reference.score(folder, query, documents)
    assert expected[:2] == pytest.approx([8.607138, -4.320078], abs=1e-3)
    results = real.rerank(query, documents, model=name).results
    assert [each.index for each in results] == [0, 1, 2]
    assert [each.relevance_score for each in results] == pytest.approx(expected, abs=0.15)


def test_an_image_is_described_while_another_answer_streams(real):
    name, tokens = "HuggingFaceTB/SmolVLM-256M-Instruct", []
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((40, 40, 216, 216), "blue")
    real.reload([name, REAL_MODEL], chat_opts=[{"image_max_tokens": 64}, None], temperature=0)
    question = say([image, "What colour is the circle?"])
    with chat(real, max_tokens=4000, ignore_eos=True, on_token=tokens.append):
        answer = real.chat.completions.create(model=name, messages=question, max_tokens=10)
    assert "blue" in answer.choices[0].message.content.lower()
    assert len(tokens) > 20
