"""The same tests run on the scripted worker and on a real one, so that the two cannot drift."""

import os
import re
import signal
import tempfile
import threading
from itertools import groupby
from pathlib import Path

import pytest

import stoker
from stoker.testing import Reasoning, ScriptedWorker, ToolCall
from tests import FAULTS, model_families, tiny_models
from tests.kit import HELLO, chat, fold, say, script, take

COUNT = " ".join(map(str, range(120)))
TH = 256
HOLD = "hold"
"""Marks where the test acts. A real worker pauses an unread stream by itself."""


class Scripted:
    """Has the scripted worker give an answer."""

    chat, embedder, reranker = "acme/chat", "acme/embedder", "acme/reranker"

    def __init__(self, worker):
        self._worker, self.endpoint = worker, worker.endpoint
        worker.add_model(self.chat)
        worker.add_model(self.embedder, model_type="embedding")
        worker.add_model(self.reranker, model_type="reranker")

    def prompt(self, *steps):
        self._released = threading.Event()
        self._worker.answer(*(self._released if each == HOLD else each for each in steps))
        return say("Hello")

    def crash(self):
        self._worker.crash()
        self._released.set()


class Real:
    """Has a real worker give the same answer, by biasing a tiny model's logits."""

    def __init__(self, owner, home, models):
        self._owner, self.endpoint, self.embedder = owner, owner.endpoint, models["embedder"]
        self.chat, self._markers = model_families.write(home, "Hermes", ending="{{ '' }}")
        head = {"pooling": None, "heads": ["cls", "cls.output"], "roberta_pairs": True}
        self.reranker = tiny_models.write_embedder(home / "reranker.gguf", **head)

    def prompt(self, *steps):
        pieces = []
        for step in steps:
            if isinstance(step, Reasoning):
                pieces += ["<think>", step.text, "</think>"]
            elif isinstance(step, ToolCall):
                call = f'\n{{"name": "{step.name}", "arguments": {step.arguments}}}\n'
                # The grammar forces the name, and writes `th` as the one token that it can be.
                tokens = [TH if each == "th" else each for each in re.split("(th)", call)]
                pieces += ["<tool_call>", *tokens, "</tool_call>"]
            elif step != HOLD:
                pieces.append(step)
        return script(*(self._markers.get(each, each) for each in pieces), tiny_models.END)

    def crash(self):
        os.kill(self._owner.status().pid, signal.SIGKILL)


