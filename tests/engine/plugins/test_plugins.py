"""Plugin handlers, logit processors and engines in a real worker."""

import string

import pytest

import stoker
from stoker.config import keys
from tests import sample_plugin
from tests.kit import ENDLESS, chat, fold, is_idle, kill, refusal, take


@pytest.fixture
def plugin_client(spawn, models):
    client = spawn(plugins=["tests.sample_plugin"])
    entries = [{"model_id": name} for name in ("letters", "faulty")]
    settings = {"embedder": models["embedder"]}
    entries += [
        {"model_id": e, "engine": e, "settings": settings} for e in ("count", "broken", "no")
    ]
    client.set_app_config({"model_list": [each | {"model": models["dense"]} for each in entries]})
    return client


def test_handlers_answer_and_each_fault_fails_only_its_request(plugin_client, open_wire):
    other_stream, pid = chat(plugin_client, **ENDLESS), plugin_client.status().pid
    assert plugin_client.custom_request("later", {"a": 1}) == [{"a": 1}]
    request = {"requestName": "echo", "requestMessage": "é"}
    assert open_wire(plugin_client.endpoint).call("customRequest", request) == "é"
    for name, cause in {
        "exit": "Exit",
        "odd": "be sent",
        "cancelled": "Cancel",
        "empty": "Stop",
    }.items():
        with pytest.raises(stoker.PluginError, match=cause):
            plugin_client.custom_request(name)
    for name, cause in {"faulty": "Faulty raised KeyError", "broken": "missing"}.items():
        with pytest.raises(stoker.PluginError, match=cause):
            fold(chat(plugin_client, model=name))
    with pytest.raises(stoker.InvalidRequestError, match="There are: echo"):
        plugin_client.custom_request("os.system")
    with pytest.raises(stoker.InvalidRequestError, match="There are: caption"):
        plugin_client.reload("no")
    assert take(other_stream, 300)
    assert plugin_client.status().pid == pid


def test_a_custom_request_is_never_sent_twice(plugin_client, tmp_path):
    with pytest.raises(stoker.WorkerUnavailableError, match="may have run"):
        plugin_client.custom_request("die", tmp_path / "log")
    assert plugin_client.custom_request("echo", 1) == 1
    assert (tmp_path / "log").read_text() == "ran\n"


def test_each_choice_has_a_processor_whose_state_survives_a_crash(plugin_client):
    stream = chat(plugin_client, model="letters", n=2, max_tokens=520)
    chunks = take(stream, 7)
    kill(plugin_client)
    assert set(fold([*chunks, *stream]).texts.values()) == {string.ascii_lowercase * 20}


def test_the_raw_sequence_keeps_its_processor_until_a_reset(plugin_client):
    def sample():
        return chr(plugin_client.forward_tokens_and_sample([1], model="letters"))

    assert [sample(), sample(), plugin_client.reset_chat(), sample()] == ["a", "b", None, "a"]


def test_an_engine_calls_other_models_and_rewrites_the_request(plugin_client):
    answer = fold(chat(plugin_client, model="count", max_tokens=2))
    assert answer.usage[0] == 24 - len("Hello")
    assert plugin_client.custom_request("seen") == [[64, "abc"]]
    assert is_idle(plugin_client)


def test_a_plugin_can_be_a_file_and_a_missing_one_stops_the_start(spawn):
    assert spawn(None, plugins=[sample_plugin.__file__]).custom_request("echo", 2) == 2
    assert "No module named 'absent'" in refusal("worker", "--plugin", "absent")


def test_a_plugin_with_the_name_of_another_module_is_refused(tmp_path):
    (tmp_path / "trace.py").write_text("def register(plugins): ...")
    assert "name of another module" in refusal("worker", "--plugin", str(tmp_path / "trace.py"))
    (twin := tmp_path / "sample_plugin.py").write_text("def register(plugins): ...")
    flags = ("--plugin", sample_plugin.__file__, "--plugin", str(twin))
    assert f"{twin} has the name of another module" in refusal("worker", *flags)


def test_an_alias_keeps_the_operators_processor_and_engine(
    command, connect, models, tmp_path, port
):
    (server, secret), (allowed, key) = (keys.generate(tmp_path / n) for n in ("server", "client"))
    entries = {"letters": "", "guarded": 'engine = "broken"'}
    (config := tmp_path / "stoker.toml").write_text(
        "".join(
            f'[[models]]\nmodel_id = "{n}"\nmodel = "{models["dense"]}"\n{more}\n'
            for n, more in entries.items()
        )
    )
    flags = ["--bind", endpoint := f"tcp://127.0.0.1:{port}", "--key", secret, "--allow", allowed]
    command("worker", "--config", config, "--plugin", sample_plugin.__file__, *flags)
    client = connect(endpoint, key=key, server_key=server)
    own = [
        {"model_id": "a", "model": "letters"},
        {"model_id": "b", "model": "guarded", "engine": "caption"},
    ]
    client.set_app_config({"model_list": own})
    assert fold(chat(client, model="a", max_tokens=3)).texts == {0: "abc"}
    with pytest.raises(stoker.AccessDeniedError, match="engine"):
        fold(chat(client, model="b"))
    with pytest.raises(stoker.InvalidRequestError, match="only chats"):
        client.completions.create(model="guarded", prompt="a")
    with pytest.raises(stoker.AccessDeniedError, match="delete"):
        client.models.delete("letters")
