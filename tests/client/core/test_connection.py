"""`Connection` on its own, against a ROUTER socket whose replies each test scripts."""

from contextlib import closing
from queue import SimpleQueue

import msgspec
import pytest
import zmq

import stoker
from stoker.core.call import ComputeCall, LocalCall
from stoker.core.call_factory import CallFactory
from stoker.core.connection import Connection
from stoker_protocol import messages as m
from stoker_protocol.chunks import ChoiceDelta, ChunkWriter
from stoker_protocol.codec import decode_request, throw
from stoker_protocol.completions import ChunkToken, Usage
from stoker_protocol.requests import CompletionRequest
from stoker_protocol.results import (
    PROTOCOL_VERSION,
    ChunkBatch,
    HeartbeatInfo,
    ModelInfo,
    Progress,
    StreamInfo,
)
from stoker_protocol.settings import Address, Limits

STREAM_INFO = StreamInfo(7, 1000, "digest", context_size=512, prompt_tokens=3, model_id="a/chat")
CLOSED = stoker.AbortedError("The test closed the connection")


class ScriptedWorker:
    """A real ROUTER socket that answers pings itself, and gives other requests to the test."""

    def __init__(self, endpoint):
        self.endpoint = endpoint
        self._starts = 0
        self._bind()

    def _bind(self, **heartbeat):
        self._starts += 1
        defaults = {"protocol": PROTOCOL_VERSION, "lease_seconds": 30, "max_frame_bytes": 4096}
        self.heartbeat = HeartbeatInfo(worker_id=f"worker-{self._starts}", **defaults | heartbeat)
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.linger, self._socket.rcvtimeo = 1000, 20_000
        self._socket.bind(self.endpoint)

    def close(self):
        self._socket.close()
        self._context.term()

    def restart(self, **heartbeat):
        """Drop the connection, and listen again as a new worker with these heartbeat fields."""
        self.close()
        self._bind(**heartbeat)

    def next_request(self):
        self._peer, frame = self._socket.recv_multipart()
        request = decode_request(frame, Limits())
        if isinstance(request, m.KeepAlive):
            self.send(m.Heartbeat(request.uuid, self.heartbeat))
        return request

    def expect(self, kind):
        """Return the next request other than a ping, which must be of this kind."""
        while isinstance(request := self.next_request(), m.KeepAlive):
            pass
        assert type(request) is kind
        return request

    def send(self, response):
        frame = response if isinstance(response, bytes) else msgspec.msgpack.encode(response)
        self._socket.send_multipart([self._peer, frame])

    def reply(self, request, content=None):
        self.send(m.Return(request.uuid, content))

    def reply_with_text(self, pull, text, *, last=False):
        """Answer a pull with one chunk for each character, whose code is its token id."""
        writer = ChunkWriter(pull.content.stream_id, CompletionRequest(prompt="a"), "a/chat", 1000)
        chunks = [writer.write(ChoiceDelta(0, False, c, token=ChunkToken(ord(c), c))) for c in text]
        if last:
            chunks += writer.write_last([ChoiceDelta(0, False, "", "stop")], Usage.of(3, 0))
        self.reply(pull, ChunkBatch(chunks, last))


@pytest.fixture
def worker(cleanup, home):
    return cleanup.enter_context(closing(ScriptedWorker(f"ipc://{home}/scripted.sock")))


@pytest.fixture
def open_connection(cleanup):
    def open_at(*endpoints, timeout=20, start_worker=None):
        connection = Connection([*map(Address, endpoints)], timeout, start_worker)
        cleanup.callback(connection.shut_down, CLOSED)
        return connection

    return open_at


@pytest.fixture
def connection(open_connection, worker):
    return open_connection(worker.endpoint)


@pytest.fixture
def calls(connection):
    return CallFactory(connection)


def get_vendor(calls, timeout=None):
    return calls.ask(m.GetGpuVendor, str, timeout)


def detokenize(calls, timeout=None):
    return calls.detokenize([1, 2], "a/chat", timeout)


def complete(calls, **keywords):
    return calls.generate(CompletionRequest, {"prompt": "a", "model": "a/chat"} | keywords)


def model_info(name):
    return ModelInfo(name, "digest", 512, "cpu", 0, [], "LLM", 0)


