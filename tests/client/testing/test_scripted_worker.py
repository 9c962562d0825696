"""What a test can script, through the `stoker_worker` fixture."""

import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import stoker
from stoker.testing import Crash, Delay, Reasoning, ReportProgress, ToolCall
from tests import ROOT
from tests.kit import HELLO, chat, fold, say, take


@pytest.fixture
def client(stoker_worker, connect):
    return connect()


def ask(client, text="Hello", **fields):
    return client.chat.completions.create(messages=say(text), **fields).choices[0].message.content


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Rain in {city}"


def test_answers_come_in_order_and_requests_are_recorded(stoker_worker, client):
    for text in (" Grüße,\r\n\n世界 🎉 ", "", "b"):
        stoker_worker.answer(text)
    assert ask(client, "One", model="acme/any", temperature=0.5) == " Grüße,\r\n\n世界 🎉 "
    assert ask(client) == ""
    assert client.completions.create(prompt="a").choices[0].text == "b"
    first, _, last = stoker_worker.requests
    assert first == {"model": "acme/any", "messages": say("One"), "temperature": 0.5}
    assert last["prompt"] == "a"


def test_shared_attaches_to_it_and_starts_nothing(stoker_worker, home):
    stoker_worker.answer("Hi")
    with stoker.shared() as client:
        assert ask(client) == "Hi"
    assert not [*home.iterdir()]


def test_an_app_runs_the_tools_that_the_script_calls(stoker_worker, client):
    stoker_worker.answer(*(ToolCall("weather", {"city": each}) for each in ("Oslo", "Tromsø")))
    stoker_worker.answer("Take a coat.")
    client.act(HELLO, [weather])
    results = [each["content"] for each in stoker_worker.requests[1]["messages"][2:]]
    assert results == ["Rain in Oslo", "Rain in Tromsø"]


def test_an_event_or_a_delay_holds_up_only_its_own_answer(stoker_worker, client):
    stoker_worker.answer("a", released := threading.Event(), Delay(0.05), " b")
    stoker_worker.answer("other")
    first = take(held := chat(client), 1)
    assert ask(client) == "other"
    assert client.status().streams == 1
    start = time.monotonic()
    released.set()
    assert fold([*first, *held]).texts == {0: "a b"}
    assert time.monotonic() - start >= 0.05


def test_a_long_delay_runs_into_a_timeout(stoker_worker, client):
    stoker_worker.answer(Delay(3600), "late")
    client.keep_alive()
    with pytest.raises(stoker.RequestTimeoutError):
        ask(client, timeout=0.1)


def test_an_error_is_raised_after_the_text_before_it(stoker_worker, client):
    stoker_worker.answer(stoker.OverloadedError("Busy", limit=3))
    stoker_worker.answer("Half", stoker.InternalError("Broken"), " never")
    with pytest.raises(stoker.OverloadedError, match="Busy") as refused:
        ask(client)
    assert refused.value.details == {"limit": 3}
    stream = chat(client)
    assert next(stream).choices[0].delta.content == "Half"
    with pytest.raises(stoker.InternalError, match="Broken"):
        next(stream)


def test_an_answer_survives_crashes_until_three_come_in_a_row(stoker_worker, client):
    stoker_worker.answer(Crash(), "a", Crash(), Crash(), " b", Crash())
    stoker_worker.answer(Crash(), Crash(), Crash(), "never")
    assert fold(chat(client)).texts == {0: "a b"}
    assert len(stoker_worker.requests) == 1
    with pytest.raises(stoker.WorkerCrashedError):
        ask(client)


def test_a_closed_worker_is_unavailable(stoker_worker, client):
    client.keep_alive()
    stoker_worker.close()
    with pytest.raises(stoker.WorkerUnavailableError):
        ask(client, timeout=1)


def test_a_conversation_slides_its_window_and_uses_one_answer_a_turn(stoker_worker, client):
    stoker_worker.add_model("small", context_size=40)
    conversation = client.conversation(model="small", overflow="slide")
    for turn in range(6):
        stoker_worker.answer(f"Answer {turn}")
        conversation.send("word " * 8)
        assert conversation.messages[-1]["content"] == f"Answer {turn}"
    assert len(stoker_worker.requests) == 6
    assert len(stoker_worker.requests[-1]["messages"]) < 11
    stoker_worker.answer(stoker.ContextWindowSizeExceededError("Too long"))
    with pytest.raises(stoker.ContextWindowSizeExceededError, match="Too long"):
        client.conversation(overflow="slide").send("Hi")


def test_progress_is_reported_by_stage(stoker_worker, client):
    halfway = [ReportProgress(0.5)]
    stoker_worker.add_model("acme/new", size=1000, download=halfway, load=[Crash(), *halfway])
    stoker_worker.answer(ReportProgress(0.25), "Hi")
    seen = []
    assert ask(client, model="acme/new", on_progress=seen.append) == "Hi"
    assert [each.completed for each in seen if each.stage == "download"] == [0, 500, 1000]
    last = [(each.stage, each.progress) for each in seen[-3:]]
    assert last == [("load", 0.5), ("load", 1), ("prefill", 0.25)]


