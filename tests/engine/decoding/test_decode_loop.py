"""The real decode loop on real models, with no server: whatever else happens, answers are equal."""

import math
import os
import random
import threading
from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from stoker_engine.backend.context import BatchEntry, Patches
from stoker_engine.backend.interruption import AbortSignal
from stoker_engine.backend.native_log import start_backend
from stoker_engine.decoding import kv_offloader
from stoker_engine.decoding.disk_cache import DiskCache
from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.models.loading import ModelLoader
from stoker_engine.output.generation import Generation, GenerationSpec
from stoker_engine.runtime.logs import log
from stoker_engine.scheduling.model_proposer import ModelProposer
from stoker_engine.store.files import open_gguf
from stoker_protocol.chunks import ChunkWriter
from stoker_protocol.errors import InternalError, PluginError
from stoker_protocol.options import ChatOptions
from stoker_protocol.requests import CompletionRequest
from tests import tiny_models
from tests.kit import eventually, kill, only

CONTEXT = 160  # The KV cache then has room for about five sequences, so many are preempted.


@pytest.fixture
def load(cleanup):
    def open_model(path, context=CONTEXT, draft=None):
        start_backend()
        files = replace(open_gguf(Path(path)), draft=draft and open_gguf(Path(draft)))
        loader = ModelLoader(files, ChatOptions(context_window_size=context, draft_model=draft))
        return cleanup.enter_context(closing(loader.load(threads=1)))

    return open_model


class FailsLater:
    def __init__(self, steps):
        self._steps = steps

    def process_logits(self, logits):
        self._steps -= 1
        if self._steps < 0:
            raise PluginError("On purpose")

    def process_sampled_token(self, token):
        pass


class Reader:
    """One generation's listener."""

    gathering = False

    def __init__(self, body):
        self.body, self.credit, self.outcome = body, 0, None
        self.tokens = [[] for _ in range(body.choice_count)]
        self.logprobs = [[] for _ in range(body.choice_count)]
        self.ended = threading.Event()

    def submit(self, loop, model, credit, *, scope="", client=0, speculate=True, fails_after=None):
        order = GenerationSpec(
            body=self.body,
            client=client,
            cache_scope=scope,
            speculate=speculate,
            seed=self.body.seed,
            created=0,
            received=0.0,
            replay=[],
            writer=ChunkWriter("id", self.body, "model", 0),
            processors=lambda: [] if fails_after is None else [FailsLater(fails_after)],
        )
        self.credit = credit
        loop.submit(loop.prepare(Generation(order, model, CONTEXT)), self, credit)
        return self

    def on_chunks(self, chunks):
        self.credit -= len(chunks)
        for choice in (choice for chunk in chunks for choice in chunk.choices):
            self.tokens[choice.index] += [token.id for token in choice.tokens]
            self.logprobs[choice.index] += choice.logprobs.token_logprobs if choice.logprobs else []
        if chunks[-1].usage:
            aborted = chunks[-1].choices[0].finish_reason == "abort"
            self._end("cancelled" if aborted else "whole")

    def on_progress(self, *_):
        pass

    def on_error(self, error):
        self._end("failed")

    def _end(self, outcome):
        self.outcome = outcome
        self.ended.set()


def run_alone(loop, model, body, **how):
    reader = Reader(body).submit(loop, model, math.inf, **how)
    assert reader.ended.wait(60)
    assert reader.outcome == "whole"
    with (
        loop.compute_lock
    ):  # The step goes on to save its prefixes, and the model must outlive that.
        return reader


