"""The explanation of a near miss of the prefix cache, in `usage.extra` and in the log."""

import random
import string

import pytest

from tests import model_families
from tests.kit import say

RANDOM = random.Random(0)


def text(length=200):
    """A text that no other test has left in the shared worker's cache."""
    return "".join(RANDOM.choices(string.ascii_letters, k=length))


def tool(name):
    return {"type": "function", "function": {"name": name, "description": text()}}


def conversation():
    roles = ["system", "user", "assistant", "user"]
    return [{"role": role, "content": text(400 if role == "system" else 100)} for role in roles]


def edited(messages, index, prefix="!"):
    changed = messages[index] | {"content": prefix + messages[index]["content"]}
    return [*messages[:index], changed, *messages[index + 1 :]]


def usage(client, messages, **keywords):
    return client.chat.completions.create(messages=messages, max_tokens=1, **keywords).usage


def miss(client, messages, **keywords):
    return usage(client, messages, **keywords).extra.cache_miss


@pytest.mark.parametrize("index", [0, 1, 2])
def test_a_changed_message_is_named_though_other_chats_came_between(client, index):
    messages = conversation()
    assert miss(client, messages) is None
    assert miss(client, conversation()) is None
    assert miss(client, [messages[0], *say(text())]) is None
    found = usage(client, edited(messages, index))
    explained = found.extra.cache_miss
    assert explained.param == f"messages[{index}]"
    assert explained.matched_tokens == found.prompt_tokens_details.cached_tokens
    assert explained.matched_tokens + len("!") + explained.repeated_tokens == found.prompt_tokens


def test_a_changing_line_in_the_system_prompt_is_found_with_a_new_question(client):
    system = conversation()[:1]
    assert miss(client, edited([*system, *say(text(50))], 0, "10:01")) is None
    assert miss(client, edited([*system, *say(text(50))], 0, "10:02")).param == "messages[0]"


def test_a_changed_tool_or_setting_is_named(client, tmp_path):
    template = "{{ reasoning_effort }}" + model_families.template("Hermes")
    client.reload(model_families.write(tmp_path, "Hermes")[0], chat_template=template)
    messages, (a, b, c) = conversation(), map(tool, "abc")
    assert miss(client, messages, tools=[a, b, c]) is None
    assert miss(client, [*messages, *say("More")], tools=[a, c, b]).param == "tools[1]"
    messages = conversation()
    assert miss(client, messages, reasoning_effort="low") is None
    assert miss(client, messages, reasoning_effort="high").param == "reasoning_effort"


def test_a_template_that_rewrites_earlier_turns_is_named(client, models):
    template = "{{ messages | length }}{% for each in messages %}{{ each.content }}{% endfor %}"
    client.reload(models["dense"], chat_template=template)
    messages = conversation()
    assert miss(client, messages[:2]) is None
    assert miss(client, messages).param == "chat_template"


def test_a_change_is_found_though_the_first_turn_was_sent_again(client):
    messages = [*conversation(), {"role": "assistant", "content": text()}, *say(text())]
    assert miss(client, messages) is None
    assert miss(client, messages[:2]) is None
    assert miss(client, edited(messages, 3)).param == "messages[3]"


def test_a_busy_client_does_not_make_the_worker_forget_anothers_chat(client, connect, models):
    messages, busy = conversation(), connect(client.endpoint)
    assert miss(client, messages) is None
    for _ in range(40):
        usage(busy, say(text(40)), model=models["dense"])
    assert miss(client, edited(messages, 0)).param == "messages[0]"


def test_ordinary_turns_repeats_and_new_questions_are_not_misses(client):
    messages = conversation()
    turn = [{"role": "assistant", "content": text()}, *say(messages[1]["content"])]
    other_question = [*messages[:-1], *say(text())]
    for each in (messages, messages, messages + turn, messages, other_question, messages[:2]):
        assert "cache_miss" not in usage(client, each).extra.model_dump()


def test_no_miss_is_reported_if_the_cache_had_the_prompt_after_all(client):
    changed = edited(messages := conversation(), 0)
    client.completions.create(prompt=client.tokenize(messages=changed), max_tokens=1)
    assert miss(client, messages) is None
    assert miss(client, changed) is None


def test_a_miss_is_logged_without_text_and_stays_in_its_scope(spawn, connect, models, tmp_path):
    client = spawn(
        config={"cache": {"shared": False}, "log_level": "INFO"}, log_file=tmp_path / "l"
    )
    messages = conversation()
    assert miss(client, messages) is None
    assert miss(connect(client.endpoint), edited(messages, 1), model=models["dense"]) is None
    assert miss(client, edited(messages, 2)).param == "messages[2]"
    client.close()
    log = (tmp_path / "l").read_text()
    assert log.count("missed the prefix cache") == log.count("messages[2] differs") == 1
    assert not any(each["content"][:10] in log for each in messages)
