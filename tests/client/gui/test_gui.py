"""`stoker.qt`, `stoker.tk` and their examples, in real event loops."""

import os
import queue
import shutil
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import closing

import pytest
from PySide6.QtCore import QEvent, QEventLoop
from PySide6.QtWidgets import QApplication, QWidget
from shiboken6 import delete

import stoker
import stoker.qt
from examples import qt_chat
from stoker.gui.tasks import Batcher
from tests import ROOT, model_families
from tests.fake_hub import FakeHub
from tests.kit import (
    ENDLESS,
    HELLO,
    call_to,
    chat,
    eventually,
    is_idle,
    kill,
    only,
    say,
    saying,
    script,
)
from tests.tiny_models import END

LETTERS = {"logit_bias": only("abc"), "seed": 1}
SIGNALS = ("progress", "tokens", "reasoning", "text", "partial", "finished", "failed")


class ToolkitDriver:
    """Drives a GUI toolkit's event loop from a test."""

    def until(self, condition):
        """Run the event loop. Each step waits for an event, which a bridge's timer supplies."""
        while not condition():
            self.step()

    def record(self, job):
        return SignalRecorder(self, job)

    def outcome(self, job):
        return self.record(job).outcome()


class QtDriver(ToolkitDriver):
    """Drives Qt, on its offscreen platform."""

    Bridge = stoker.qt.Bridge
    destroy = staticmethod(delete)

    def __init__(self):
        self.app = QApplication.instance() or QApplication(["tests", "-platform", "offscreen"])
        self.root = QWidget()

    def widget(self):
        return QWidget(self.root)

    def step(self):
        self.app.processEvents(QEventLoop.ProcessEventsFlag.WaitForMoreEvents)
        self.app.sendPostedEvents(None, QEvent.Type.DeferredDelete)


class TkDriver(ToolkitDriver):
    """Drives Tk, on the given X display."""

    def __init__(self, display):
        self.tkinter = pytest.importorskip("tkinter", exc_type=ImportError)
        from stoker.tk import Bridge

        self.Bridge = Bridge
        self.root = self.tkinter.Tk(display)
        self.root.report_callback_exception = lambda *error: sys.excepthook(*error)
        self.root.tk.createcommand("bgerror", lambda text: sys.excepthook(None, text, None))

    def widget(self):
        return self.tkinter.Frame(self.root)

    def destroy(self, widget):
        widget.destroy()

    def step(self):
        self.root.tk.dooneevent()


class SignalRecorder:
    """Records each signal of a job, in order."""

    def __init__(self, toolkit, job):
        self.toolkit, self.job, self.events, self.threads = toolkit, job, [], set()
        for name in SIGNALS:
            getattr(job, name).connect(lambda value, name=name: self.append(name, value))

    def append(self, name, value):
        self.events.append((name, value))
        self.threads.add(threading.current_thread())

    def __getitem__(self, wanted):
        return [value for name, value in self.events if name == wanted]

    def outcome(self):
        self.toolkit.until(lambda: self["finished"] or self["failed"])
        assert self["finished"] + self["failed"] == [self.events[-1][1]]
        assert self.threads == {threading.main_thread()}
        return self.events[-1][1]


class BlockingImagePath:
    """An image that cannot be read until the test allows it."""

    def __init__(self):
        self.allowed = threading.Event()

    def __fspath__(self):
        assert threading.current_thread() is not threading.main_thread()
        self.allowed.wait()
        return "missing.png"


@pytest.fixture(scope="module")
def display():
    if not shutil.which("Xvfb"):
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            pytest.skip("Tk needs Xvfb or a display")
        yield None
        return
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield f":{server.stdout.readline().strip()}"
        server.terminate()


@pytest.fixture
def raised(monkeypatch):
    """Collect the exceptions from slots, which both toolkits would only print."""
    errors = []
    monkeypatch.setattr(sys, "excepthook", lambda _, error, __: errors.append(error))
    yield errors
    assert not errors


@pytest.fixture(scope="module", params=["qt", "tk"])
def toolkit(request):
    driver = QtDriver() if request.param == "qt" else TkDriver(request.getfixturevalue("display"))
    yield driver
    driver.destroy(driver.root)


@pytest.fixture
def ui(toolkit, raised, cleanup):
    cleanup.callback(toolkit.destroy, parent := toolkit.widget())
    toolkit.parent = parent
    return toolkit


