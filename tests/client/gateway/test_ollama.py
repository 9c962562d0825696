"""Ollama's API, through its SDK, and in plain HTTP as editors use it."""

import json
import re

import ollama
import psutil
import pytest

from tests.client.gateway.conftest import LONG_TEXT, OSLO, ROME, Place, weather
from tests.engine.models.test_models import hub  # noqa: F401
from tests.engine.prompt.test_vision import picture
from tests.kit import HELLO, eventually, say


def connect(gateway, **options):
    return ollama.Client(gateway.url.removesuffix("/v1"), **options)


def loaded(sdk):
    return {each.model.removesuffix(":latest"): each.context_length for each in sdk.ps().models}


@pytest.fixture
def sdk(scripted):
    # After a test has killed the worker, the gateway loads every model again.
    with connect(scripted.wait_until_ready()) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def chat(request, sdk):
    """Returns a chat's response. A stream's parts are joined into its last one."""

    def send(messages, **fields):
        if request.param == "whole":
            return sdk.chat("tiny", messages, **fields)
        *parts, last = sdk.chat("tiny", messages, stream=True, **fields)
        assert not any(each.done for each in parts)
        last.message.content = "".join(each.message.content for each in parts)
        last.message.thinking = "".join(each.message.thinking or "" for each in parts) or None
        last.message.tool_calls = [c for each in parts for c in each.message.tool_calls or ()]
        last.logprobs = [entry for each in parts for entry in each.logprobs or ()]
        return last

    return send


@pytest.fixture
def prompt_of(scripted):
    """Checks that a request has exactly a native one's prompt. Returns what it ignored."""

    def check(native, path, model="tiny", **fields):
        chat = "messages" in native
        resource = scripted.native.chat.completions if chat else scripted.native.completions
        count = resource.create(model=model, max_tokens=1, **native).usage.prompt_tokens
        body = {"model": model, "stream": False, "options": {"num_predict": 1}} | fields
        response = scripted.fetch(path, body)
        answer = json.loads(response.text)
        assert answer["prompt_eval_count"] == answer["prompt_eval_cached_count"] + 1 == count
        return response.headers.get("x-stoker-ignored")

    return check


def test_a_chat_has_its_text_counts_and_durations(scripted, chat):
    messages = say(scripted.prompt("Hi é"))
    answer = chat(messages, logprobs=True, top_logprobs=2, keep_alive="5m")
    assert (answer.message.content, answer.done, answer.done_reason) == ("Hi é", True, "stop")
    prompt = scripted.native.tokenize(model="tiny", messages=messages)
    assert (answer.model, answer.prompt_eval_count, answer.eval_count) == ("tiny", len(prompt), 6)
    durations = [answer.load_duration, answer.prompt_eval_duration, answer.eval_duration]
    assert min(durations) > 0
    assert sum(durations) == answer.total_duration
    assert answer.eval_duration > 5 * 5_000_000  # Each step sleeps for 5 ms.
    assert [(each.token, len(each.top_logprobs)) for each in answer.logprobs[:2]] == [
        ("H", 2),
        ("i", 2),
    ]


def test_options_sample_like_the_native_fields(scripted, chat):
    shared = {"seed": 3, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01}
    native = scripted.native.chat.completions.create(
        model="tiny", messages=HELLO, max_tokens=12, repetition_penalty=1.5, **shared
    )
    answer = chat(HELLO, options={"num_predict": 12.0, "repeat_penalty": 1.5, **shared})
    assert (answer.message.content, answer.done_reason) == (
        native.choices[0].message.content,
        "length",
    )
    options = {"stop": ["cd"], "num_predict": -1, "seed": -1, "top_p": 0}
    assert chat(say(scripted.prompt("abcdef")), options=options).message.content == "ab"