def random_request(dice):
    """Prompts share prefixes of many lengths, and a small alphabet makes drafts come true."""

    def prompt():
        stem = random.Random(dice.randrange(3)).randbytes(dice.choice([0, 20, 70, 70]))
        return [*stem, *dice.randbytes(dice.randint(1, 12))]

    repeats = dice.random() < 0.4
    return CompletionRequest(
        prompt=[prompt() for _ in range(dice.choice([1, 1, 2, 6]))],
        n=dice.choice([1, 1, 2, 3]),
        max_tokens=dice.choice([1, 4, 20, 70]),
        seed=dice.randrange(1000),
        temperature=0 if repeats else 1,
        logit_bias=only("ab") if repeats else None,
        logprobs=0,
        echo=dice.random() < 0.2,
        ignore_eos=True,
        priority=dice.choice(["interactive", "normal", "background"]),
    )


class RandomUsers:
    """After each step, submits, reads, cancels and isolates at random, on the decode thread."""

    def __init__(self, model, disk, bodies, dice):
        self._model, self._bodies, self._dice = model, [*bodies], dice
        self._isolated = False
        self.readers, self.done = [], threading.Event()
        self.loop = DecodeLoop(self._after_step, disk, standby=True)
        self._submit(math.inf)

    def _after_step(self, deliver):
        deliver()
        if self._isolated:
            self._isolated = False
            self.loop.isolate(None)
        live = self._act()
        while (live or self._bodies) and not any(each.credit > 0 for each in live):
            live = self._act()
        if not live:
            self.done.set()

    def _act(self):
        dice, live = self._dice, [each for each in self.readers if not each.outcome]
        roll = dice.random()
        if self._bodies and (not live or (roll < 0.1 and len(live) < len(self.readers) // 6)):
            live.append(self._submit(dice.randint(1, 12)))
        elif live and roll > 0.985:
            self.loop.abort(dice.choice(live))
        elif live and roll > 0.97 and (chosen := dice.choice(live)).credit > 0:
            self._isolated = True
            self.loop.isolate(chosen)
        elif live and roll > 0.5:
            (chosen := dice.choice(live)).credit += (credit := dice.randint(1, 30))
            self.loop.add_credit(chosen, credit)
        return live

    def _submit(self, credit):
        dice = self._dice
        self.readers.append(reader := Reader(self._bodies.pop()))
        fails = len(self.readers) % 6 == 0
        fails_after = dice.randrange(min(reader.body.max_tokens, 8)) if fails else None
        client = dice.randrange(3)
        return reader.submit(self.loop, self._model, credit, client=client, fails_after=fails_after)


def assert_same(reader, expected):
    for field in ("tokens", "logprobs"):
        for got, whole in zip(getattr(reader, field), getattr(expected, field), strict=True):
            assert got == pytest.approx(whole[: len(got)], abs=1e-3)
            assert len(got) == len(whole) or reader.outcome != "whole"


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "1"))))
@pytest.mark.parametrize("kind", [*tiny_models.KINDS, "mtp"])
def test_every_answer_equals_the_same_request_run_alone(
    load, drafted_models, tmp_path, monkeypatch, caplog, kind, seed
):
    # A tiny drafter is as slow as its model. On a clock that stands still, it is worth using.
    monkeypatch.setattr(
        "stoker_engine.models.model.ModelProposer", partial(ModelProposer, clock=lambda: 0.0)
    )
    monkeypatch.setattr(kv_offloader, "_UNSAVED_LIMIT_WITH_STANDBY", (3, 0))
    passes, run_pass = Counter(), ModelProposer._run_pass

    def count_pass(proposer, streams):
        passes[len(streams)] += 1
        return run_pass(proposer, streams)

    monkeypatch.setattr(ModelProposer, "_run_pass", count_pass)
    path, draft = drafted_models[kind]
    dice = random.Random(f"{kind} {seed}")
    bodies = [random_request(dice) for _ in range(36)]
    # Whatever the seed, the first requests are drafted, and some later ones fill the KV cache.
    for body in bodies[:3]:
        body.prompt, body.n, body.max_tokens, body.logit_bias = body.prompt[:1], 1, 70, only("a")
    for body in bodies[10::10]:
        body.n, body.max_tokens = 8, 70
    alone, model = DecodeLoop(lambda deliver: deliver(), None), load(path)
    expected = [
        run_alone(alone, model, body, scope=f"own {i}", speculate=False)
        for i, body in enumerate(bodies)
    ]

    disk = DiskCache(tmp_path, 2**30)
    users = RandomUsers(load(path, draft=draft), disk, bodies[::-1], dice)
    assert users.done.wait(100)
    for reader, whole in zip(users.readers, expected, strict=True):
        assert_same(reader, whole)
    outcomes, counters = Counter(each.outcome for each in users.readers), users.loop.counters
    assert outcomes.keys() == {"whole", "cancelled", "failed"}
    assert counters.cached_tokens
    assert counters.preemptions or kind == "recurrent"  # It has no KV cache to fill.
    assert counters.accepted_tokens
    assert max(passes) > 1
    assert "drafter failed" not in caplog.text

    with users.loop.compute_lock:
        disk.flush(30)
    restarted = DecodeLoop(lambda deliver: deliver(), DiskCache(tmp_path, 2**30))
    model = load(path)
    for body, whole in zip(bodies, expected, strict=True):
        assert_same(run_alone(restarted, model, body), whole)


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_slow_reader_of_many_prompts_gets_right_answers(spawn, open_wire, models, kind):
    model, dice = models[kind], random.Random(0)
    prompts = [[*dice.randbytes(71)] for _ in range(128)]
    request = {"prompt": prompts, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    with spawn(model, {"cache": {"disk": False}}) as reference:
        expected = [each.text for each in reference.completions.create(**request).choices]

    client = spawn(model)
    wire, texts, count = open_wire(client.endpoint), [""] * 128, 0
    wire.call("completionStreamInit", {"modelId": model, "request": request}, uuid="a")
    while count < 4 * 128:
        eventually(lambda: (status := client.status()).queue.paused or not status.streams)
        for chunk in wire.call("nextChunk", {"streamId": "a", "after": count})["chunks"]:
            [choice], count = chunk["choices"], count + 1
            texts[choice["index"]] += choice["text"]
    assert texts == expected
    kill(client)
    assert [each.text for each in client.completions.create(**request).choices] == expected


def test_forks_of_a_long_prompt_never_overfill_the_window_cache(load, models):
    """Every slot is in use and past its window, and the prompt is longer than the window cache."""
    context = load(models["sliding"], 4096).context
    prompt = [*random.Random(0).randbytes(4000)]
    for start in range(0, len(prompt), 500):
        context.decode([BatchEntry(0, start, prompt[start : start + 500], 0)])
    assert all(context.copy(0, slot, None) for slot in range(1, context.slots))
    for position in range(4000, 4040):
        entries = [BatchEntry(slot, position, [position % 256], 1) for slot in range(context.slots)]
        first, *others = (rows[0] for rows in context.decode(entries))
    assert np.allclose(others, first, atol=1e-4)


def test_an_aborted_step_changes_no_slot_and_logs_no_failure(load, models, caplog):
    context, signal = load(models["dense"]).context, AbortSignal()
    empty = context.state_size(0)
    signal.set()
    with caplog.at_level("INFO", log.name):
        assert context.decode([BatchEntry(0, 0, [1, 2, 3], 1)], signal) is None
    assert (context.state_size(0), caplog.messages) == (empty, [])
    assert (
        context.decode([BatchEntry(0, 0, [1, 2, 3], 1)]) is not None
    )  # The signal was that step's.


def test_an_aborted_image_does_not_count_as_read(load, models):
    context, signal = load(models["dense"]).context, AbortSignal()
    rows, offsets = np.ones((2, tiny_models.WIDTH), np.float32), np.int32([[0] * 4, [1] * 4])
    signal.set()
    with pytest.raises(InternalError, match="aborted while it read an image"):
        context.decode([BatchEntry(0, 0, [-1, -1], 0, Patches(rows, offsets, True))], signal)