def test_a_download_can_be_cancelled_can_fail_and_goes_on_where_it_stopped(stoker_worker, client):
    released, begun = threading.Event(), threading.Event()
    stoker_worker.add_model("acme/new", download=[released, stoker.DownloadError("No space")])
    assert (client.models.retrieve("acme/new").stored, client.models.list()) == (False, [])
    with ThreadPoolExecutor() as threads:
        pull = threads.submit(client.models.pull, "acme/new", on_progress=lambda _: begun.set())
        assert begun.wait(20)
        client.interrupt_generate()
        assert isinstance(pull.exception(), stoker.AbortedError)
    client.keep_alive()  # The worker has handled the interrupt once it answers this.
    released.set()
    with pytest.raises(stoker.DownloadError, match="No space"):
        client.models.pull("acme/new")
    assert client.models.pull("acme/new").stored
    assert [each.id for each in client.models.list()] == ["acme/new"]
    client.models.delete("acme/new")
    assert client.models.list() == []


def test_an_answer_that_is_stopped_while_its_model_loads_uses_no_script(stoker_worker, client):
    stoker_worker.add_model("acme/slow", load=[threading.Event()])
    stoker_worker.answer("Hi")
    stream = chat(client, model="acme/slow", on_progress=lambda _: client.interrupt_generate())
    assert fold(stream).finishes == {0: "abort"}
    assert ask(client) == "Hi"


def test_a_model_has_the_facts_that_it_was_given(stoker_worker, client):
    stoker_worker.add_model("acme/eyes", model_type="VLM", context_size=99, quantizations=["Q8_0"])
    stoker_worker.add_model("acme/huge", load_error="It needs 80 GB")
    client.set_app_config({"model_list": [{"model_id": "eyes", "model": "acme/eyes"}]})
    eyes, huge = map(client.models.retrieve, ["eyes", "acme/huge"])
    assert (eyes.fits, eyes.vision, eyes.plan.context_size) == (True, True, 99)
    assert (eyes.model_type, eyes.quantizations) == ("VLM", ["Q8_0"])
    assert (huge.fits, huge.load_error) == (False, "It needs 80 GB")
    with pytest.raises(stoker.ModelLoadError, match="80 GB"):
        client.reload("acme/huge")


def test_retrieval_finds_the_text_that_shares_words(client):
    texts = ["Cats sleep all day.", "The invoice is due in March.", "March is cold."]
    question = "When is the invoice due?"
    embedded = client.embeddings.create(input=[question, *texts]).data
    query, *vectors = (each.embedding for each in embedded)
    scores = [sum(a * b for a, b in zip(query, each, strict=True)) for each in vectors]
    assert scores[1] > scores[2] > scores[0]
    assert [each.index for each in client.rerank(question, texts, top_n=2).results] == [1, 2]


@pytest.mark.parametrize(
    ("steps", "call", "message"),
    [
        (None, ask, "no answer for completion number 1"),
        ([ToolCall("weather")], ask, "calls the tool 'weather'.* none"),
        ([Reasoning("Hm")], lambda client: client.completions.create(prompt="a"), "only a chat"),
        (["a"], lambda client: ask(client, n=2), "not support several choices"),
        (["a"], lambda client: ask(client, logprobs=True), "not support `logprobs`"),
        (["a"], lambda client: ask(client, durable="job"), "not support `durable`"),
        (None, lambda client: client.answers.list(), "not support `listResumableSessions`"),
        (None, lambda client: client.suspend().__enter__(), "not support `.*uspen"),
        (None, lambda client: client.custom_request("echo"), "not support `customRequest`"),
    ],
)
def test_what_is_not_scripted_gets_a_clear_error(stoker_worker, client, steps, call, message):
    if steps:
        stoker_worker.answer(*steps)
    with pytest.raises(stoker.InvalidRequestError, match=message):
        call(client)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda worker: worker.answer(["a"]), "is not a step"),
        (lambda worker: worker.answer(Crash), "is not a step"),
        (lambda worker: worker.answer(stoker.WorkerUnavailableError("")), "Use `Crash"),
        (lambda worker: worker.add_model("a", load=["text"]), "is not a step"),
        (lambda worker: worker.add_model("a", model_type="chat"), "'chat'"),
        (lambda _: ToolCall("a", {"b": object()}), "not JSON serializable"),
        (lambda _: ReportProgress(50), "from 0 to 1"),
        (lambda _: Delay(-1), "0 seconds or more"),
    ],
)
def test_a_wrong_script_is_refused_as_it_is_written(stoker_worker, write, message):
    with pytest.raises((TypeError, ValueError), match=message):
        write(stoker_worker)


def test_a_raw_client_is_answered_in_json(stoker_worker, open_wire):
    wire = open_wire(stoker_worker.endpoint)
    assert wire.ask("keepAlive")["kind"] == "heartbeat"
    assert wire.error("nonsense")["details"] == {"param": "kind"}
    assert wire.error("nextChunk", {"streamId": "a", "after": 0})["name"] == "StreamNotFoundError"


def test_the_documented_tests_pass_without_the_engine(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL)
    guard = "import sys; sys.modules.update(stoker_engine=None, llama_cpp=None)"
    (tmp_path / "test_app.py").write_text("\n".join(blocks))
    flags = ["--disable-plugin-autoload", "-p", "stoker.pytest_plugin", str(tmp_path)]
    code = f"{guard}; import pytest; sys.exit(pytest.main({flags}))"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()
