"""Interrupting a request in each of its stages."""

import os
import signal
import threading

import pytest

import stoker
from tests.kit import ENDLESS, chat, eventually, fold, is_idle, only, say, take

ABORTED = {0: "abort"}


def test_an_interrupt_while_decoding_keeps_text_held_back_for_a_stop_string(client):
    stream = chat(client, n=2, logit_bias=only("a"), stop="a" * 999, **ENDLESS)
    chunks = take(stream, 5)
    threading.Thread(target=stream.interrupt).start()
    answer = fold([*chunks, *stream])
    assert answer.finishes == {0: "abort", 1: "abort"}
    assert answer.texts == {i: "a" * len(tokens) for i, tokens in answer.tokens.items()}


def test_an_interrupt_during_prefill_takes_effect_within_a_step(spawn, faults):
    faults(seconds_per_token=0.003)
    client, steps = spawn(), []

    def interrupt(_):
        client.interrupt_generate()
        steps.append(client.status().counters.steps)

    answer = fold(chat(client, say("a" * 5000), on_progress=interrupt))
    assert (answer.finishes, answer.usage[1]) == (ABORTED, 0)
    assert client.status().counters.steps <= steps[0] + 1


def test_an_interrupt_ends_a_queued_request_at_once(spawn, faults):
    faults(seconds_per_step=0.02)
    client, queued = spawn(), threading.Event()
    other_stream = chat(client, n=100, on_token=lambda _: None, **ENDLESS)
    take(other_stream, 100)
    stream = chat(client, on_progress=lambda each: each.stage == "queue" and queued.set())
    assert queued.wait(10)
    stream.interrupt()
    assert fold(stream).finishes == ABORTED
    assert client.status().streams == 1  # The other stream is still running.


def test_an_interrupt_while_loading_stops_the_load(spawn, faults, models):
    client = spawn(None)

    def interrupt(_):
        client.interrupt_generate()

    with pytest.raises(stoker.AbortedError):
        client.reload(models["slow"], on_progress=interrupt)
    assert fold(chat(client, model=models["slow"], on_progress=interrupt)).finishes == ABORTED
    with pytest.raises(stoker.AbortedError):
        client.reload(models["slow"], on_progress=lambda _: client.unload())
    client.reload(models["dense"])
    assert [each.model_id for each in client.status().models] == [models["dense"]]


def test_an_interrupt_never_affects_a_later_request(client):
    for _ in range(20):
        earlier = chat(client, **ENDLESS)
        client.interrupt_generate()
        later = chat(client, max_tokens=5, ignore_eos=True)
        assert (fold(earlier).finishes, fold(later).finishes) == (ABORTED, {0: "length"})
        earlier.interrupt()
    eventually(lambda: is_idle(client))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_the_client_ends_an_interrupted_answer_if_the_worker_is_dead_or_frozen(
    command, connect, models, fault
):
    worker, client = command("worker"), connect()
    stream = chat(client, model=models["dense"], **ENDLESS)
    chunks = take(stream, 5)
    os.kill(worker.pid, fault)
    stream.interrupt()
    answer = fold([*chunks, *stream])
    assert (answer.finishes, answer.usage[0]) == (ABORTED, 24)