def assert_nothing_else_was_sent(calls, worker):
    """Requests arrive in order, so an unwanted one would arrive before this new one."""
    call = get_vendor(calls)
    worker.reply(worker.expect(m.GetGpuVendor), "AMD")
    assert call.wait() == "AMD"


def open_calls(connection):
    """Read `calls` on the I/O thread, after every command that has been posted so far."""
    connection.submit(call := LocalCall(connection, lambda: connection.calls))
    return [each for each in call.wait() if each is not call]


def test_replies_reach_their_calls_in_any_order(calls, worker):
    first, second = get_vendor(calls), get_vendor(calls)
    requests = [worker.expect(m.GetGpuVendor) for _ in range(2)]
    worker.reply(requests[1], "second")
    assert (second.wait(), first.ended) == ("second", False)
    worker.reply(requests[0], "first")
    assert first.wait() == "first"


def test_an_error_reply_raises_its_class_with_its_details(calls, worker):
    call = get_vendor(calls)
    worker.send(throw(worker.expect(m.GetGpuVendor).uuid, stoker.OverloadedError("Full", limit=3)))
    with pytest.raises(stoker.OverloadedError, match="Full") as caught:
        call.wait()
    assert caught.value.details == {"limit": 3}


def test_unknown_duplicate_and_undecodable_replies_are_ignored(calls, worker, caplog):
    first, second = get_vendor(calls), get_vendor(calls)
    requests = [worker.expect(m.GetGpuVendor) for _ in range(2)]
    worker.send(m.Return("unknown uuid", "stale"))
    worker.send(b"not a message")
    worker.reply(requests[0], "first")
    worker.reply(requests[0], "duplicate")
    worker.reply(requests[1], "second")
    assert (second.wait(), len(first.results), first.wait()) == ("second", 1, "first")
    assert "Skipped a reply that cannot be read" in caplog.text


def test_a_reply_of_the_wrong_type_fails_only_its_call(calls, worker):
    call = get_vendor(calls)
    worker.reply(worker.expect(m.GetGpuVendor), 7)
    with pytest.raises(stoker.InternalError, match="reply cannot be read"):
        call.wait()
    assert_nothing_else_was_sent(calls, worker)


def test_a_request_over_the_workers_frame_limit_fails_without_being_sent(calls, worker):
    call = complete(calls, prompt="a" * 5000)
    worker.next_request()
    with pytest.raises(stoker.RequestTooLargeError, match="limit is 4096"):
        call.wait()
    worker.reply(worker.expect(m.CloseStream))
    assert_nothing_else_was_sent(calls, worker)


def test_a_worker_with_another_protocol_version_is_rejected(connection, calls, worker):
    worker.heartbeat.protocol += 1
    call = get_vendor(calls)
    assert open_calls(connection) == [call]  # Only one ping is answered, so the call comes first.
    worker.next_request()
    with pytest.raises(stoker.WorkerUnavailableError, match="Upgrade the older one"):
        call.wait()


def test_a_restart_is_announced_and_the_open_request_is_resent(connection, calls, worker):
    events = SimpleQueue()
    connection.subscribe("lost", lambda: events.put("lost"))
    connection.subscribe("back", lambda: events.put("back"))
    call = get_vendor(calls)
    original = worker.expect(m.GetGpuVendor)
    worker.restart()
    assert worker.next_request().content == m.KeepAliveParams("worker-1")
    assert worker.expect(m.GetGpuVendor) == original
    worker.reply(original, "AMD")
    assert (call.wait(), connection.restarts) == ("AMD", 1)
    assert [events.get(timeout=20) for _ in range(2)] == ["lost", "back"]


def test_a_new_worker_gets_the_clients_state_before_its_open_requests(calls, worker):
    catalogue = {"model_list": [{"model_id": "mine", "model": "a/chat"}]}
    settings = [calls.set_log_level("INFO", None), calls.set_app_config(catalogue, None)]
    settings.append(calls.reload("a/chat", {"top_k": 5}, None, None))
    worker.reply(worker.expect(m.SetLogLevel))
    worker.reply(app_config := worker.expect(m.SetAppConfig))
    worker.reply(reload := worker.expect(m.Reload), model_info("a/chat"))
    for each in settings:
        each.wait()
    get_vendor(calls)
    worker.expect(m.GetGpuVendor)
    worker.restart()
    assert worker.expect(m.SetLogLevel).content == "INFO"
    assert worker.expect(m.SetAppConfig).content == app_config.content
    assert worker.expect(m.Reload).content.models == reload.content.models
    worker.expect(m.GetGpuVendor)


