"""`stoker run`, in a pipe and on a terminal."""

import json
import os
import signal
import subprocess

import pexpect
import pytest
from PIL import Image

import stoker
from stoker.cli.schema import read_response_format
from tests import model_families
from tests.cli_kit import cli, document
from tests.kit import STOKER, script, spawn_obedient
from tests.tiny_models import END, TILE_TOKENS

SCHEMA = {"type": "object", "properties": {"né": {"const": 1}}, "required": ["né"]}
SCHEMA |= {"additionalProperties": False}
REPEAT_A_FLAGS = ["-o", "ignore_eos=true", "-o", 'logit_bias={"97": 100}']


@pytest.fixture(scope="module")
def scripted_endpoint():
    """A worker whose models follow a `script`, slowed down so an answer can be interrupted."""
    with spawn_obedient(SECONDS_PER_STEP="0.01") as owner:
        yield owner.endpoint


@pytest.fixture(autouse=True)
def worker(home, scripted_endpoint, monkeypatch):
    monkeypatch.setenv("STOKER_ENDPOINT", scripted_endpoint)


@pytest.fixture
def reasoning_prompt(tmp_path):
    """A model, and a prompt that makes it reason "hm" and answer "so"."""
    model, ids = model_families.write(tmp_path, "Hermes", "")
    return model, scripted_prompt(ids["<think>"], "hm", ids["</think>"], "so")


@pytest.fixture
def terminal(cleanup):
    def start(*arguments, **variables):
        defaults = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "NO_COLOR": ""}
        program, *rest = [*STOKER, "run", *map(str, arguments)]
        child = pexpect.spawn(
            program, rest, 60, env=os.environ | defaults | variables, dimensions=(40, 200)
        )
        child.delaybeforesend = None
        cleanup.callback(child.close, force=True)
        return child

    return start


def scripted_prompt(*tokens):
    return script(*tokens, END)[0]["content"]


def enter(child, keys):
    child.expect("Send a message")
    child.send(keys + "\r")
    child.expect_exact("\x1b[?2004l")  # Bracketed paste is off, so the line was accepted.


def test_piped_text_and_a_prompt_combine(models, connect):
    prompt = scripted_prompt("ok")
    answer = document("run", models["dense"], prompt, stdin="é\r\n".encode("utf-16"))
    asked = [{"role": "user", "content": f"é\n\n{prompt}"}]
    tokens = connect().tokenize(messages=asked, model=models["dense"])
    assert answer["usage"]["prompt_tokens"] == len(tokens)
    assert answer["choices"][0]["message"]["content"] == "ok"


def test_control_characters_in_an_answer_are_escaped(models):
    result = cli("run", models["dense"], scripted_prompt("a\x1b[2J\r\x07\x9b\té"))
    assert result == (0, "a\\u001b[2J\\u0007\\u009b\té\n", "")


def test_in_a_pipe_reasoning_and_stats_go_to_standard_error(reasoning_prompt):
    result = cli("run", *reasoning_prompt, "--stats")
    assert (result.code, result.out) == (0, "so\n")
    assert result.err.startswith("Thinking...\nhm\n...done thinking.\n")
    assert "tokens/s" in result.err


@pytest.mark.parametrize("no_color", ["", "1"])
def test_on_a_terminal_reasoning_is_dim_unless_colour_is_off(terminal, reasoning_prompt, no_color):
    screen = terminal(*reasoning_prompt, NO_COLOR=no_color).read()
    assert (b"\x1b[2mh" in screen) == (not no_color)
    assert screen.endswith(b"so\r\n")


def test_an_image_is_shown_to_the_model(models, tmp_path):
    Image.new("RGB", (32, 32), "red").save(path := tmp_path / "é.png")
    flags = ["--image", path, "--image-max-tokens", TILE_TOKENS, "--max-tokens", 1]
    answer = document("run", models["vision"], "?", *flags)
    assert answer["usage"]["prompt_tokens"] > len("user\n?\nassistant\n") + 3 + TILE_TOKENS


