"""The gateway during startup, worker crashes, disconnects and shutdown."""

import os
import signal
import socket
from contextlib import closing
from itertools import islice

import openai
import pytest

from tests.http_kit import GatewayProcess, error_of, events, has_code
from tests.kit import ENDLESS, HELLO, eventually, is_gone, is_idle, refusal, say

LONG = {"model": "tiny", "messages": HELLO, "seed": 1, "max_tokens": 300}
NO_END = {"extra_body": {"ignore_eos": True}}
PATH = "/v1/chat/completions"


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content for chunk in chunks)


def test_an_open_stream_outlives_its_worker_and_is_counted(serve, connect, faults):
    faults(seconds_per_step=0.003)
    gateway, native = serve().wait_until_ready(), connect()
    create = gateway.sdk().chat.completions.create
    expected = create(**LONG, **NO_END).choices[0].message.content
    stream = create(stream=True, **LONG, **NO_END)
    chunks = list(islice(stream, 10))
    os.kill(native.status().pid, signal.SIGKILL)
    assert text_of([*chunks, *stream]) == expected
    assert [each.model_id for each in native.status().models] == ["tiny"]
    assert gateway.chat(top_p=9).status == 400
    metrics = gateway.wait_until_ready().metrics()
    assert metrics["stoker_worker_restarts_total",] == metrics["stoker_worker_up",] == 1
    assert metrics["stoker_requests_total", "anonymous", "ok"] == 2
    assert metrics["stoker_requests_total", "anonymous", "invalid_request"] == 1
    assert metrics["stoker_completion_tokens_total", "anonymous", "tiny"] == 600
    assert metrics["stoker_prompt_tokens_total", "anonymous", "tiny"] == 48
    assert metrics["stoker_time_to_first_token_seconds_count", "tiny"] == 2
    assert metrics["stoker_queue", "running"] == metrics["stoker_open_requests",] == 0


def test_during_a_slow_load_it_is_not_ready_and_streams_get_keep_alives(serve, faults):
    gateway = serve(model="slow")
    assert (gateway.fetch("/health").status, gateway.fetch("/ready").status) == (200, 503)
    response = gateway.chat(stream=True, messages=say("a" * 9000))
    assert (response.status, response.text[:9]) == (200, ": working")
    assert events(response)[0]["error"]["code"] == "context_length_exceeded"
    gateway.wait_until_ready()


def test_a_request_that_kills_the_worker_is_an_error_and_is_not_retried(serve, faults):
    gateway = serve(toml="supervisor.immediate_restarts = 99")
    sdk = gateway.sdk(max_retries=2, _strict_response_validation=False)
    with pytest.raises(openai.InternalServerError, check=has_code("worker_crashed")):
        sdk.completions.create(model="tiny", prompt="\x01")
    assert gateway.metrics()["stoker_worker_restarts_total",] == 3
    stream = sdk.completions.create(model="tiny", prompt="\x03", stream=True, **NO_END)
    with pytest.raises(openai.APIError, match="died 3 times"):
        list(stream)


def test_a_disconnect_cancels_the_request_in_prefill_and_in_decode(serve, connect, faults):
    faults(seconds_per_token=0.01)
    gateway, native = serve().wait_until_ready(), connect()
    for stream in (False, True):
        for prompt in ("Hi", "a" * 7000):
            with closing(
                gateway.open(PATH, {"messages": say(prompt), "stream": stream, **ENDLESS})
            ):
                eventually(lambda: native.status().queue.running)
            eventually(lambda: is_idle(native))
    assert gateway.metrics()["stoker_requests_total", "anonymous", "hung_up"] == 4


@pytest.mark.parametrize("drain", [30, 0.2])
def test_sigterm_lets_answers_finish_up_to_a_deadline(serve, connect, faults, drain):
    faults(seconds_per_step=0.005)
    gateway = serve(toml=f"http.drain_seconds = {drain}")
    pid = connect().status().pid
    stream = gateway.sdk().chat.completions.create(stream=True, **LONG, **NO_END)
    gateway.process.terminate()
    if drain > 1:
        assert len(list(stream)) == 300
    else:
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
    assert (gateway.process.wait(20), gateway.process.stderr.read(), is_gone(pid)) == (0, "", True)


def test_a_second_signal_ends_the_drains_of_the_gateway_and_the_worker(serve, connect, faults):
    faults(seconds_per_step=0.05)
    gateway = serve(toml="drain_seconds = 1000\nhttp.drain_seconds = 1000")
    native = connect().completions.create(prompt="a", stream=True, on_token=id, **ENDLESS)
    next(native)
    stream = gateway.sdk().chat.completions.create(stream=True, **LONG, **NO_END)
    gateway.process.terminate()
    assert len(list(islice(stream, 10))) == 10
    gateway.process.send_signal(signal.SIGINT)
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)
    assert gateway.process.wait(20) == 0


def test_a_standalone_gateway_waits_for_a_worker_and_serves_its_models(
    command, models, cleanup, home
):
    (home / "gateway.toml").write_text("http.worker_timeout_seconds = 0.3")
    gateway = cleanup.enter_context(
        closing(GatewayProcess("gateway", "--config", home / "gateway.toml"))
    )
    for stream in (False, True):
        response = gateway.chat(stream=stream)
        assert (response.status, error_of(response)["code"]) == (503, "worker_unavailable")
    command("worker", models["hybrid"])
    assert [each.id for each in gateway.wait_until_ready().sdk().models.list()] == [
        models["hybrid"]
    ]
    assert gateway.chat(max_tokens=1).status == 200


def test_a_startup_failure_is_reported_in_one_line(models, cleanup, tmp_path):
    taken = cleanup.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    assert "already in use" in refusal("serve", models["dense"], "--http", f"127.0.0.1:{taken}")
    assert "HOST:PORT" in refusal("serve", models["dense"], "--http", "everywhere")
    assert "does not exist" in refusal("serve", "missing.gguf")
    (broken := tmp_path / "broken.gguf").write_text("No model")
    with closing(GatewayProcess("serve", broken)) as gateway:
        assert gateway.process.wait(20) == 1
        assert len([*gateway.early_lines, *gateway.process.stderr]) == 1


def test_a_stalled_reader_does_not_block_shutdown(serve, connect):
    gateway, native = serve(toml="http.drain_seconds = 0"), connect()
    body = {"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 20, "n": 8}
    with closing(gateway.open(PATH, body | ENDLESS)):
        eventually(lambda: native.status().queue.paused)
        gateway.process.terminate()
        assert (gateway.process.wait(20), gateway.process.stderr.read()) == (0, "")
