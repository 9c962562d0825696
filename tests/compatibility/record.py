"""Records a release, for the tests in this folder to hold later code to.

With the released code installed, run `python -m tests.compatibility.record VERSION` and commit the
new folder in `releases/`. First add the release's new routes to `HTTP`, and its new kinds of
stored file to `record_files`. A wire kind that `WIRE` lacks is reported.
"""

import io
import json
import os
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from unittest import mock

from PIL import Image

import stoker
from tests import tiny_models
from tests.cli_kit import output
from tests.compatibility import RELEASES, interface
from tests.compatibility.exchanges import describe_replies
from tests.engine.store.test_importer import write_checkpoint
from tests.fake_hub import FakeHub
from tests.http_kit import GatewayProcess
from tests.kit import HELLO

SHORT = {"max_tokens": 2, "seed": 1, "logit_bias": {"97": 100}, "user": "ignored"}
CHAT = {"model": "chat", "messages": HELLO, "logprobs": True, "top_logprobs": 1, **SHORT}
TEXT = {"model": "chat", "prompt": "Hello", **SHORT}
EMBED = {"model": "embedder", "input": ["Hello"]}
RERANK = {"model": "reranker", "query": "Hello", "documents": ["Hi", "Bye"]}
RESPONSE = {"model": "chat", "input": "Hello", "max_output_tokens": 16, "temperature": 0}
MESSAGE = {"model": "chat", "messages": HELLO, "max_tokens": 2, "temperature": 0}
OLLAMA = {"model": "chat", "options": {"num_predict": 2, "temperature": 0}}
ANSWER = {"sessionId": "report"}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}

HTTP = {
    "POST /v1/chat/completions": ("/v1/chat/completions", CHAT),
    "POST /v1/chat/completions, streamed": ("/v1/chat/completions", CHAT | STREAMED),
    "POST /v1/chat/completions, invalid": ("/v1/chat/completions", CHAT | {"top_p": 2}),
    "POST /v1/completions": ("/v1/completions", TEXT),
    "POST /v1/completions, streamed": ("/v1/completions", TEXT | STREAMED),
    "POST /v1/embeddings": ("/v1/embeddings", EMBED),
    **{f"POST {path}": (path, RERANK) for path in ("/rerank", "/v1/rerank", "/v2/rerank")},
    "POST /v1/responses": ("/v1/responses", RESPONSE),
    "POST /v1/responses, streamed": ("/v1/responses", RESPONSE | {"stream": True}),
    "POST /v1/responses/input_tokens": ("/v1/responses/input_tokens", RESPONSE),
    "POST /v1/messages": ("/v1/messages", MESSAGE),
    "POST /v1/messages, streamed": ("/v1/messages", MESSAGE | {"stream": True}),
    "POST /v1/messages/count_tokens": ("/v1/messages/count_tokens", MESSAGE),
    "POST /api/chat": ("/api/chat", OLLAMA | {"messages": HELLO, "stream": False}),
    "POST /api/chat, streamed": ("/api/chat", OLLAMA | {"messages": HELLO}),
    "POST /api/generate": ("/api/generate", OLLAMA | {"prompt": "Hello", "stream": False}),
    "POST /api/embed": ("/api/embed", EMBED),
    "POST /api/embeddings": ("/api/embeddings", {"model": "embedder", "prompt": "Hello"}),
    "POST /api/show": ("/api/show", {"model": "chat"}),
    **{
        f"GET {path}": (path, None)
        for path in ("/v1/models", "/v1/models/chat", "/health", "/ready", "/metrics")
    },
    **{f"GET /api/{name}": (f"/api/{name}", None) for name in ("version", "tags", "ps")},
}
# Each key is the request's kind, and also its uuid, which is what names a stream.
WIRE = {
    "keepAlive": None,
    "setLogLevel": "WARN",
    "setAppConfig": {"model_list": [{"model_id": "alias", "model": "example/downloaded"}]},
    "reload": {"modelId": "chat", "chatOpts": {"context_window_size": 256}},
    "chatCompletionNonStreaming": {"request": CHAT},
    "completionNonStreaming": {"request": TEXT | {"durable": "report"}},
    "listResumableSessions": None,
    "getResumableSession": ANSWER,
    "resumeChatCompletion": ANSWER | {"options": {"continueGeneration": True}},
    "resumeChatCompletionStreamInit": ANSWER | {"after": 1},
    "completionStreamReturn": {"streamId": "resumeChatCompletionStreamInit"},
    "cancelResumableSession": ANSWER,
    "deleteResumableSession": ANSWER,
    "chatCompletionStreamInit": {"request": CHAT | {"max_tokens": 1}},
    "chatCompletionStreamNextChunk": {"streamId": "chatCompletionStreamInit"},
    "completionStreamInit": {"request": TEXT | {"max_tokens": 1}},
    "nextChunk": {"streamId": "completionStreamInit", "after": 0},
    "completionStreamNextChunk": {"streamId": "completionStreamInit"},
    "interruptGenerate": {"streamId": "completionStreamInit"},
    "closeStream": {"streamId": "completionStreamInit"},
    "embedding": {"request": EMBED},
    "rerank": {"request": RERANK},
    "tokenize": {"text": "Hello"},
    "detokenize": {"tokens": [72, 105]},
    "generate": {"input": "Hello", "streamInterval": 1, "genConfig": SHORT},
    "getMessage": None,
    "runtimeStatsText": None,
    "forwardTokensAndSample": {"inputIds": [72, 105], "isPrefill": True, "position": 0},
    "resetChat": {"keepStats": True},
    "customRequest": {"requestName": "echo", "requestMessage": {"text": "Hello"}},
    "getGPUVendor": None,
    "getMaxStorageBufferBindingSize": None,
    "status": None,
    "listModels": None,
    "describeModel": {"modelId": "example/downloaded"},
    "pullModel": {"modelId": "example/downloaded"},
    "deleteModel": {"modelId": "example/imported"},
    "listRequests": None,
    "cancelRequest": {"requestId": "unknown"},
    # A suspension would end the worker, so these two are recorded with a refusal.
    "suspend": {"suspensionId": "game", "reason": "Two\nlines"},
    "holdSuspension": {"suspensionId": "game", "reason": "Two\nlines"},
    "resume": None,
    "evictModel": {"modelId": "embedder"},
    "unload": None,
    "closeClient": None,
}