def test_an_answer_fits_the_schema_or_the_command_fails(models, tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    arguments = ["run", models["dense"], scripted_prompt('{"né":1}'), "--schema", path]
    assert json.loads(cli(*arguments).out) == {"né": 1}
    cut = cli(*arguments, "--max-tokens", 2)
    assert (cut.code, cut.err.count("\n")) == (1, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_file_reads_the_same_in_each_encoding(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = json.dumps(SCHEMA, indent=1, ensure_ascii=False)
    (tmp_path / "schéma.json").write_text(text, encoding, newline="\r\n")
    expected = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    assert (
        read_response_format("~/schéma.json")
        == read_response_format(json.dumps(expected))
        == expected
    )


def test_a_misspelt_keyword_is_refused_but_property_names_and_annotations_are_not():
    with pytest.raises(stoker.ConfigError, match=r"`requried` at `\$.items`.*mean `required`"):
        read_response_format('{"items": {"requried": []}}')
    with pytest.raises(stoker.ConfigError, match=r"allows anything.*mean `schema`"):
        read_response_format('{"name": "x", "shema": {"type": "object"}}')
    with pytest.raises(stoker.ConfigError, match="mean `minimum`"):
        read_response_format('{"type": "integer", "min": 1}')
    notes = ["title", "description", "default", "examples", "$schema", "$id", "$comment", "x-type"]
    read_response_format(json.dumps({"properties": {"typ": {}}, **dict.fromkeys(notes, "")}))


@pytest.mark.parametrize(("cause", "code"), [("ctrl-c", 130), ("pipe", 141), ("owner", 1)])
def test_the_exit_code_tells_how_an_answer_was_stopped(
    command, open_wire, scripted_endpoint, models, cause, code
):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = command("run", models["dense"], "Hi", *REPEAT_A_FLAGS, **pipes)
    assert process.stdout.read(1) == b"a"
    if cause == "ctrl-c":
        process.send_signal(signal.SIGINT)
    elif cause == "pipe":
        process.stdout.close()
    else:
        owner = open_wire(scripted_endpoint)
        owner.call("cancelRequest", {"requestId": owner.call("listRequests")[-1]["id"]})
    assert (process.wait(60), process.stderr.read().count(b"\n")) == (code, cause == "owner")


PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


@pytest.mark.parametrize("flags", [[], ["--no-stdin"]])
def test_a_pipe_that_is_left_open_does_not_hold_up_a_prompt(command, models, flags):
    process = command("run", models["dense"], scripted_prompt("ok"), *flags, **PIPES)
    assert (process.wait(60), process.stdout.read()) == (0, b"ok\n")
    assert (b"Add --stdin" in process.stderr.read()) == (not flags)


@pytest.mark.parametrize(("first", "arguments"), [(b"", ["Hi", "--stdin"]), (b"So", ["Hi"])])
def test_run_waits_for_slow_input_once_it_has_started_or_with_the_stdin_flag(
    command, models, first, arguments
):
    process = command("run", models["dense"], *arguments, bufsize=0, **PIPES)
    process.stdin.write(first)
    assert b"to its end" in process.stderr.readline()
    assert process.communicate(scripted_prompt("late").encode())[0] == b"late\n"


def test_run_waits_for_input_on_a_non_blocking_pipe(command, models):
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    with open(reading) as source, open(writing, "w") as sink:
        process = command("run", models["dense"], **PIPES | {"stdin": source})
        assert b"to its end" in process.stderr.readline()
        sink.write(scripted_prompt("late"))
    assert process.communicate()[0] == b"late\n"


def test_input_that_comes_during_the_answer_fails_the_command(command, models):
    arguments = ("Hi", "--max-tokens", 100, *REPEAT_A_FLAGS)
    process = command("run", models["dense"], *arguments, bufsize=0, **PIPES)
    assert b"silent" in process.stderr.readline()
    process.stdin.write(b"late")
    assert process.wait(60) == 2
    assert b"too late" in process.stderr.read()


def test_a_chat_sets_and_shows_options_and_keeps_its_history(terminal, models, tmp_path):
    child = terminal(models["dense"], *REPEAT_A_FLAGS)
    for keys, expected in [
        ("/set max_tokens 3", "Set max_tokens to 3"),
        ("one", "aaa"),
        ("/set parameter num_ctx 600", "Did you mean `context_window_size`"),
        ("/set temperature -1", "temperature"),
        ("/set context_window_size=600", "Set context_window_size to 600"),
        ("/set max_tokens 5", "Set max_tokens to 5"),
        ("/show", r"(?s)architecture +llama.*\ncontext +600.*max_tokens=5"),
        ("/set system Be brief.", "Set the system prompt"),
        ("two", "aaaaa"),
        (f"/save {tmp_path / 'chat.json'}", "Saved"),
    ]:
        enter(child, keys)
        child.expect(expected)
    messages = json.loads((tmp_path / "chat.json").read_text())["messages"]
    assert [each["content"] for each in messages] == ["Be brief.", "one", "aaa", "two", "aaaaa"]


def test_a_chat_supports_line_editing_ctrl_c_and_slash_commands(terminal, models, tmp_path):
    child = terminal(models["dense"], *REPEAT_A_FLAGS)
    for keys in ("forgotten", "/clear", "ello\x01H", '"""\rone\rtwo"""', "a\x1b\rb"):
        enter(child, keys)
        if not keys.startswith("/"):
            child.expect("aaa")
            child.sendintr()
    enter(child, "/sav")
    child.expect("no command /sav")
    enter(child, f"/save {tmp_path / 'chat.json'}")
    child.expect("Send a message")
    child.sendeof()
    child.expect(pexpect.EOF)
    assert child.wait() == 0
    messages = json.loads((tmp_path / "chat.json").read_text())["messages"]
    assert [each["content"] for each in messages[::2]] == ["Hello", "one\ntwo", "a\nb"]
    assert all(each["content"].startswith("aaa") for each in messages[1::2])


def test_a_chat_reports_the_messages_that_the_sliding_window_drops(terminal, models):
    child = terminal(models["dense"], "--context", 100, "--max-tokens", 2, *REPEAT_A_FLAGS)
    enter(child, "first " * 8)
    enter(child, "later " * 8)
    child.expect('no longer sees 2 older messages, up to "first')
    enter(child, "/bye")
    child.expect(pexpect.EOF)
    assert child.wait() == 0
