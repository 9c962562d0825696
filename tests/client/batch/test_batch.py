"""`stoker batch`: OpenAI's batch files, with each line answered exactly once."""

import json
import resource
import signal
import subprocess
from contextlib import closing

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import stoker
from stoker.batch.output import BatchResponse, open_output
from stoker.batch.requests import BatchRequests
from tests.cli_kit import cli
from tests.kit import HELLO, STOKER, chat, eventually, fold, kill, refusal, say

CHAT = "/v1/chat/completions"


def line(custom_id, url=CHAT, **body):
    body = body or {"messages": say(f"é {custom_id}"), "max_tokens": 20, "seed": 1}
    request = {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False) + "\n"


def answers(path):
    """The responses by `custom_id`, none of which may be answered twice."""
    lines = [json.loads(each) for each in path.read_bytes().splitlines()]
    assert len({each["custom_id"] for each in lines}) == len({e["id"] for e in lines}) == len(lines)
    assert all(each.keys() == {"id", "custom_id", "response", "error"} for each in lines)
    return {each["custom_id"]: each["response"] for each in lines}


def text(response):
    return ChatCompletion.model_validate(response["body"]).choices[0].message.content


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def run_without_a_model(files, digest="model"):
    """Answer every request that has no answer with an empty object, and return their ids."""
    with closing(BatchRequests(files[0])) as requests, open_output(files[1]) as output:
        requests.read()
        output.recover(requests)
        output.set_model(digest)
        for request in (unanswered := list(requests.unanswered())):
            output.append(request, BatchResponse(200, request.custom_id, {}))
    return [each.custom_id for each in unanswered]


def test_each_route_gets_its_http_response_and_a_bad_request_fails_alone(
    client, endpoint, models, files, monkeypatch
):
    monkeypatch.setenv("STOKER_ENDPOINT", endpoint)
    fixed = {"max_tokens": 9, "seed": 1}
    files[0].write_text(
        line("chat", model="gpt-4o", messages=HELLO, stream=True, unheard_of=1, **fixed)
        + line("text", "/v1/completions", prompt="a", **fixed)
        + line("response", "/v1/responses", input="Hello", max_output_tokens=16)
        + line("bad", messages=HELLO, temperature=-1)
        + line("long", messages=say("a" * 50_000))
    )
    result = cli("batch", models["dense"], files[0], "--output", files[1])
    assert (result.code, result.out) == (0, "Answered 5 requests\n")
    assert ("2 failed" in result.err, "ignoring unheard_of" in result.err) == (True, True)
    got = answers(files[1])
    assert text(got["chat"]) == fold(chat(client, **fixed)).texts[0]
    expected = client.completions.create(prompt="a", **fixed).choices[0].text
    assert got["text"]["body"]["choices"][0]["text"] == expected
    assert Response.model_validate(got["response"]["body"]).usage.output_tokens > 0
    errors = [(got[id_]["status_code"], got[id_]["body"]["error"]) for id_ in ("bad", "long")]
    assert (errors[0][0], errors[0][1]["param"]) == (400, "temperature")
    assert (errors[1][0], errors[1][1]["code"]) == (400, "context_length_exceeded")
    assert "another model" in cli("batch", models["hybrid"], files[0], "--output", files[1]).err

    piped = line("vector", "/v1/embeddings", input="a").encode()
    files[1].unlink()
    assert (
        cli("batch", models["embedder"], "/dev/stdin", "--output", files[1], stdin=piped).code == 0
    )
    [vector] = client.embeddings.create(model=models["embedder"], input="a").data
    assert answers(files[1])["vector"]["body"]["data"][0]["embedding"] == pytest.approx(
        vector.embedding
    )