CONFIG = """\
version = 1
bind = "ipc://worker.sock"
key = "keys/worker.key_secret"
allow = ["keys/client.key"]
operators = ["keys/client.key"]
insecure = false
offline = true
log_level = "ERROR"
log_format = "text"
drain_seconds = 1
threads = 1
speculation = false
plugins = []

[[models]]
model_id = "chat"
model = "example/downloaded"
model_type = "LLM"
overrides = { context_window_size = 512, max_tokens = 3, ignore_eos = true }

[limits]
max_n = 2

[pool]
max_models = 4
ttl_seconds = 60

[journal]
max_bytes = 1_000_000
ttl_seconds = 60

[cache]
shared = false
disk = false
max_disk_bytes = 1_000_000

[supervisor]
immediate_restarts = 2
max_backoff_seconds = 5
hang_seconds = 60
standby = false
standby_loads_all = false

[http]
address = "127.0.0.1:0"
keys = [{ name = "team", key = "example-api-key", priority = "normal" }]
allowed_hosts = ["stoker.example"]
cors_origins = ["https://app.example"]
drain_seconds = 1
worker_timeout_seconds = 60
allow_downloads = false
"""


def record_files(files, scratch):
    """Have the release write each kind of file, and return what it reads back from them."""
    (files / "stoker.toml").write_text(CONFIG)
    for name in ("worker", "client"):
        output("keygen", files / "keys" / name)
    with closing(GatewayProcess("serve", "--bind", f"file://{scratch}/address.json")) as site:
        site.wait_until_ready()
        shutil.copyfile(scratch / "address.json", files / "address.json")

    with mock.patch.multiple(tiny_models, WIDTH=32, FFN=32, LAYERS=1):
        gguf = Path(tiny_models.write(scratch / "tiny.gguf"))
    (checkpoint := scratch / "checkpoint").mkdir()
    write_checkpoint(checkpoint)
    with closing(FakeHub()) as hub, mock.patch.dict(os.environ, HF_ENDPOINT=hub.url):
        hub.repos["example/downloaded"] = {"tiny-Q4_K_M.gguf": gguf.read_bytes()}
        hub.repos["example/imported"] = {f.name: f.read_bytes() for f in checkpoint.iterdir()}
        with stoker.spawn() as client:
            for name in (*hub.repos, checkpoint):
                client.models.pull(name)
            shutil.rmtree(checkpoint)  # Its import must open without it.
            found = {
                "models": {each.id: read_model(client, each.id) for each in client.models.list()},
                "conversation": _record_conversation(client, files / "conversation.json"),
            }
    found["answers"] = _record_answers(scratch / "journal", files / "journal")
    shutil.copytree(scratch / "models", files / "models")
    return found