@pytest.fixture(scope="module", params=["scripted", "real"])
def worker(request, models):
    if request.param == "scripted":
        with ScriptedWorker() as scripted:
            yield Scripted(scripted)
        return
    with (
        tempfile.TemporaryDirectory(prefix="stoker") as home,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("PYTHONPATH", str(FAULTS), prepend=os.pathsep)
        patch.setenv("SECONDS_PER_STEP", "0.002")
        with stoker.spawn(home=home, offline=True, config={"speculation": False}) as owner:
            yield Real(owner, Path(home), models)


@pytest.fixture
def client(worker, connect):
    connected = connect(worker.endpoint)
    connected.reload(worker.chat)
    return connected


def test_a_load_reports_progress_and_becomes_the_default(worker, connect):
    client, progress = connect(worker.endpoint), []
    info = client.reload(worker.embedder, on_progress=progress.append)
    assert (info.model_id, info.model_type) == (worker.embedder, "embedding")
    assert info.capabilities == ["embeddings"]
    assert (progress[-1].stage, progress[-1].model_id) == ("load", worker.embedder)
    assert client.embeddings.create(input="a").model == worker.embedder
    assert client.models.retrieve(worker.embedder).loaded.digest == info.digest
    assert worker.embedder in [each.model_id for each in client.status().models]


@pytest.mark.parametrize(
    ("fields", "text", "matched_stop"),
    [
        ({}, "One, two.", None),
        ({"stream_options": {"include_usage": True}}, "One, two.", None),
        ({"stop": ["wo", "e, t"]}, "On", "e, t"),
    ],
)
def test_an_answer_ends(worker, client, fields, text, matched_stop):
    chunks = list(chat(client, worker.prompt("One, two."), **fields))
    folded = fold(chunks)
    assert (folded.texts, folded.finishes) == ({0: text}, {0: "stop"})
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert choices[-1].matched_stop == matched_stop
    assert "".join(token.text for each in choices for token in each.tokens) == text
    assert bool(chunks[-1].choices) != ("stream_options" in fields)


def test_max_tokens_cuts_an_answer_short(worker, client):
    folded = fold(chat(client, worker.prompt(COUNT), max_tokens=5))
    assert (folded.finishes, folded.usage[1]) == ({0: "length"}, 5)
    assert COUNT.startswith(folded.texts[0])


def test_tokens_count_the_prompt_and_spell_the_answer(worker, client):
    folded = fold(chat(client, messages := worker.prompt("One, two.")))
    assert len(client.tokenize(messages=messages)) == folded.usage[0]
    assert client.detokenize(folded.tokens[0][:-1]) == "One, two."


def test_reasoning_and_a_tool_call(worker, client):
    call = ToolCall("weather", '{"city": "Oslo"}')
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools, tokens = (
        [{"type": "function", "function": {"name": "weather", "parameters": schema}}],
        [],
    )
    [choice] = client.chat.completions.create(
        messages=worker.prompt(Reasoning("Look it up."), call), tools=tools, on_token=tokens.append
    ).choices
    assert choice.finish_reason == "tool_calls"
    assert (choice.message.content, choice.message.reasoning_content) == (None, "Look it up.")
    [made] = choice.message.tool_calls
    assert (made.function.name, made.function.arguments) == (call.name, call.arguments)
    parts = [part for part, _ in groupby(each.part for each in tokens[:-1])]
    assert parts == ["reasoning", "tool_call"]


def test_an_interrupted_answer_keeps_its_text(worker, client):
    stream = chat(client, worker.prompt(COUNT[:7], HOLD, COUNT[7:]))
    first = take(stream, 3)
    client.interrupt_generate()
    folded = fold([*first, *stream])
    assert folded.finishes == {0: "abort"}
    assert COUNT.startswith(folded.texts[0])


def test_an_answer_continues_after_a_crash(worker, client):
    client.on_worker_back((back := threading.Event()).set)
    before = client.keep_alive().worker_id
    stream = chat(client, worker.prompt(COUNT[:7], HOLD, COUNT[7:]))
    first = take(stream, 3)
    worker.crash()
    assert fold([*first, *stream]).texts == {0: COUNT}
    assert back.wait(20)
    assert client.keep_alive().worker_id != before


def test_embeddings_are_unit_vectors(worker, client):
    response = client.embeddings.create(model=worker.embedder, input=["a b", "c"], dimensions=8)
    assert [(each.index, len(each.embedding)) for each in response.data] == [(0, 8), (1, 8)]
    assert sum(x * x for x in response.data[0].embedding) == pytest.approx(1, abs=1e-3)


def test_the_best_documents_come_first(worker, client):
    response = client.rerank(
        "a b", ["c", "a b", "a"], model=worker.reranker, top_n=2, normalize=True
    )
    best, second = (each.relevance_score for each in response.results)
    assert 1 >= best >= second >= 0


def test_refusals_name_the_same_field(worker, client):
    client.reload(worker.chat, context_window_size=256)
    with pytest.raises(stoker.ContextWindowSizeExceededError) as refused:
        client.chat.completions.create(messages=say(COUNT * 3))
    assert refused.value.details["param"] == "messages"
    assert refused.value.details["prompt_tokens"] > refused.value.details["limit"] == 256
    for call in (
        lambda: client.embeddings.create(model=worker.chat, input="a"),
        lambda: client.rerank("a", ["b"], model=worker.chat),
        lambda: client.chat.completions.create(model=worker.embedder, messages=HELLO),
    ):
        with pytest.raises(stoker.InvalidRequestError) as refused:
            call()
        assert refused.value.details["param"] == "model"
