"""Durable answers outlive their client and their worker, and every reader gets the same chunks."""

import stat
import subprocess
import sys
import uuid

import anyio
import pytest

import stoker
from tests.kit import ENDLESS, HELLO, chat, eventually, fold, is_gone, kill, only, take

SHORT = {"ignore_eos": True, "max_tokens": 300, "seed": 1}


@pytest.fixture
def name():
    return f"answer {uuid.uuid4().hex}"


def has_status(client, name, status):
    return eventually(lambda: (found := client.answers.retrieve(name)).status == status and found)


def test_an_unread_answer_goes_on_and_can_be_read_from_any_chunk(client, connect, endpoint, name):
    expected = fold(chat(client, n=2, **SHORT))
    stream = chat(client, n=2, durable=name, **SHORT)
    client.close()
    later = connect(endpoint)
    answer = has_status(later, name, "completed")
    assert (answer.tokens, answer.choices, answer.id) == (600, 2, stream.id)
    assert answer in later.answers.list()
    chunks = list(later.answers.attach(name))
    assert fold(chunks) == expected
    for after in (1, 299, answer.chunks):
        assert list(later.answers.attach(name, after)) == chunks[after:]
    with pytest.raises(stoker.InvalidRequestError, match=f"has {answer.chunks} chunks"):
        list(later.answers.attach(name, answer.chunks + 1))


def test_a_name_is_an_idempotency_key(client, name):
    def ask(prompt):
        return client.completions.create(prompt=prompt, max_tokens=20, durable=name)

    with pytest.raises(stoker.ContextWindowSizeExceededError):
        ask("a" * 100_000)
    first = ask("a")
    assert ask("a") == first
    with pytest.raises(stoker.InvalidRequestError, match="another request"):
        ask("b")
    assert fold(client.answers.attach(name)).texts == {0: first.choices[0].text}
    client.answers.delete(name)
    assert ask("b").id != first.id


@pytest.mark.parametrize("method", ["retrieve", "attach", "cancel", "delete"])
def test_an_unknown_name_is_an_error(client, name, method):
    with pytest.raises(stoker.AnswerNotFoundError, match=name):
        getattr(client.answers, method)(name)
    with pytest.raises(stoker.InvalidRequestError):
        getattr(client.answers, method)("")


def test_the_wire_has_webllms_names(client, endpoint, open_wire, models, name):
    wire, named = open_wire(endpoint), {"sessionId": name}
    request = {"model": models["dense"], "messages": HELLO, "max_tokens": 9, "durable": name}
    response = wire.call("chatCompletionNonStreaming", {"request": request})
    [listed] = [each for each in wire.call("listResumableSessions") if each["sessionId"] == name]
    assert listed["emittedTokens"] == response["usage"]["completion_tokens"]
    assert wire.call("listResumableSessions", {"namespace": name}) == []
    for options in (None, {"continueGeneration": True}):
        recovered = wire.call("resumeChatCompletion", named | {"options": options})
        assert recovered["recoveredText"] == response["choices"][0]["message"]["content"]
        assert recovered["response"] == response
    wire.call("resumeChatCompletionStreamInit", named | {"streamId": "s"})
    assert wire.call("completionStreamNextChunk", {"streamId": "s"})["id"] == response["id"]
    wire.call("completionStreamReturn", {"streamId": "s"})
    assert wire.error("nextChunk", {"streamId": "s", "after": 1})["name"] == "StreamNotFoundError"
    wire.call("chatCompletionStreamInit", {"request": request}, uuid="again")
    assert wire.pull_all("again")[-1]["usage"] == response["usage"]
    wire.call("deleteResumableSession", named)
    assert wire.error("resumeChatCompletion", named)["name"] == "AnswerNotFoundError"