@pytest.mark.parametrize("cause", ["restart", "stream not found"])
def test_a_lost_stream_is_resumed_from_the_tokens_received(calls, worker, cause):
    call = complete(calls)
    worker.reply(init := worker.expect(m.CompletionStreamInit), STREAM_INFO)
    worker.reply_with_text(worker.expect(m.NextChunk), "ab")
    lost_pull = worker.expect(m.NextChunk)
    if cause == "restart":
        worker.restart()
    else:
        worker.send(throw(lost_pull.uuid, stoker.StreamNotFoundError("The lease expired")))

    resumed = worker.expect(m.CompletionStreamInit)
    assert (resumed.uuid, resumed.content.request) == (init.uuid, init.content.request)
    received, crashes = [m.ResumedChoice([*b"ab"])], int(cause == "restart")
    assert resumed.content.resume == m.Resume(7, 1000, "digest", 512, 2, received, crashes)
    worker.reply(resumed, STREAM_INFO)
    pull = worker.expect(m.NextChunk)
    assert pull.content.after == 2
    worker.reply_with_text(lost_pull, "stale")
    worker.reply_with_text(pull, "c", last=True)
    assert call.wait().choices[0].text == "abc"
    assert worker.expect(m.CloseStream).content.stream_id == init.uuid


@pytest.mark.parametrize(("seconds_alive", "crashes"), [(0.5, 0), (5, 2)])
def test_only_many_slow_kills_are_taken_for_a_lack_of_memory(connection, seconds_alive, crashes):
    call = ComputeCall(connection, None)
    call.pending_uuid = call.uuid
    for _ in range(17):
        call.tick(seconds_alive)
        call.on_disconnect(drained=False)
        call.on_reconnect(new_worker=True, stopped=True)
    assert call.crashes == crashes


def test_a_custom_request_is_never_resent(calls, worker):
    call = calls.custom_request("send_email", None, None)
    worker.expect(m.CustomRequest)
    worker.restart()
    with pytest.raises(stoker.WorkerUnavailableError, match="may have run"):
        call.wait()
    assert_nothing_else_was_sent(calls, worker)


def test_a_request_that_a_draining_worker_rejects_waits_for_the_next_worker(calls, worker):
    call = detokenize(calls)
    worker.send(throw(worker.expect(m.Detokenize).uuid, stoker.WorkerUnavailableError("Draining")))
    assert_nothing_else_was_sent(calls, worker)
    worker.restart()
    worker.reply(resent := worker.expect(m.Detokenize), "text")
    assert (call.wait(), resent.content.crashes) == ("text", 0)


def test_a_request_fails_at_its_third_crash_and_only_counts_those_while_it_ran(calls, worker):
    call = detokenize(calls)
    assert worker.expect(m.Detokenize).content.crashes == 0
    # The second worker is killed from outside. The fourth dies while the request is still queued.
    for killed, crashes in [(False, 1), (True, 1), (False, 2), (False, 2)]:
        worker.restart(last_worker_stopped=killed)
        assert worker.expect(m.Detokenize).content.crashes == crashes
    worker.send(m.InitProgressCallback(call.uuid, Progress(1, 0, "Running", "queue", "a/chat")))
    assert_nothing_else_was_sent(calls, worker)
    worker.restart()
    worker.next_request()
    with pytest.raises(stoker.WorkerCrashedError, match="3 times"):
        call.wait()


def test_a_request_without_a_model_waits_for_an_earlier_reload(calls, worker):
    calls.reload("a/chat", {}, None, None)
    calls.detokenize([1], None, None)
    reload = worker.expect(m.Reload)
    assert_nothing_else_was_sent(calls, worker)
    worker.reply(reload, model_info("a/chat"))
    assert worker.expect(m.Detokenize).content.model_id == "a/chat"


