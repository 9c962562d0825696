"""The config file and key files: encodings, spellings and error messages."""

import os
import signal

import pytest

import stoker
from stoker.cli.serve import apply_logging_flags
from stoker.config import keys
from stoker.config.file import ApiKey, read_config
from tests.kit import chat, fold, take

FORMAT_1 = """\
version = 1
key = "keys/worker.key_secret"

[limits]
max_n = 2

[[models]]
model_id = "naïve"
model = "./é.gguf"
overrides = { max_tokens = 900, ignore_eos = true, seed = 1, logit_bias = { 97 = 1.5 } }
"""
KEY_FORMAT_1 = """\
metadata
    stoker-format = 1
curve
    public-key = "rq:rM>}U?@Lns47E1%kR.o@n%FcmmsL/@{H8]yf7"
    secret-key = "JTKVSB%%)wK0E.X)V>+}o?pNmC{O&4W4b!Ni{Lh6"
"""
encodings = pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])


@encodings
def test_a_config_reads_the_same_in_each_encoding(tmp_path, encoding):
    (path := tmp_path / "stoker.toml").write_text(FORMAT_1, encoding, newline="\r\n")
    config = read_config(path)
    [entry] = config.models
    assert (entry.model_id, entry.model) == ("naïve", str(tmp_path / "é.gguf"))
    assert (entry.overrides.logit_bias, config.limits.max_n) == ({97: 1.5}, 2)
    assert config.key == str(tmp_path / "keys/worker.key_secret")


@encodings
def test_a_key_file_reads_the_same_in_each_encoding(tmp_path, encoding):
    (path := tmp_path / "a.key_secret").write_text(KEY_FORMAT_1, encoding, newline="\r\n")
    assert (keys.read_public(path)[:5], keys.read_secret(path)[:5]) == ("rq:rM", "JTKVS")


@pytest.mark.parametrize(("typed", "level"), [("info", "INFO"), ("WARNING", "WARN")])
def test_a_choice_is_read_in_any_case_from_a_file_or_a_flag(typed, level):
    model = {"model_id": "Info", "model": "a/b", "overrides": {"kv_cache_type": "Q8_0"}}
    key = {"name": "Text", "key": "Normal ", "priority": "Background"}
    config = read_config(
        {"log_level": typed, "log_format": "JSON", "models": [model], "http": {"keys": [key]}}
    )
    assert (config.models[0].model_id, config.models[0].overrides.kv_cache_type) == ("Info", "q8_0")
    assert config.http.keys == [ApiKey("Text", "Normal", "background")]
    apply_logging_flags(flagged := read_config(None), typed, "JSON")
    assert {(each.log_level, each.log_format) for each in (config, flagged)} == {(level, "json")}


@pytest.mark.parametrize(
    ("typed", "origin", "host"),
    [
        ("https://app.test/", "https://app.test", "app.test"),
        (" HTTPS://App.Test:443 ", "https://app.test", "app.test"),
        ("http://app.test:443", "http://app.test:443", "app.test"),
        ("http://[0:0::1]:80/", "http://[::1]", "::1"),
        ("https://bücher.test", "https://xn--bcher-kva.test", "xn--bcher-kva.test"),
        ("app://Obsidian.md/", "app://Obsidian.md", "obsidian.md"),
        ("*", "*", "*"),
    ],
)
def test_origins_and_hosts_are_normalized_to_the_form_that_clients_send(typed, origin, host):
    hosts = [typed, typed.split("://")[-1], host]
    http = read_config({"http": {"cors_origins": [typed], "allowed_hosts": hosts}}).http
    assert (http.cors_origins, http.allowed_hosts) == ([origin], [host] * 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_queue = 1", r"It belongs in \[limits\]"),
        ("[limits]\nthreads = 1", "It belongs above every table"),
        ("[pool]\nttl = 1", "Did you mean `ttl_seconds`"),
        ("[[models]]\noverrides.temprature = 1", "Did you mean `temperature`"),
        ("[limits]\nmax_queu = 1", "no setting `max_queu`.*Did you mean `max_queue`"),
        ("[limits]\nmax_n = 0", r">= 1.*limits\.max_n"),
        ("log_level = 'loud'", "Choose from TRACE, DEBUG, INFO"),
        ("http.cors_origins = ['app.test']", "needs a scheme, as in https://app.test"),
        ("http.cors_origins = ['https://app.test/chat']", "no path.*give https://app.test"),
        ("http.cors_origins = ['https://*.app.test']", "list each name"),
        ("http.cors_origins = ['https://app.test:port']", "Port"),
        ("http.allowed_hosts = ['a.test, b.test']", "exactly one host name"),
        ("http.keys = [{name = 'a', key = ' '}]", "key is empty"),
        ("version = 2", "has version 2"),
        ("threads = ", "not valid TOML"),
        ("[[models]]\nmodel_id = 'a'\nmodel = 'b'\n" * 2, "given twice"),
    ],
)
def test_a_bad_config_names_its_file_and_the_cause(tmp_path, text, cause):
    (path := tmp_path / "stoker.toml").write_text(text)
    with pytest.raises(stoker.ConfigError, match=f"stoker.toml.*{cause}"):
        stoker.spawn(config=path)


def test_serve_keeps_the_configs_models_loaded_through_a_kill(command, connect, models, tmp_path):
    (tmp_path / "é.gguf").symlink_to(models["dense"])
    (tmp_path / "stoker.toml").write_text(FORMAT_1.replace("key =", "# key ="))
    server, client = command("serve", "--config", tmp_path / "stoker.toml"), connect()
    chunks = take(stream := chat(client), 1)
    os.kill(client.status().pid, signal.SIGKILL)
    assert fold([*chunks, *stream]) == fold(chat(client, model="naïve"))
    client.unload("naïve")
    assert [each.model_id for each in client.status().models] == ["naïve"]

    before = client.status().counters.requests
    assert command("run", "naïve", "Hello", "--max-tokens", 1).wait(20) == 0
    assert client.status().counters.requests == before + 1
    server.terminate()
    assert server.wait(20) == 0
