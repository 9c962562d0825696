"""`on_state`: the states that a status bar is told, with a real worker."""

import queue

import anyio
import pytest

import stoker
from tests.kit import chat, fold, kill


def names_until(states, last):
    names = [states.get(timeout=30).name]
    while names[-1] != last:
        names.append(states.get(timeout=30).name)
    return names


def test_the_states_follow_a_workers_life(spawn, models):
    client, states = spawn(None), queue.Queue()
    client.on_state(states.put)
    assert names_until(states, "ready") in (["starting", "ready"], ["ready"])

    client.reload(models["dense"])
    assert states.get(timeout=30) == stoker.WorkerState("loading", f"Loading {models['dense']}")
    assert names_until(states, "ready") == ["ready"]

    # Neither a pull nor an answer is a change of state, so the next one is the restart.
    client.models.pull(models["embedder"])
    fold(chat(client, max_tokens=2))
    kill(client)
    assert names_until(states, "ready") == ["restarting", "loading", "ready"]

    with client.suspend("training"):
        while (state := states.get(timeout=30)).name != "suspended":
            assert state.name == "restarting"
        assert state.text == "The worker is suspended for training"
    names_until(states, "ready")

    client.close()
    assert names_until(states, "stopped")


def test_a_request_that_loads_its_own_model_is_a_load(spawn, models):
    client, states = spawn(), queue.Queue()
    unsubscribe = client.on_state(states.put)
    assert names_until(states, "ready") == ["ready"]
    with pytest.raises(stoker.ModelNotFoundError):
        client.reload("missing.gguf")
    names_until(states, "ready")
    fold(chat(client, model=models["sliding"], max_tokens=2))
    assert names_until(states, "ready") == ["loading", "ready"]
    unsubscribe()
    client.on_state(states.put)
    client.close()
    assert names_until(states, "stopped") in (["ready", "stopped"], ["stopped"])
    assert states.empty()


def test_an_async_callback_runs_on_its_event_loop(connect, endpoint):
    async def first_states():
        send, receive = anyio.create_memory_object_stream(8)
        with send, receive, anyio.fail_after(30):
            unsubscribe = connect(endpoint).aio.on_state(send.send)
            while (await receive.receive()).name != "ready":
                pass
            unsubscribe()

    anyio.run(first_states)


def test_a_closed_client_has_stopped(spawn):
    client, states = spawn(None), queue.Queue()
    client.close()
    client.on_state(states.put)
    assert states.get(timeout=30) == stoker.WorkerState("stopped", "The client is closed")
