import os
import queue
import signal
import stat

import numpy as np
import pytest

from stoker_engine.decoding.disk_cache import DiskCache
from tests.kit import chat, eventually, fold, only, say, take

FIXED = {"seed": 1, "max_tokens": 20, "ignore_eos": True, "logit_bias": only("abcdefg")}


def long_chat(last="Go on", topic="x"):
    turns = [("system", topic * 200), ("user", "y" * 200), ("assistant", "z" * 200), ("user", last)]
    return [{"role": role, "content": content} for role, content in turns]


def ask(client, messages, **keywords):
    """The answer, and how many of its prompt's tokens were cached."""
    chunks = list(chat(client, messages, **FIXED | keywords))
    return fold(chunks), chunks[-1].usage.prompt_tokens_details.cached_tokens


@pytest.fixture
def ask_new_worker(command, connect, models, home):
    """Asks a new bare worker, which is then stopped."""

    def run(*chats, toml="", model=models["dense"], answer_tokens=20, **options):
        (home / "stoker.toml").write_text(toml)
        worker, client = command("worker", "--config", home / "stoker.toml"), connect()
        client.reload(model, **options)
        answers = [ask(client, messages, max_tokens=answer_tokens) for messages in chats]
        client.close()
        worker.terminate()
        assert worker.wait(10) == 0
        return answers[-1]

    return run


def test_editing_the_last_message_reuses_all_before_it(client, spawn, each_model):
    ask(client, long_chat("One thing"), model=each_model)
    warm, cached = ask(client, long_chat("Another"), model=each_model)
    cold = ask(spawn(each_model), long_chat("Another"))
    assert (warm, 0) == cold
    assert cached >= warm.usage[0] - len("\n<user\nAnother>\n<assistant\n")


def test_clients_that_arrive_together_compute_their_prefix_once(connect, endpoint, each_model):
    clients = [connect(endpoint) for _ in range(4)]
    streams = [
        chat(c, say("q" * 900 + str(i)), model=each_model, **FIXED) for i, c in enumerate(clients)
    ]
    usages = [list(stream)[-1].usage for stream in streams]
    assert sum(u.prompt_tokens - u.prompt_tokens_details.cached_tokens for u in usages) < 1100


def test_an_operator_can_keep_clients_apart_even_through_a_restart(spawn, connect, models):
    client = spawn(config={"cache": {"shared": False}})
    other = connect(client.endpoint)
    assert ask(client, long_chat())[1] == ask(other, long_chat(), model=models["dense"])[1] == 0
    os.kill(client.status().pid, signal.SIGTERM)
    assert ask(connect(client.endpoint), long_chat(), model=models["dense"])[1] == 0
    assert ask(client, long_chat())[1] > 600


def test_a_prefix_outlives_its_worker(ask_new_worker, each_model, home):
    cold, _ = ask_new_worker(long_chat(), model=each_model)
    warm, cached = ask_new_worker(long_chat(), model=each_model)
    assert (warm, cached > 600) == (cold, True)
    modes = {stat.S_IMODE(file.stat().st_mode) for file in (home / "cache").iterdir()}
    assert (stat.S_IMODE((home / "cache").stat().st_mode), modes) == (0o700, {0o600})


def test_a_restart_loses_under_a_twentieth_of_a_growing_chat(ask_new_worker, each_model):
    first = say("x" * 3000)
    second = [*first, {"role": "assistant", "content": "y" * 150}, *say("Go on")]
    ask_new_worker(first, second, model=each_model)
    answer, cached = ask_new_worker(second, model=each_model)
    assert cached >= 0.95 * answer.usage[0]


def test_a_saved_answer_does_not_displace_the_state_before_it(ask_new_worker, each_model):
    """A template may render an answer differently in the next prompt, as by dropping reasoning."""
    ask_new_worker(long_chat(), model=each_model, answer_tokens=70)
    assert ask_new_worker(long_chat(), model=each_model)[1] > 600