def _record_answers(journal, copy):
    """Journal a completed answer, and one whose worker ends while it runs. Neither expires."""
    request = {"model": "example/downloaded", "prompt": "Hi", "ignore_eos": True, "stream": True}
    with stoker.spawn(config={"journal": {"ttl_seconds": 2**32}}) as client:
        completed = client.completions.create(**request, max_tokens=8, durable="completed")
        answers = {"completed": {"tokens": token_ids(completed), "total": 8}}
        paused = client.completions.create(**request, max_tokens=400, n=4, durable="paused")
        answers["paused"] = {"tokens": token_ids([next(paused)]), "total": 4 * 400}
    with stoker.spawn() as client:
        assert client.answers.retrieve("paused").status == "paused"
    shutil.copytree(journal, copy, ignore=shutil.ignore_patterns("workers", "*-shm"))
    return answers


def token_ids(chunks):
    return [token.id for chunk in chunks for choice in chunk.choices for token in choice.tokens]


def read_model(client, name):
    """Enough about a model to tell that its weights and its tokenizer are the same."""
    answer = client.completions.create(
        model=name, prompt=[72, 105], temperature=0, max_tokens=3, ignore_eos=True, stream=True
    )
    return {
        "answer": token_ids(answer),
        "tokens": client.tokenize("The naïve world", model=name),
        "size": client.models.retrieve(name).size,
        "digest": client.reload(name).digest,
    }


def _record_conversation(client, path):
    Image.new("RGB", (2, 2), "red").save(image := io.BytesIO(), "PNG")
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    earlier = [
        {"role": "user", "name": "Zoë", "content": "Какая погода? 🦜" * 8},
        {"role": "assistant", "content": None, "reasoning_content": "Look.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
        {"role": "assistant", "content": "It rains."},
    ]
    client.reload("example/downloaded", context_window_size=128)
    chat = client.conversation("Be terse.", messages=earlier, overflow="slide", **SHORT)
    chat.send("And tomorrow?")
    chat.send("A picture follows.")
    chat.edit(-2, ["What is this?", image.getvalue()])
    chat.metadata["title"] = "Weather"
    chat.annotate(1, {"starred": True})
    chat.save(path)
    assert chat.dropped
    return {"messages": chat.messages, "dropped": len(chat.dropped)}


def replay(requests, folder):
    """Describe the replies of a server whose home is `folder`, and holds a release's store."""
    embedder = tiny_models.write_embedder(folder / "embedder.gguf")
    reranker = tiny_models.write_embedder(
        folder / "reranker.gguf", pooling=None, labels=["score"], heads=("cls", "cls.output")
    )
    models = {"chat": "example/downloaded", "embedder": embedder, "reranker": reranker}
    return describe_replies(requests, folder, models)


def main(version):
    release = RELEASES / version
    (release / "files").mkdir(parents=True)
    wire = {kind: {"kind": kind, "content": content} for kind, content in WIRE.items()}
    requests = {"http": HTTP, "wire": wire}
    library = interface.describe_library()
    kinds = {name for name, item in library.items() if "clientId" in item.get("offers", ())}
    if missing := kinds - {f"wire {kind}" for kind in WIRE}:
        sys.exit(f"Add a request to WIRE for: {', '.join(sorted(missing))}")
    with tempfile.TemporaryDirectory(prefix="stoker") as scratch:
        os.environ["STOKER_HOME"] = scratch
        documents = {
            "library": library,
            "commands": interface.describe_commands(),
            "contents": record_files(release / "files", Path(scratch)),
            "requests": requests,
            "replies": replay(requests, Path(scratch)),
        }
    for name, document in documents.items():
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in document.items()]
        (release / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