@pytest.fixture
def bridge(ui, client):
    return ui.Bridge(ui.parent, client)


def text_of(answer):
    return answer.choices[0].message.content


def test_a_chat_waits_for_the_load_before_it(ui, connect, endpoint, models):
    bridge = ui.Bridge(ui.parent, connect(endpoint))
    load = ui.record(bridge.load(models["dense"], timeout=60))
    answer = ui.record(bridge.chat(messages := say("Hi"), max_tokens=9, **LETTERS))
    messages.clear()
    assert text_of(answer.outcome()) == "".join(answer["text"])
    assert sum(map(len, answer["tokens"])) == 9
    assert load.outcome().model_id == models["dense"]
    assert load["progress"]


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"batch_tokens": 1}, [1] * 10),
        ({"batch_tokens": 4}, [4, 4, 2]),
        ({"batch_tokens": 99}, [10]),
    ],
)
def test_tokens_are_batched_by_count(ui, bridge, options, sizes):
    answer = ui.record(bridge.chat(HELLO, max_tokens=10, **options, **LETTERS))
    answer.outcome()
    assert [*map(len, answer["tokens"])] == [*map(len, answer["text"])] == sizes


def test_batching_by_interval_emits_the_first_token_at_once(client):
    batcher, sizes = Batcher(seconds=3), []
    chunks = [each for each in chat(client, max_tokens=8, **LETTERS) if each.choices]
    for now, chunk in enumerate(each for each in chunks if each.choices[0].tokens):
        batcher.add(chunk)
        if batcher.is_due(now):
            sizes.append(len(dict(batcher.flush(now))["tokens"][0]))
    assert sizes == [1, 3, 3]


def test_reasoning_and_text_have_separate_signals(ui, bridge, tmp_path):
    bridge.load(model_families.write(tmp_path, "Hermes", "<think>")[0])
    limits = {"max_reasoning_tokens": 5, "max_tokens": 9}
    answer = ui.record(bridge.chat(HELLO, logit_bias=only("a"), batch_seconds=3600, **limits))
    answer.outcome()
    assert ("".join(answer["reasoning"]), "".join(answer["text"])) == ("aaaaa", "aaa")


def test_a_stopped_turn_keeps_its_text_and_the_next_can_start_at_once(ui, bridge, client):
    conversation = client.conversation(**LETTERS)
    first = ui.record(bridge.chat(conversation, "One", **ENDLESS))
    ui.until(lambda: first["text"])
    first.job.stop()
    ui.outcome(bridge.chat(conversation, "Two", max_tokens=2))
    again = ui.outcome(bridge.chat(conversation, max_tokens=3))
    first.outcome()
    first.job.stop()
    expected = ["One", "".join(first["text"]), "Two", text_of(again)]
    assert [each["content"] for each in conversation.messages] == expected


def test_each_kind_of_job_stops_while_there_is_no_worker(ui, connect, home):
    disconnected = connect(f"ipc://{home}/absent")
    bridge = ui.Bridge(ui.parent, disconnected)
    jobs = [
        bridge.chat(HELLO),
        bridge.load("a/b"),
        bridge.chat(HELLO),
        bridge.run(disconnected.status),
    ]
    answer, load, queued, status = map(ui.record, jobs)
    answer.job.stop()
    assert answer.outcome().choices[0].finish_reason == "abort"
    for each in (queued, load, status):
        each.job.stop()
        assert isinstance(each.outcome(), stoker.AbortedError)


def test_bad_arguments_arrive_as_failures(ui, bridge):
    jobs = [
        bridge.chat("Hi"),
        bridge.chat(HELLO, "Hi"),
        bridge.chat(HELLO, temperature=-1),
        bridge.chat(HELLO, batch_tokens=0),
        bridge.chat(HELLO, batch_seconds="1"),
        bridge.chat(HELLO, on_token=print),
        bridge.load(7),
    ]
    for each in [*map(ui.record, jobs)]:
        assert isinstance(each.outcome(), stoker.InvalidRequestError)
    assert isinstance(ui.outcome(bridge.run(None)), TypeError)


def test_a_failure_with_no_connected_slot_is_logged(ui, bridge, caplog):
    ui.outcome(bridge.chat("connected"))
    assert not caplog.records
    bridge.chat("unconnected")
    ui.until(lambda: "nothing is connected" in caplog.text)