def test_a_chat_is_saved_in_segments_that_its_branches_share(ask_new_worker, client, home):
    def size(file):
        return file.stat().st_size

    first = say("x" * 2000)
    longer = [*first, {"role": "assistant", "content": "y" * 150}, *say("Go on")]
    branch = say("x" * 1900 + "z" * 200)
    cold = [ask(client, each)[0] for each in (longer, branch)]
    ask_new_worker(first, longer, branch)
    files = sorted((home / "cache").iterdir(), key=size)
    assert sum(map(size, files)) < 1.3 * 2000 * 1024  # A token's state takes 1 KiB.
    for messages, expected in zip((longer, branch), cold, strict=True):
        assert ask_new_worker(messages) == (expected, expected.usage[0] - 1)
    for segment in (each for each in files if each.read_bytes().startswith(b"stoker-segment-1")):
        segment.write_bytes(segment.read_bytes()[:-1])
    answer, cached = ask_new_worker(longer)
    assert (answer, 0 < cached < 2100) == (cold[0], True)


def test_a_damaged_or_foreign_entry_is_a_miss(ask_new_worker, home, models):
    cold = ask_new_worker(long_chat())
    [file] = (home / "cache").iterdir()
    whole = file.read_bytes()
    flipped = whole[:-999] + bytes([whole[-999] ^ 1]) + whole[-998:]
    for data in (flipped, whole[:-1], b"", whole.replace(b"prefix-2", b"prefix-1")):
        file.write_bytes(data)
        assert ask_new_worker(long_chat()) == cold
    assert ask_new_worker(long_chat(), model=models["hybrid"])[1] == 0
    assert ask_new_worker(long_chat(), kv_cache_type="f16")[1] == 0
    assert ask_new_worker(long_chat())[1] > 600


def test_the_disk_keeps_the_latest_within_its_cap(ask_new_worker, home):
    toml = "cache.max_disk_bytes = 1_500_000"  # Room for two.
    ask_new_worker(*(long_chat(topic=topic) for topic in "ABCD"), toml=toml)
    assert sum(file.stat().st_size for file in (home / "cache").iterdir()) <= 1_500_000
    assert ask_new_worker(long_chat(topic="C"), toml=toml)[1] > 600
    assert ask_new_worker(long_chat(topic="A"), toml=toml)[1] == 0


def test_the_disk_can_be_turned_off_or_unusable(ask_new_worker, home):
    expected = ask_new_worker(long_chat(), toml="cache.disk = false")
    assert not (home / "cache").exists()
    (home / "cache").write_text("A file is in the way")
    assert ask_new_worker(long_chat()) == expected


def test_a_crash_resumes_from_the_disk_which_spawn_then_clears(spawn, home, each_model):
    client, options = spawn(each_model), FIXED | {"max_tokens": 900}
    chunks = take(stream := chat(client, long_chat(), **options), 5)
    eventually(lambda: any(each.stat().st_size for each in home.rglob("*.state")))
    os.kill(client.status().pid, signal.SIGKILL)
    chunks += stream
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens > 200
    assert fold(chunks) == fold(chat(client, long_chat(), **options))
    client.close()
    assert not list(home.rglob("*.state"))


def test_a_state_over_a_gibibyte_is_saved_and_read_back(tmp_path):
    state, disk, results = np.zeros(2**30 + 5, np.uint8), DiskCache(tmp_path, 2**32), queue.Queue()
    state[-1] = 7
    assert disk.accepts(len(state))
    disk.write(b"k" * 32, [1] * 100, 0, state)
    disk.flush(100)
    restarted = DiskCache(tmp_path, 2**32)
    length, chain = restarted.find(b"k" * 32, [1] * 120)
    restarted.read(chain, results.put)
    [restored] = results.get(timeout=100)
    chain[0].path.unlink()
    assert (length, len(restored), restored[-1]) == (100, len(state), 7)
