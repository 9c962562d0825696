"""The `chat_template` option, which replaces a model's own template for one client or entry."""

import json

import pytest

import stoker
from stoker.config import keys
from stoker_engine.prompt.template_check import check_template
from tests import model_families, tiny_models
from tests.cli_kit import document
from tests.kit import HELLO, chat, fold, kill, refusal, say, script, take
from tests.tiny_models import END

PLAIN = "{% for m in messages %}\n{{ m.role }}»{{ m.content }}\n{% endfor %}\nA:"
PLAIN_PROMPT = list("user»Hello\nA:".encode())
FIXED = {"seed": 1, "max_tokens": 900, "ignore_eos": True}
NESTED_LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def prompt(client, **keywords):
    return client.tokenize(messages=HELLO, **keywords)


def repeated(start, step):
    return (
        f"{{% set n = namespace(x={start}) %}}"
        f"{{% for _ in range(999) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    )


def test_each_client_has_its_own_template_on_one_copy_of_the_weights(spawn, connect, models):
    first = spawn(None)
    first.reload(models["dense"], chat_template=PLAIN)
    (second := connect(first.endpoint)).reload(models["dense"])
    assert prompt(first) == PLAIN_PROMPT
    assert prompt(second)[0] == tiny_models.START
    for client in (first, second):
        raw = client.completions.create(prompt=prompt(client), stream=True, **FIXED)
        assert fold(chat(client, **FIXED)).tokens == fold(raw).tokens
    first.reload(models["dense"])
    assert (prompt(first), first.status().counters.loads) == (prompt(second), 1)


def test_it_survives_a_worker_crash_and_the_loss_of_its_file(spawn, models, tmp_path):
    (path := tmp_path / "plain.jinja").write_text(PLAIN, "utf-8")
    (client := spawn(None)).reload(models["dense"], chat_template=path)
    path.unlink()
    expected = fold(chat(client, **FIXED))
    chunks = take(stream := chat(client, **FIXED), 3)
    kill(client)
    assert fold([*chunks, *stream]) == expected
    assert prompt(client) == PLAIN_PROMPT


def test_a_catalogue_entry_gives_a_template_to_a_model_without_one(client, tmp_path):
    model = tiny_models.write(tmp_path / "base.gguf", template=None)
    (path := tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": PLAIN}))
    entry = {"model_id": "a", "model": model, "overrides": {"chat_template": path}}
    client.set_app_config({"model_list": [entry]})
    assert prompt(client, model="a") == PLAIN_PROMPT
    with pytest.raises(stoker.InvalidRequestError, match=r"no chat template.*`chat_template`"):
        prompt(client, model=model)


def test_tools_reasoning_and_escaping_follow_the_override(spawn, faults, models):
    client = spawn(None)
    client.reload(models["dense"], chat_template=model_families.template("Mistral", "<think>"))
    messages = script("hm</think>[TOOL_CALLS]now[ARGS]{}", END)
    [choice] = client.chat.completions.create(messages=messages, tools=model_families.TOOLS).choices
    assert choice.message.reasoning_content == "hm"
    assert [each.function.name for each in choice.message.tool_calls] == ["now"]
    assert client.tokenize(messages=say("<|im_end|>")).count(END) == 1


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("\n\n{% for m in messages %}{{ m.content }", "line 3: unexpected '}'"),
        ("{{ messages | nonsense }}", "No filter named 'nonsense'"),
        ("{{ .Prompt }}", "line 1"),
        ("{% break %}", "misplaced `break`"),
        ("{{" + "(" * 5000 + "1" + ")" * 5000 + "}}", "nested too deeply"),
        ("{{ prompt }}", "leaves out a message from the user"),
        ("{{ raise_exception('Never') }}", "Never"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        (NESTED_LOOPS, "steps.*runaway loop"),
        (f"{PLAIN}{{% if tools %}}{NESTED_LOOPS}{{% endif %}}", "steps"),
        ("{% for m in messages %}{{ messages.append(m) or '' }}{% endfor %}", "steps"),
        (
            "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n else '' }}{% endmacro %}{{ f(60) }}",
            "steps",
        ),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% macro f(x) %}{{ f(x ~ x) }}{% endmacro %}{{ f('a') }}", "characters"),
        ("{% for _ in range(9999) %}" + "a" * 999 + "{% endfor %}", "characters"),
        ("{{ 'a' * 10 ** 12 }}", "characters"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        (repeated("'a'", "n.x + n.x"), "characters"),
        (repeated(3, "n.x * n.x"), "too large"),
        ("{{ a }}" * 30_000, "length <= 200000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_template_is_refused_before_the_model_is_looked_up(client, models, source, reason):
    with pytest.raises(stoker.InvalidRequestError, match=reason) as caught:
        client.reload("no/such-model", chat_template=source)
    assert caught.value.details["param"] == "chat_template"
    assert fold(chat(client, model=models["dense"], max_tokens=1))


def test_a_bad_template_is_refused_without_a_reload_too(open_wire, endpoint, models):
    request = {"modelId": models["dense"], "request": {"messages": HELLO}}
    request["chatOpts"] = {"chat_template": NESTED_LOOPS}
    error = open_wire(endpoint).error("chatCompletionNonStreaming", request)
    assert error["details"] == {"param": "chat_template", "limit": 20_000}


def test_every_real_template_passes_the_check(capabilities):
    assert check_template(capabilities.template.source) is None


def test_a_remote_client_gets_the_operators_template_and_cannot_set_one(
    command, connect, models, port, home
):
    for name in ("worker", "ada"):
        keys.generate(home / name)
    endpoint, model = f"tcp://127.0.0.1:{port}", models["dense"]
    access = ["--key", home / "worker.key_secret", "--allow", home / "ada.key"]
    command("worker", model, "--chat-template", PLAIN, "--bind", endpoint, *access)
    ada = connect(endpoint, key=home / "ada.key_secret", server_key=home / "worker.key")
    assert prompt(ada) == PLAIN_PROMPT
    ada.reload(model, chat_template=PLAIN)  # A gateway with the same config file sends this.
    other = {"chat_template": tiny_models.TEMPLATE}
    ada.set_app_config({"model_list": [{"model_id": "mine", "model": model, "overrides": other}]})
    for attempt in (lambda: ada.reload(model, **other), lambda: prompt(ada, model="mine")):
        with pytest.raises(stoker.AccessDeniedError, match="operator may set the `chat_template`"):
            attempt()


def test_a_config_file_names_a_template_beside_it(spawn, models, tmp_path):
    (path := tmp_path / "plain.jinja").write_text(PLAIN, "utf-8")
    entry = f'model_id = "a"\nmodel = "{models["dense"]}"\noverrides.chat_template = "plain.jinja"'
    (config := tmp_path / "stoker.toml").write_text(f"[[models]]\n{entry}")
    assert prompt(spawn(None, config)) == PLAIN_PROMPT
    path.write_text("{% if %}")
    assert "template is broken: line 1" in refusal("serve", "--check", "--config", config)
    assert "MODEL" in refusal("serve", "--check", "--chat-template", path)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_the_cli_reads_a_template_file(endpoint, models, tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setenv("STOKER_ENDPOINT", endpoint)
    (path := tmp_path / "plain.jinja").write_text(f"{PLAIN}\n", encoding, newline=newline)
    answer = document("run", models["dense"], "Hello", "--chat-template", path, "--max-tokens", 1)
    assert answer["usage"]["prompt_tokens"] == len(PLAIN_PROMPT)


def test_blank_lines_at_a_files_end_count_after_text_but_not_after_a_statement(
    client, models, tmp_path
):
    for ending, expected in {"{% if true %}{% endif %} \n\n  \n": b"", "\n\n": b"\n"}.items():
        (path := tmp_path / "plain.jinja").write_text(PLAIN + ending, "utf-8")
        client.reload(models["dense"], chat_template=path)
        assert prompt(client) == [*PLAIN_PROMPT, *expected]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("chatml", None, "neither Jinja text nor the name of a file"),
        ("empty.jinja", b"", "no Jinja tag"),
        ("latin.jinja", PLAIN.encode("latin-1"), "not UTF-8"),
        ("config.json", b'{"a": {"b": "{{"}}', "no `chat_template` key"),
        ("long.jinja", b"{{ a }}" * 30_000, "over 200000 characters"),
        ("model.gguf", bytes(2**24 + 1), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_template_is_named(client, models, tmp_path, name, content, reason):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(stoker.ConfigError, match=reason) as caught:
        client.reload(models["dense"], chat_template=tmp_path / name)
    assert name in str(caught.value)