def test_reading_an_image_does_not_block_other_jobs(ui, bridge, client):
    answer = ui.record(bridge.chat(say(["What is this?", image := BlockingImagePath()])))
    assert ui.outcome(bridge.run(client.tokenize, "a"))
    image.allowed.set()
    assert "Cannot read the image" in answer.outcome().message


def test_run_calls_its_callbacks_on_the_ui_thread(ui, bridge, client):
    threads = []
    job = bridge.run(
        client.generate,
        "Hi",
        max_tokens=3,
        on_token=lambda _: threads.append(threading.get_ident()),
    )
    assert isinstance(ui.outcome(job), str)
    assert set(threads) == {threading.get_ident()}


def test_closing_the_client_fails_the_open_jobs(ui, connect, home):
    disconnected = connect(f"ipc://{home}/absent")
    bridge = ui.Bridge(ui.parent, disconnected)
    answer = ui.record(bridge.chat(HELLO))
    assert ui.outcome(bridge.run(disconnected.close)) is None
    assert isinstance(answer.outcome(), stoker.AbortedError)


def test_a_slot_may_raise_or_run_the_event_loop(ui, bridge, client, raised):
    def run_nested_loop(_):
        ui.outcome(bridge.run(client.status))
        raise KeyError

    job = bridge.chat(HELLO, max_tokens=4, batch_tokens=1, **LETTERS)
    job.text.connect(run_nested_loop)
    answer = ui.record(job)
    assert text_of(answer.outcome()) == "".join(answer["text"])
    assert [type(each) for each in raised] == [KeyError] * 4
    raised.clear()


def test_destroying_the_widget_stops_signals_and_cancels_the_request(ui, bridge, client):
    widget = ui.widget()
    short_lived = ui.Bridge(widget, client)
    answer = ui.record(short_lived.chat(HELLO, batch_tokens=1, **ENDLESS))
    answer.job.tokens.connect(lambda _: ui.destroy(widget))
    del short_lived
    ui.until(lambda: answer["tokens"])
    eventually(lambda: is_idle(client))
    ui.outcome(bridge.run(client.status))
    assert len(answer["tokens"]) == 1
    assert answer.events[-1][0] == "tokens"


def test_destroying_the_widget_ends_a_call_that_is_waiting_for_a_worker(ui, connect, home):
    disconnected, widget = connect(f"ipc://{home}/absent", timeout=3600), ui.widget()
    ui.Bridge(widget, disconnected).load("a/b")
    eventually(lambda: disconnected._connection.calls)
    ui.destroy(widget)
    eventually(lambda: not disconnected._connection.calls)


def test_an_example_answers_through_a_crash_and_stops(ui, spawn, models):
    client, notices = spawn(None), []
    if isinstance(ui, QtDriver):
        window = qt_chat.QtChatWindow(client, models["dense"])
        window.setParent(ui.parent)
        window.entry.setText("Hi")
    else:
        from examples import tk_chat

        window = tk_chat.TkChatWindow(ui.parent, client, models["dense"])
        window.entry.insert(0, "Hi")
    window.conversation = client.conversation(**ENDLESS, **LETTERS)
    window.bridge.worker_lost.connect(lambda: notices.append("lost"))
    window.bridge.worker_back.connect(lambda: notices.append("back"))
    window.send()
    answer = ui.record(window.job)
    ui.until(lambda: answer["text"])
    kill(client)
    ui.until(lambda: notices == ["lost", "back"])
    answer.job.stop()
    text = text_of(answer.outcome())
    if isinstance(ui, QtDriver):
        assert window.findChild(qt_chat.StreamingMarkdown, "answer").section.toPlainText() == text
        assert (window.button.text(), window.notice.isHidden()) == ("Send", True)
    else:
        assert window.log.get("1.0", "end").split() == ["Hi", text]


def test_the_qt_example_goes_on_with_its_answer_when_opened_again(faults, spawn, models, tmp_path):
    faults(seconds_per_step=0.005)
    ui, file, options = (
        QtDriver(),
        tmp_path / "chat.json",
        {**ENDLESS, **LETTERS, "max_tokens": 300},
    )
    with spawn(None) as killed:
        window = qt_chat.QtChatWindow(killed, models["dense"], file)
        window.conversation = killed.conversation(durable="chat", **options)
        window.entry.setText("Hi")
        window.send()
        seen = ui.record(window.job)
        ui.until(lambda: seen["text"] and file.exists())
    again = qt_chat.QtChatWindow(spawn(None), models["dense"], file)
    ui.until(lambda: again.job)
    text = text_of(ui.record(again.job).outcome())
    assert (len(text), text.startswith("".join(seen["text"]))) == (300, True)
    assert again.findChild(qt_chat.StreamingMarkdown, "answer").section.toPlainText() == text
    ui.until(lambda: text in file.read_text())
    again.new_chat()
    ui.until(lambda: text not in file.read_text() and not again.findChild(qt_chat.MarkdownSection))
    for each in (window, again):
        ui.destroy(each)