def test_a_batch_goes_on_after_any_interruption(faults, spawn, command, models, files, monkeypatch):
    faults(seconds_per_step=0.003)
    client = spawn(config={"limits": {"max_streams_per_client": 3}})
    monkeypatch.setenv("STOKER_ENDPOINT", client.endpoint)
    files[0].write_text("".join(map(line, range(120))))
    arguments = ["batch", models["dense"], files[0], "--output", files[1], "--parallel", "4"]

    def start_and_wait_for_an_answer():
        size = files[1].stat().st_size if files[1].exists() else 0
        run = command(*arguments, stderr=subprocess.PIPE, text=True)
        eventually(lambda: files[1].exists() and files[1].stat().st_size > size + 1000)
        return run

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    full = subprocess.run([*STOKER, *arguments], preexec_fn=fill_the_disk, capture_output=True)
    assert (full.returncode, b"Cannot write to" in full.stderr) == (1, True)
    assert not files[1].read_bytes().endswith(b"\n")
    for number, code in ((signal.SIGKILL, -9), (signal.SIGINT, 130)):
        (run := start_and_wait_for_an_answer()).send_signal(number)
        assert run.wait() == code
    run = start_and_wait_for_an_answer()
    with client.suspend("a game"):
        assert "suspended for a game" in next(each for each in run.stderr if "suspended" in each)
        assert "Another `stoker batch` is writing" in refusal(*arguments)
    kill(client)
    assert run.wait() == 0
    expected = {
        str(i): fold(chat(client, say(f"é {i}"), max_tokens=20, seed=1)).texts[0]
        for i in range(0, 120, 7)
    }
    got = answers(files[1])
    assert got.keys() == set(map(str, range(120)))
    assert {key: text(got[key]) for key in expected} == expected


def test_an_output_that_is_cut_off_at_any_byte_is_completed(files):
    files[0].write_text("".join(map(line, "ab")))
    run_without_a_model(files)
    whole = files[1].read_bytes()
    for size in range(len(whole) + 1):
        for padding in (b"", b"\0" * 9):
            files[1].write_bytes(whole[:size] + padding)
            run_without_a_model(files)
            assert files[1].read_bytes() == whole


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\n \n")]
)
def test_an_input_that_is_saved_another_way_or_extended_is_the_same_batch(files, encoding, newline):
    files[0].write_text("".join(map(line, "ab")), "utf-8")
    run_without_a_model(files)
    files[0].write_bytes("".join(map(line, "bca")).strip().replace("\n", newline).encode(encoding))
    assert run_without_a_model(files) == ["c"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            line("a") + line("b", prompt="new"),
            "has changed since .* 'b' is now different, on line 2",
        ),
        (line("a"), "has changed since .* 'b' is gone"),
        (line("a") + "\n" + line("a"), "line 3: Line 1 has the same `custom_id`"),
        (line("a") + '{"custom_id": "b",\n', "line 2: It is not JSON"),
        (f"[{line('a').strip()}]", "line 1: It is not a JSON object"),
        (line("a", "/v1/moderations"), "line 1: `url` must be one of"),
        (line("a").replace("POST", "GET"), "line 1: .*method"),
        ('{"messages": []}', "line 1: .*custom_id"),
        (line("a") + line("b").replace("é", "\udce9"), "line 2: It is not UTF-8"),
        ("\n", "has no requests"),
    ],
)
def test_a_bad_or_changed_input_is_refused_and_no_answer_is_lost(files, given, message):
    files[0].write_text("".join(map(line, "ab")), "utf-8")
    run_without_a_model(files)
    before = files[1].read_bytes()
    files[0].write_text(given, "utf-8", "surrogateescape")
    with pytest.raises(stoker.ConfigError, match=message):
        run_without_a_model(files)
    assert files[1].read_bytes() == before


@pytest.mark.parametrize("content", ["My notes", line("a"), line("a").strip(), '{"id":"batch_r\n'])
def test_an_output_that_holds_something_else_is_left_alone(files, content):
    files[0].write_text(line("a"))
    files[1].write_text(content)
    with pytest.raises(stoker.ConfigError, match="line 1: It is not an answer"):
        run_without_a_model(files)
    assert files[1].read_text() == content