def test_thinking_and_whole_tool_calls_can_be_sent_back(scripted, chat):
    messages = say(scripted.call_prompt(OSLO, ROME, before=["<think>", "Hmm", "</think>"]))
    answer = chat(messages, tools=[weather], think=True)
    assert (answer.message.thinking, answer.done_reason) == ("Hmm", "stop")
    calls = [(each.function.name, each.function.arguments) for each in answer.message.tool_calls]
    assert calls == [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
    results = [{"role": "tool", "content": each} for each in ("Sun", scripted.prompt("Rain"))]
    assert chat([*messages, answer.message, *results], tools=[weather]).message.content == "Rain"
    cut = chat(messages, tools=[weather], options={"num_predict": answer.eval_count - 8})
    assert (len(cut.message.tool_calls), cut.done_reason) == (1, "length")


def test_format_is_json_or_a_schema(scripted, chat):
    messages = say(scripted.prompt('{"town": "Oslo"}'))
    assert json.loads(chat(messages, format="json").message.content) == {"town": "Oslo"}
    answer = chat(messages, format=Place.model_json_schema())
    assert Place.model_validate_json(answer.message.content) == Place(city="Oslo")


def test_messages_reach_the_prompt(prompt_of):
    calls = [{"function": {"name": name, "arguments": {"a": 1}}} for name in ("first", "second")]
    results = [
        {"role": "tool", "tool_name": "second", "content": "Two", "tool_call_id": "invented"},
        {"role": "Tool", "content": "One", "images": None},
    ]
    native_calls = [
        {"id": name, "function": {"name": name, "arguments": '{"a": 1}'}}
        for name in ("first", "second")
    ]
    native = [
        *HELLO,
        {"role": "assistant", "tool_calls": native_calls},
        {"role": "tool", "tool_call_id": "second", "content": "Two"},
        {"role": "tool", "tool_call_id": "first", "content": "One"},
    ]
    messages = [*HELLO, {"role": "assistant", "tool_calls": calls}, *results]
    assert prompt_of({"messages": native}, "/api/chat", messages=messages) is None
    started = [*HELLO, {"role": "assistant", "content": "Well,"}]
    prompt_of({"messages": started, "continue_final_message": True}, "/api/chat", messages=started)
    placeholder = [*HELLO, {"role": "assistant", "content": ""}]
    options = {"num_predict": 1, "mirostat": 2, "num_gpu": None}
    ignored = prompt_of({"messages": HELLO}, "/api/chat", messages=placeholder, options=options)
    assert ignored == "options.mirostat"


def test_generate_uses_the_template_unless_it_is_raw_or_fills_in(prompt_of):
    def check(native, **fields):
        return prompt_of(native, "/api/generate", prompt="Hello", **fields)

    system = {"role": "system", "content": "Be brief."}
    assert check({"messages": [system, *HELLO]}, system="Be brief.", suffix="") is None
    assert check({"messages": HELLO}, template="{{ .System }}", context=[1]) == "context, template"
    assert check({"prompt": "Hello"}, raw=True, system="Be brief.") == "system"
    assert check({"prompt": "Hello"}, template="{{ .Prompt }}") is None
    assert check({"prompt": "Hello"}, model="base") is None
    assert check({"prompt": "Hello", "suffix": "world"}, model="base", suffix="world") is None


def test_generate_answers_whole_and_streamed_through_a_killed_worker(scripted, sdk):
    answer = sdk.generate("tiny:latest", scripted.prompt("<think>", "Hmm", "</think>", "Hi"))
    assert (answer.model, answer.thinking, answer.response) == ("tiny:latest", "Hmm", "Hi")
    raw = sdk.generate("tiny", scripted.prompt("Hi"), raw=True, logprobs=True, top_logprobs=1)
    assert (raw.response, raw.logprobs[1].top_logprobs[0].token) == ("Hi", "i")
    for raw in (False, True):
        stream = sdk.generate("tiny", scripted.prompt(LONG_TEXT), raw=raw, stream=True)
        first = next(each for each in stream if each.response)
        scripted.kill_worker()
        parts = [first, *stream]
        assert "".join(each.response for each in parts) == LONG_TEXT
        assert [each.eval_count for each in parts if each.done] == [len(LONG_TEXT) + 1]


def test_images_reach_a_vision_model(scripted, sdk, tmp_path):
    picture().save(path := tmp_path / "red.png")
    count = len(scripted.native.tokenize(model="vision", messages=say([path, "Hi"])))
    message, options = {"role": "user", "content": "Hi", "images": [path]}, {"num_predict": 1}
    assert sdk.chat("vision", [message], options=options).prompt_eval_count == count
    assert sdk.generate("vision", "Hi", images=[path], options=options).prompt_eval_count == count


def test_embeddings_are_the_native_ones(scripted, sdk):
    def native(texts, **fields):
        answer = scripted.native.embeddings.create(model="embedder", input=texts, **fields)
        return [pytest.approx(each.embedding, abs=1e-5) for each in answer.data]

    texts, long = ["a cat", "a dog"], "a " * 5000
    assert sdk.embed("embedder", texts, dimensions=8).embeddings == native(texts, dimensions=8)
    assert sdk.embed("embedder", ["a cat", ""]).embeddings == native(["a cat", " "])
    assert [sdk.embeddings("embedder", "a cat").embedding] == native("a cat")
    truncated = sdk.embed("embedder:latest", long, options={"num_ctx": 100_000})
    assert truncated.embeddings == native(long, truncate=True)
    assert truncated.prompt_eval_count == loaded(sdk)["embedder"]
    with pytest.raises(ollama.ResponseError, match=r"truncate.*400"):
        sdk.embed("embedder", long, truncate=False)
    assert (sdk.embed("embedder", []).embeddings, sdk.embeddings("embedder").embedding) == ([], [])


def test_editors_learn_what_each_model_can_do(scripted, sdk):
    assert scripted.fetch("/").text == "Ollama is running"
    assert scripted.fetch("/", method="HEAD").status == 200
    version = json.loads(scripted.fetch("/api/version").text)["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)  # VS Code refuses an older one.
    listed = sdk.list().models
    assert {each.model: sdk.show(each.model).capabilities for each in listed} == {
        "tiny:latest": ["completion", "tools", "thinking"],
        "small:latest": ["completion", "tools"],
        "vision:latest": ["completion", "tools", "vision"],
        "base:latest": ["completion", "insert"],
        "embedder:latest": ["embedding"],
    }
    assert all(re.fullmatch("[0-9a-f]{64}", each.digest) and each.size for each in listed)
    assert (listed[0].details.family, listed[0].details.quantization_level) == ("llama", "F32")
    small = json.loads(scripted.fetch("/api/show", {"name": "small"}).text)
    assert (
        small["model_info"][f"{small['model_info']['general.architecture']}.context_length"] == 256
    )
    assert (small["parameters"], ".Suffix" in small["template"]) == ("num_ctx 256", False)
    assert ".Suffix" in sdk.show("base").template
    assert scripted.chat(model=listed[0].model, max_tokens=1).status == 200


def test_num_ctx_is_a_floor(scripted, sdk):
    def send(num_ctx, length):
        sdk.chat("small", say("a" * length), options={"num_ctx": num_ctx, "num_predict": 1})
        return loaded(sdk)["small"], scripted.native.status().counters.loads

    sdk.generate("small", keep_alive=0)
    _, loads = send(64, 200)
    assert send(64, 200) == (256, loads)
    assert send(1024, 600) == send(512, 400) == send(64, 200) == (1024, loads + 1)
    assert send(100_000, 1) == (2048, loads + 2)  # The model's trained context.


def test_no_input_loads_a_model_and_a_zero_keep_alive_unloads_it(sdk):
    for _ in range(2):
        assert sdk.generate("base", keep_alive=0).done_reason == "unload"
        assert "base" not in loaded(sdk)
    assert "base:latest" in [each.model for each in sdk.list().models]
    assert [each.done_reason for each in sdk.chat("base", stream=True)] == ["load"]
    assert "base" in loaded(sdk)
    assert sdk.generate("base", "Hi", keep_alive="0s", options={"num_predict": 1}).eval_count == 1
    eventually(lambda: "base" not in loaded(sdk))


def test_a_silent_stream_has_no_blank_line_and_a_failed_one_ends_in_an_error(serve, faults):
    faults(seconds_per_step=0.01)
    toml = "http.drain_seconds = 0\nsupervisor.hang_seconds = 1000"
    gateway = serve(toml=toml).wait_until_ready()
    body = {"messages": HELLO, "options": {"temperature": 0}}
    response = gateway.open("/api/chat", body).getresponse()
    assert response.headers["content-type"] == "application/x-ndjson"
    (worker,) = psutil.Process(gateway.process.pid).children()
    worker.suspend()
    lines = map(json.loads, response)
    assert not next(each for each in lines if not each["message"]["content"])["done"]
    gateway.process.terminate()
    worker.resume()
    assert [*lines][-1] == {"error": "The gateway is shutting down"}


@pytest.mark.parametrize(
    ("path", "fields", "status", "message"),
    [
        ("chat", {"model": "absent"}, 404, "'absent' is not served"),
        ("chat", {"model": "absent", "messages": []}, 404, "'absent' is not served"),
        ("chat", {"model": "small", "messages": say("a" * 300)}, 400, "context window of 256"),
        ("chat", {"messages": [{"role": "user", "content": 3}]}, 400, r"messages\[0\].*content"),
        ("chat", {"options": {"temperature": "hot"}}, 400, "options.*temperature"),
        ("chat", {"options": {"repeat_penalty": -1}}, 400, "repeat_penalty"),
        ("chat", {"format": "yaml"}, 400, "format"),
        ("chat", {"keep_alive": "soon"}, 400, "keep_alive"),
        ("generate", {"prompt": "a", "suffix": "b"}, 400, "fill-in-the-middle"),
        ("generate", {"prompt": "a", "raw": True, "images": ["AA=="]}, 400, "raw"),
        ("generate", {"model": "vision", "images": ["not base64!"]}, 400, "image"),
        ("embed", {"input": "a"}, 400, "embed"),
        ("show", {"model": None}, 400, "model"),
        ("show", {"model": "acme/tiny"}, 404, "not served"),
        ("pull", {"model": "acme/tiny"}, 403, "allow_downloads"),
        ("create", {}, 404, "/api/create"),
    ],
)
def test_a_bad_request_is_told_its_fault(scripted, path, fields, status, message):
    response = scripted.fetch(f"/api/{path}", {"model": "tiny", "messages": HELLO} | fields)
    assert response.status == status
    assert re.search(message, json.loads(response.text)["error"])


def test_a_key_is_needed_and_cannot_unload_a_shared_model(serve):
    gateway = serve("--api-key", "secret", toml="[limits]\nmax_frame_bytes = 4096")
    with pytest.raises(ollama.ResponseError, match=r"^The API key is missing.*401"):
        connect(gateway).list()
    sdk = connect(gateway, headers={"authorization": "Bearer secret"})
    with pytest.raises(ollama.ResponseError, match=r"^The request is .*413"):
        sdk.generate("tiny", "a" * 5000)
    assert (sdk.pull("tiny:latest").status, sdk.generate("tiny").done) == ("success", True)
    body = {"model": "tiny", "keep_alive": 0}
    response = gateway.fetch("/api/generate", body, authorization="Bearer secret")
    assert (response.headers["x-stoker-ignored"], [*loaded(sdk)]) == ("keep_alive", ["tiny"])


def test_where_the_config_allows_it_a_pulled_model_is_served(serve, request, models):
    fake_hub = request.getfixturevalue("hub")
    gateway = serve(toml="[http]\nallow_downloads = true")
    sdk, fake_hub.stall = connect(gateway), "body"
    stream = sdk.pull("hf.co/acme/tiny", stream=True)
    progress = next(each for each in stream if each.completed)
    assert (
        progress.completed < progress.total == len(fake_hub.repos["acme/tiny"]["tiny-Q4_K_M.gguf"])
    )
    fake_hub.stall = None
    stream.close()
    assert fake_hub.disconnected.wait(20)
    assert [each.model for each in sdk.list().models] == ["tiny:latest"]
    *_, full, last = sdk.pull("hf.co/acme/tiny:q8_0", stream=True)
    assert (full.completed, last.status) == (full.total, "success")
    assert [each.model for each in sdk.list().models] == ["tiny:latest", "acme/tiny:Q8_0"]
    shown = sdk.show("acme/tiny")
    assert (sdk.list().models[1].details.family, shown.details.family) == ("lfm2", "lfm2")
    assert ("tools" in shown.capabilities, "num_ctx" in shown.parameters) == (True, True)
    assert [*loaded(sdk)] == ["tiny"]
    assert sdk.generate("hf.co/acme/tiny:latest", "Hi", options={"num_predict": 1}).done
    assert sdk.show("acme/tiny").details.family == "lfm2"
    assert [*loaded(sdk)] == ["tiny", "acme/tiny:Q8_0"]
    for name in ("llama3.2", "acme/absent", models["sliding"]):
        with pytest.raises(ollama.ResponseError):
            [*sdk.pull(name, stream=True)]
        with pytest.raises(ollama.ResponseError, match="404"):
            sdk.generate(name, "Hi")