def test_the_qt_example_renders_markdown_but_no_html_or_image():
    ui, picture = QtDriver(), ROOT / "docs" / "chat.png"
    html = f'<img src="{picture}"> <b>raw</b>'
    section = qt_chat.MarkdownSection()
    section.display(f"**Bold** ![a]({picture}) ![b]({picture.as_uri()})\n\n{html}")
    assert section.toPlainText() == f"Bold [image] [image]\n{html}"
    assert "<img" not in section.toHtml()
    assert not section.openLinks()
    assert qt_chat.label("error", html).textFormat().name == "PlainText"
    ui.destroy(section)


def test_the_qt_example_splits_a_long_answer_only_outside_code_blocks():
    ui, code = QtDriver(), "x\n\n" * qt_chat.SECTION_CHARACTERS + "y"
    (answer := qt_chat.StreamingMarkdown()).add(f"```\n{code}\n```\n\nAfter")
    assert [each.toPlainText() for each in answer.findChildren(qt_chat.MarkdownSection)] == [
        code,
        "After",
    ]
    ui.destroy(answer)


def test_stoker_imports_no_toolkit_and_says_how_to_install_qt():
    program = (
        "import sys, stoker; assert not {'PySide6', 'tkinter'} & set(sys.modules);"
        "sys.modules['PySide6'] = None; import stoker.qt"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install PySide6-Essentials" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("how", ["stop", "destroy"])
def test_stopping_a_run_cancels_its_open_call_and_refuses_later_ones(ui, client, how):
    widget, generating, errors = ui.widget(), threading.Event(), []
    calls = [
        lambda: chat_to_the_end(client, on_token=lambda _: generating.set()),
        lambda: chat(client),
        lambda: client.tokenize("Hi"),
        client.unload,
    ]

    def work():
        for call in calls:
            try:
                errors.append(call())
            except stoker.AbortedError as error:
                errors.append(error)

    before = client.status().counters
    job = ui.Bridge(widget, client).run(work)
    assert generating.wait(20)
    job.stop() if how == "stop" else ui.destroy(widget)
    eventually(lambda: len(errors) == len(calls) and is_idle(client))
    assert {*map(type, errors)} == {stoker.AbortedError}
    after = client.status().counters
    assert after.requests - before.requests == 1
    assert after.completion_tokens - before.completion_tokens < ENDLESS["max_tokens"]


def chat_to_the_end(client, **keywords):
    return client.chat.completions.create(messages=HELLO, **ENDLESS, **keywords)


def test_a_stopped_act_runs_no_further_tool(ui, spawn, faults):
    faults()
    client, ran = spawn(), []
    running, stopped, ended = (threading.Event() for _ in range(3))

    def now():
        ran.append("now")
        running.set()
        stopped.wait()

    def act():
        call = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
        try:
            client.act(script(call, call, END), [now])
        finally:
            ended.set()

    recorder = ui.record(ui.Bridge(ui.parent, client).run(act))
    assert running.wait(60)
    recorder.job.stop()
    assert isinstance(recorder.outcome(), stoker.AbortedError)
    stopped.set()
    assert ended.wait(20)
    assert (ran, client.status().counters.requests) == (["now"], 1)


def test_a_stopped_embedding_stops_computing(ui, bridge, client, models, open_wire):
    reports, wire = [], open_wire(client.endpoint)
    request = {"model": models["embedder"], "input": ["a" * 500] * 2000}
    thread_outcome = queue.Queue()

    def embed(on_progress):
        try:
            thread_outcome.put(client.embeddings.create(on_progress=on_progress, **request))
        except stoker.AbortedError as error:
            thread_outcome.put(error)

    job = bridge.run(embed, on_progress=reports.append)
    ui.until(lambda: any(each.stage == "prefill" for each in reports))
    assert [each["kind"] for each in wire.call("listRequests")] == ["embedding"]
    job.stop()
    eventually(lambda: wire.call("listRequests") == [])
    assert isinstance(thread_outcome.get(timeout=20), stoker.AbortedError)


def test_a_pull_holds_up_no_chat_and_can_be_stopped(ui, spawn, monkeypatch, cleanup):
    hub = cleanup.enter_context(closing(FakeHub()))
    hub.repos["acme/big"], hub.stall = {"big-Q8_0.gguf": b"GGUF" + bytes(2**20)}, "body"
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    client, states = spawn(), []
    bridge = ui.Bridge(ui.parent, client)
    bridge.state_changed.connect(lambda state: states.append(state.name))
    pull = ui.record(bridge.pull("acme/big"))
    ui.until(lambda: any(each.completed for each in pull["progress"]))
    assert ui.outcome(bridge.chat(HELLO, max_tokens=3, **LETTERS)).usage.completion_tokens == 3
    pull.job.stop()
    assert isinstance(pull.outcome(), stoker.AbortedError)
    assert hub.disconnected.wait(20)
    assert ([each.stored for each in client.models.list()], states) == ([False], ["ready"])


def test_a_stream_that_a_run_returned_outlives_its_job(ui, bridge, client):
    recorder = ui.record(bridge.run(chat, client, max_tokens=300, ignore_eos=True))
    stream = recorder.outcome()
    recorder.job.stop()
    assert list(stream)[-1].usage.completion_tokens == 300


def test_a_chats_images_are_read_off_the_ui_thread(ui, bridge, client):
    image = BlockingImagePath()
    jobs = [bridge.chat(say([image])), bridge.chat(client.conversation(), [image])]
    image.allowed.set()
    for each in [*map(ui.record, jobs)]:
        assert "missing.png" in str(each.outcome())


def test_approval_is_asked_on_the_ui_thread_and_can_come_later(ui, obedient):
    bridge, ran, asked = ui.Bridge(ui.parent, obedient), [], []

    def ring(times: int):
        ran.append(threading.current_thread())
        return saying("Done", END)

    def approve(name, arguments):
        assert threading.current_thread() is threading.main_thread()
        asked.append(Future())
        return asked[-1]

    question = saying("Wait.\n", call_to("ring", times=2), END)
    conversation = obedient.conversation(tools=[ring], approve=approve)
    answer = ui.record(bridge.chat(conversation, question, batch_seconds=3600))
    ui.until(lambda: asked)
    assert ui.outcome(bridge.run(obedient.tokenize, "a"))
    assert ("".join(answer["text"]), ran) == ("Wait.", [])
    asked.pop().set_result(True)
    assert text_of(answer.outcome()) == "Done"
    assert ran.pop() is not threading.main_thread()

    for start, ending in [
        (lambda: bridge.chat(conversation, question), stoker.ChatCompletion),
        (lambda: bridge.chat(say(question), tools=[ring], approve=approve), stoker.ChatCompletion),
        (lambda: bridge.run(obedient.act, say(question), [ring], approve=approve), Exception),
    ]:
        stopped = ui.record(start())
        ui.until(lambda: asked)
        stopped.job.stop()
        assert isinstance(stopped.outcome(), ending)
        eventually(lambda: not obedient._connection.calls)
        asked.pop().set_result(True)
    assert ran == []
    failed = ui.outcome(bridge.chat(conversation, question, approve=lambda *_: 1 / 0))
    assert isinstance(failed, ZeroDivisionError)


def test_a_typed_chat_emits_partial_objects_and_finishes_with_the_object(ui, obedient):
    bridge = ui.Bridge(ui.parent, obedient)
    answer = ui.record(
        bridge.chat(script('["ab"]', END), response_format=list[str], batch_tokens=1)
    )
    assert answer.outcome() == ["ab"]
    assert [each.data for each in answer["partial"]] == [[], [""], ["a"], ["ab"], ["ab"]]
    assert "".join(answer["text"]) == '["ab"]'

    conversation = obedient.conversation(**LETTERS, max_tokens=8000)
    stopped = ui.record(bridge.chat(conversation, "Hi", response_format=str))
    ui.until(lambda: stopped["partial"])
    stopped.job.stop()
    assert isinstance(stopped.outcome(), stoker.AbortedError)
    start = conversation.messages[1]["content"]
    rest = ui.outcome(bridge.chat(conversation, continue_final_message=True, max_tokens=3))
    assert conversation.messages[1]["content"] == start + text_of(rest)