def test_a_stream_stops_pulling_while_its_reader_is_behind(calls, worker):
    call = complete(calls, stream=True)
    worker.reply(worker.expect(m.CompletionStreamInit), STREAM_INFO)
    worker.reply_with_text(worker.expect(m.NextChunk), "a" * 100)
    call.results.get()
    assert_nothing_else_was_sent(calls, worker)
    for _ in range(99):
        call.results.get()
    assert worker.expect(m.NextChunk).content.after == 100


def test_a_call_that_a_live_worker_ignores_times_out_and_is_interrupted(calls, worker):
    assert_nothing_else_was_sent(calls, worker)
    call = detokenize(calls, timeout=0.3)
    request = worker.expect(m.Detokenize)
    assert worker.expect(m.InterruptGenerate).content.stream_id == request.uuid
    worker.reply(request, "too late")
    assert_nothing_else_was_sent(calls, worker)
    with pytest.raises(stoker.RequestTimeoutError, match=r"no progress for 0\.3 s"):
        call.wait()


def test_a_call_to_a_worker_that_ignores_pings_too_reports_it_unavailable(calls, worker):
    assert_nothing_else_was_sent(calls, worker)
    with pytest.raises(stoker.WorkerUnavailableError, match=r"scripted\.sock for 1\.5 s"):
        get_vendor(calls, timeout=1.5).wait()


def test_the_connections_timeout_applies_only_while_there_is_no_worker(open_connection, worker):
    calls = CallFactory(open_connection(worker.endpoint, timeout=1))
    call = get_vendor(calls)
    worker.expect(m.GetGpuVendor)
    longer_call = detokenize(calls, timeout=1.5)
    worker.expect(m.Detokenize)
    worker.expect(m.InterruptGenerate)
    assert (longer_call.ended, call.ended) == (True, False)
    worker.close()
    with pytest.raises(stoker.WorkerUnavailableError, match="for 1 s"):
        call.wait()


def test_a_failure_to_start_the_worker_fails_the_waiting_call(open_connection, home):
    def start_worker(on_error):
        on_error(stoker.ConfigError("Cannot start"))

    connection = open_connection(f"ipc://{home}/absent.sock", start_worker=start_worker)
    with pytest.raises(stoker.ConfigError, match="Cannot start"):
        get_vendor(CallFactory(connection)).wait()


def test_cancelling_a_call_interrupts_it_and_ignores_its_late_reply(connection, calls, worker):
    call = detokenize(calls)
    request = worker.expect(m.Detokenize)
    call.cancel(stoker.AbortedError("Cancelled"))
    interrupt = worker.expect(m.InterruptGenerate)
    assert interrupt.content.stream_id == request.uuid
    worker.reply(request, "too late")
    worker.reply(interrupt)
    assert_nothing_else_was_sent(calls, worker)
    with pytest.raises(stoker.AbortedError, match="Cancelled"):
        call.wait()
    assert open_calls(connection) == []


def test_a_call_cancelled_before_the_handshake_is_never_sent(connection, calls, worker):
    detokenize(calls).cancel()
    assert open_calls(connection) == []
    assert_nothing_else_was_sent(calls, worker)


def test_cancelling_a_generation_closes_its_stream(calls, worker):
    call = complete(calls)
    worker.reply(init := worker.expect(m.CompletionStreamInit), STREAM_INFO)
    worker.expect(m.NextChunk)
    call.cancel()
    assert worker.expect(m.CloseStream).content.stream_id == init.uuid


def test_an_interrupt_that_the_worker_ignores_ends_the_answer_locally(calls, worker):
    call = complete(calls)
    worker.reply(worker.expect(m.CompletionStreamInit), STREAM_INFO)
    worker.reply_with_text(worker.expect(m.NextChunk), "ab")
    worker.expect(m.NextChunk)
    calls.interrupt_generate(call.uuid)
    worker.expect(m.InterruptGenerate)
    [choice] = call.wait().choices
    assert (choice.text, choice.finish_reason) == ("ab", "abort")


def test_shutting_down_ends_the_lease_and_fails_open_and_later_calls(connection, calls, worker):
    open_call = get_vendor(calls)
    request = worker.expect(m.GetGpuVendor)
    connection.shut_down(CLOSED)
    assert worker.expect(m.CloseClient).client_id == request.client_id
    for call in (open_call, get_vendor(calls)):
        with pytest.raises(stoker.AbortedError, match="The test closed"):
            call.wait()
    assert (connection.ended, connection.online) == (True, False)
