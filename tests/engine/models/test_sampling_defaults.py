"""The sampling options of a request that sets none: the model file's, or else Stoker's."""

import math

import msgspec
import pytest

import stoker
from stoker_engine.models.sampling_defaults import read_sampling_defaults
from tests import tiny_models
from tests.cli_kit import document, output
from tests.kit import HELLO, chat, fold, take

FIXED = {"seed": 1, "max_tokens": 150, "ignore_eos": True}
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
NEUTRAL |= {"frequency_penalty": 0, "presence_penalty": 0}
FALLBACK = NEUTRAL | {"top_k": 40, "top_p": 0.95, "min_p": 0.05}
IN_FILE = {"temp": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "penalty_repeat": 1.3}
MAKERS = NEUTRAL | {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1}
MAKERS |= {"repetition_penalty": 1.3}


@pytest.fixture
def write(tmp_path):
    return lambda sampling: tiny_models.write(tmp_path / "model.gguf", sampling=sampling)


def answer(client, **keywords):
    return fold(chat(client, **FIXED | keywords)).tokens[0]


def reported(info):
    return msgspec.to_builtins(info.sampling)


@pytest.mark.parametrize(("in_file", "expected"), [({}, FALLBACK), (IN_FILE, MAKERS)])
def test_the_reported_defaults_apply_and_a_request_can_turn_them_off(
    client, models, write, in_file, expected
):
    info = client.reload(write(in_file))
    assert (reported(info), info.warnings) == (expected, [])
    same_weights = models["dense"]
    assert answer(client) == answer(client, model=same_weights, **expected)
    assert answer(client, **NEUTRAL) == answer(client, model=same_weights) != answer(client)


def test_a_request_beats_reload_which_beats_the_catalogue_and_then_the_file(
    client, connect, endpoint, write
):
    model, overrides = write(IN_FILE), {"temperature": 2, "top_k": 5, "min_p": 0}
    client.set_app_config(
        {"model_list": [{"model_id": "a", "model": model, "overrides": overrides}]}
    )
    expected = MAKERS | overrides | {"temperature": 3, "top_k": 9}
    assert reported(client.reload("a", temperature=3, top_k=9)) == expected
    assert answer(client, top_k=30) == answer(client, model=model, **expected | {"top_k": 30})
    assert reported(connect(endpoint).reload(model)) == MAKERS
    assert reported(client.models.retrieve(model).loaded) == MAKERS


@pytest.mark.parametrize(
    ("metadata", "expected", "unused"),
    [
        ({"temp": "0.7"}, FALLBACK | {"temperature": 0.7}, []),
        ({"top_p": "0.9"}, NEUTRAL | {"top_p": 0.9}, []),
        ({"top_k": "-1"}, NEUTRAL, []),
        ({"top_k": "20.000000"}, NEUTRAL | {"top_k": 20}, []),
        ({"top_k": "2.5", "top_p": "0", "min_p": "x"}, FALLBACK, ["min_p", "top_k", "top_p"]),
        (
            {"temp": "inf", "top_k": "nan", "top_p": "0.5"},
            NEUTRAL | {"top_p": 0.5},
            ["temp", "top_k"],
        ),
        ({"mirostat": "0", "mirostat_tau": "5", "xtc_probability": "0.000000"}, FALLBACK, []),
        ({"xtc_probability": "0.5", "xtc_threshold": "0.1"}, FALLBACK, ["xtc_probability"]),
        ({"sequence": "top_k;temp", "newer": "1"}, FALLBACK, ["newer", "sequence"]),
        ({"penalty_repeat": "1.5", "penalty_last_n": "0"}, FALLBACK, []),
        ({"penalty_repeat": "1", "penalty_last_n": "64"}, FALLBACK, []),
        (
            {"penalty_repeat": "1.5", "penalty_last_n": "64"},
            FALLBACK | {"repetition_penalty": 1.5},
            ["penalty_last_n"],
        ),
    ],
)
def test_each_value_in_a_file_is_used_or_named_in_a_warning(metadata, expected, unused):
    options, warnings = read_sampling_defaults(metadata)
    assert msgspec.to_builtins(options) == expected
    assert [each.split("'")[2].removeprefix("general.sampling.") for each in warnings] == unused


def test_a_model_with_unusable_values_loads_with_warnings(client, write):
    info = client.reload(write({"mirostat": 2, "temp": math.nan, "top_k": 7, "top_p": "high"}))
    assert reported(info) == NEUTRAL | {"top_k": 7}
    mirostat, temperature, top_p = info.warnings
    assert ("no Mirostat" in mirostat, "'nan'" in temperature, "'high'" in top_p) == (True,) * 3
    assert len(answer(client)) == 150


def test_logprobs_are_the_models_own_whatever_the_defaults(client, models, write):
    def alternatives(model):
        request = {"messages": HELLO, "max_tokens": 1, "logprobs": True, "top_logprobs": 20}
        [choice] = client.chat.completions.create(model=model, **request).choices
        return {tuple(e.bytes): e.logprob for e in choice.logprobs.content[0].top_logprobs}

    truncated = alternatives(write(IN_FILE | {"top_k": 2}))
    assert truncated == pytest.approx(alternatives(models["dense"]), abs=1e-4)


def test_an_answer_keeps_its_values_on_a_worker_with_other_defaults(spawn, write):
    model = write(IN_FILE)
    first, second = (
        spawn(None, {"models": [{"model_id": "a", "model": model, "overrides": overrides}]})
        for overrides in ({"temperature": 2}, {"temperature": 0, "frequency_penalty": 1})
    )
    first.keep_alive()  # Otherwise the client could start on the second worker.
    with stoker.connect([first.endpoint, second.endpoint]) as client:
        long = {"model": "a", "max_tokens": 900}
        expected = answer(client, **long)
        chunks = take(stream := chat(client, **FIXED | long), 5)
        first.close()
        assert fold([*chunks, *stream]).tokens[0] == expected != answer(client, **long)
    assert second.status().counters.requests == 2


def test_the_cli_shows_a_loaded_models_defaults(client, endpoint, write, monkeypatch):
    monkeypatch.setenv("STOKER_ENDPOINT", endpoint)
    client.reload(model := write(IN_FILE))
    line = "temperature 0.6, top_p 0.9, top_k 20, min_p 0.1, repetition_penalty 1.3\n"
    assert line in output("show", model)
    assert document("show", model)["loaded"]["sampling"] == MAKERS