def test_the_async_api_is_alike(client, name):
    async def main():
        answers, create = client.aio.answers, client.aio.chat.completions.create
        stream = await create(messages=HELLO, stream=True, durable=name, **SHORT)
        chunks = [chunk async for chunk in stream]
        assert [chunk async for chunk in await answers.attach(name, 5)] == chunks[5:]
        assert await answers.cancel(name) == await answers.retrieve(name)
        await answers.delete(name)
        assert name not in [each.name for each in await answers.list()]

    anyio.run(main, backend="trio")


def test_cancelling_and_deleting_stop_the_work(faults, spawn, open_wire, home):
    faults(seconds_per_step=0.005)
    client = spawn()
    chat(client, max_tokens=2).close()
    assert client.answers.list() == []
    assert not (home / "journal").exists()
    wire = open_wire(client.endpoint)

    def cancel_as_operator(_):
        [found] = [each for each in wire.call("listRequests") if each["kind"] == "durable"]
        wire.call("cancelRequest", {"requestId": found["id"]})

    stops = (stoker.Stream.interrupt, lambda _: client.answers.cancel("1"), cancel_as_operator)
    for name, stop in zip("012", stops, strict=True):
        chunks = take(stream := chat(client, durable=name, **ENDLESS), 3)
        stop(stream)
        chunks += stream
        assert fold(chunks).finishes == {0: "abort"}
        assert client.answers.retrieve(name).status == "cancelled"
        assert list(client.answers.attach(name)) == chunks

    secret = "a very private question"
    take(stream := client.completions.create(prompt=secret, durable="3", stream=True, **ENDLESS), 3)
    files = [path for path in (home / "journal").rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert any(secret.encode() in path.read_bytes() for path in files)
    client.answers.delete("3")
    with pytest.raises(stoker.AnswerNotFoundError):
        list(stream)
    assert not any(secret.encode() in path.read_bytes() for path in files)
    eventually(lambda: client.status().streams == 0)


def test_a_new_worker_continues_tools_and_grammars_unasked(faults, spawn):
    faults(seconds_per_step=0.01)
    client = spawn()
    text = {"type": "string", "minLength": 120, "maxLength": 120}
    schema = {"type": "object", "properties": {"text": text}, "required": ["text"]}
    common = {"seed": 2, "n": 2, "logit_bias": only("ab"), "max_tokens": 200}
    requests = {
        "grammar": {"response_format": {"type": "json_object", "schema": schema}},
        "tool": {
            "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
            "tool_choice": "required",
        },
    }
    seen = {}
    for name, request in requests.items():
        with chat(client, durable=name, **request, **common) as stream:
            seen[name] = take(stream, 60)
    assert {each.status for each in client.answers.list()} == {"running"}
    kill(client)
    for name, request in requests.items():
        has_status(client, name, "completed")
        chunks = list(client.answers.attach(name))
        assert chunks[:60] == seen[name]
        assert fold(chunks) == fold(chat(client, **request, **common))


def test_a_seen_chunk_never_changes_even_if_the_next_worker_would_differ(faults, spawn, tmp_path):
    (plugin := tmp_path / "noise.py").write_text(
        "import numpy as np\n"
        "class Noise:\n"
        "    def process_logits(self, logits):\n"
        "        return logits + 9 * np.random.default_rng().random(len(logits), np.float32)\n"
        "    def process_sampled_token(self, token): pass\n"
        "    def reset_state(self): pass\n"
        "def register(plugins):\n"
        "    plugins.add_logit_processor(Noise)\n"
    )
    faults(seconds_per_step=0.003)
    client = spawn(plugins=[plugin])
    stream, chunks = chat(client, durable="noisy", logprobs=True, **SHORT), []
    for _ in range(2):
        chunks += take(stream, 70)
        kill(client)
    chunks += stream
    assert fold(chunks).usage[1] == 300
    assert list(client.answers.attach("noisy")) == chunks


def test_an_answer_is_picked_up_after_its_app_was_killed(faults, spawn, models):
    faults(seconds_per_step=0.005)
    app = f"""
import os, stoker
client = stoker.spawn()
client.set_app_config({{"model_list": [{{"model_id": "mine", "model": {models["dense"]!r}}}]}})
create = client.chat.completions.create
next(create(model="mine", messages={HELLO}, stream=True, durable="a", **{SHORT}))
create(model="mine", messages={HELLO}, stream=True, durable="b", **{SHORT})
print(client.status().pid, flush=True)
os.kill(os.getpid(), 9)
"""
    killed = subprocess.run([sys.executable, "-c", app], stdout=subprocess.PIPE, check=False)
    eventually(lambda: is_gone(int(killed.stdout)))
    client = spawn()
    assert [each.status for each in client.answers.list()] == ["paused", "paused"]
    assert fold(client.answers.attach("a")) == fold(chat(client, **SHORT))
    assert client.answers.cancel("b").status == "cancelled"
    assert fold(client.answers.attach("b")).finishes == {0: "abort"}


def test_two_workers_of_one_home_never_run_the_same_answer(faults, spawn):
    faults(seconds_per_step=0.005)
    first, second = spawn(), spawn()
    for name in ("followed", "cancelled"):
        chat(first, durable=name, **SHORT | (ENDLESS if name == "cancelled" else {})).close()
    chunks = take(stream := second.answers.attach("followed"), 20)
    second.answers.cancel("cancelled")
    eventually(lambda: first.status().streams < 2)
    assert second.status().counters.requests == 0
    first.close()
    assert fold([*chunks, *stream]) == fold(chat(second, **SHORT))
    assert fold(second.answers.attach("cancelled")).finishes == {0: "abort"}


def test_an_unread_answer_that_crashes_the_worker_fails_alone(faults, spawn):
    faults(seconds_per_step=0.005)
    client = spawn()
    chat(client, durable="innocent", **SHORT).close()
    with pytest.raises(stoker.WorkerCrashedError):
        client.completions.create(prompt=[1, 5], durable="poison")
    assert not client.answers.retrieve("poison").resumable
    assert fold(client.answers.attach("innocent")).finishes == {0: "length"}
    pid = client.status().pid
    with pytest.raises(stoker.WorkerCrashedError):
        client.completions.create(prompt=[1, 5], durable="poison")
    assert client.status().pid == pid


def test_a_changed_model_fails_the_answer_until_it_is_back(faults, spawn, models, tmp_path):
    faults(seconds_per_step=0.005)
    (path := tmp_path / "model.gguf").symlink_to(models["dense"])
    with spawn(str(path)) as first:
        chunks = take(chat(first, durable="a", **SHORT), 5)
    path.unlink()
    path.symlink_to(models["vision"])
    client = spawn(None)
    stream = client.answers.attach("a")
    assert take(stream, 5) == chunks
    with pytest.raises(stoker.ModelChangedError):
        list(stream)
    assert "has changed" in client.answers.retrieve("a").reason
    client.unload(path)
    path.unlink()
    path.symlink_to(models["dense"])
    assert fold(client.answers.attach("a")) == fold(chat(client, model=path, **SHORT))


def test_the_shared_worker_is_not_idle_while_it_has_an_answer(faults, models):
    faults(seconds_per_step=0.008)
    with stoker.shared(idle_seconds=1) as client:
        pid = client.status().pid
        chat(client, model=models["dense"], durable="a", **SHORT).close()
    eventually(lambda: is_gone(pid))
    with stoker.spawn() as later:
        assert later.answers.retrieve("a").status == "completed"


def test_an_unread_answer_goes_on_after_a_standby_or_a_suspension(faults, spawn):
    faults(seconds_per_step=0.005)
    client = spawn(standby=True)
    with chat(client, durable="a", **SHORT) as stream:
        chunks = take(stream, 5)
    kill(client)
    with client.suspend():
        assert client.answers.retrieve("a").resumable
    has_status(client, "a", "completed")
    assert fold([*chunks, *client.answers.attach("a", 5)]) == fold(chat(client, **SHORT))
