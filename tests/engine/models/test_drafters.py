"""Draft models and MTP heads: loading them, and drafting with them in a real worker."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import stoker
from stoker_engine.backend.context import BatchEntry, LlamaContext
from stoker_engine.backend.fitting import ContextShape, Placement
from stoker_engine.backend.mtp import MtpContext, MtpEntry
from stoker_engine.backend.native_log import start_backend
from stoker_engine.backend.weights import Weights
from stoker_engine.models.mtp_drafter import MtpDrafter
from stoker_engine.scheduling.prefix_cache import Slot
from stoker_engine.scheduling.sequence import Sequence
from stoker_protocol.options import ChatOptions
from tests import tiny_models
from tests.engine.prompt.test_vision import picture, with_images
from tests.kit import STOKER, chat, fold, kill, say, take

# Sampled text does not repeat, so suffix matching has nothing to propose for it.
SAMPLED = {"seed": 7, "temperature": 1, "top_p": 1, "min_p": 0, "ignore_eos": True}
QUESTION = say("A question that is too long for the drafter to read in its first pass.")


@pytest.fixture
def slow_worker(faults, spawn):
    """A worker whose models are slow enough, beside their drafters, for drafts to pay."""
    faults(seconds_per_step=0.006)
    return spawn(None)


def answer(client, **keywords):
    return fold(chat(client, QUESTION, **SAMPLED | {"max_tokens": 80} | keywords))


@pytest.mark.parametrize("kind", [*tiny_models.KINDS, "mtp"])
def test_sampled_drafts_are_accepted_and_change_no_token_even_across_a_crash(
    client, slow_worker, drafted_models, kind
):
    model, draft = drafted_models[kind]
    client.reload(model, mtp=False)
    expected = [answer(client, seed=seed) for seed in range(3)]
    slow_worker.reload(model, draft_model=draft)
    assert answer(slow_worker, seed=0) == expected[0]
    assert slow_worker.status().counters.accepted_tokens > 20

    chunks = take(stream := chat(slow_worker, QUESTION, **SAMPLED, max_tokens=600), 20)
    kill(slow_worker)
    assert fold([*chunks, *stream]) == answer(client, max_tokens=600)
    assert slow_worker.status().counters.accepted_tokens
    with ThreadPoolExecutor() as pool:
        assert [*pool.map(lambda seed: answer(slow_worker, seed=seed), range(3))] == expected


def test_a_draft_model_may_pad_its_vocabulary_and_is_not_shown_images(
    client, slow_worker, models, tmp_path
):
    messages = with_images(picture())
    client.reload(models["vision"])
    expected = fold(chat(client, messages, **SAMPLED, max_tokens=60))
    for words in ((), ("a1", "b2", "c3", "d4")):  # It has fewer tokens than the model, and more.
        tokens = tiny_models.VISION_TOKENS | {"words": ("\n\n", *words)} if words else {}
        draft = tiny_models.write(tmp_path / f"draft{len(words)}.gguf", **tokens)
        before = slow_worker.status().counters.drafted_tokens
        slow_worker.reload(models["vision"], draft_model=draft)
        assert fold(chat(slow_worker, messages, **SAMPLED, max_tokens=60)) == expected
        assert slow_worker.status().counters.drafted_tokens > before


def test_a_broken_draft_model_fails_no_answer(client, slow_worker, models, tmp_path):
    draft = tiny_models.write(tmp_path / "draft.gguf", edit=lambda _, values: values * np.nan)
    slow_worker.reload(models["dense"], draft_model=draft)
    assert answer(slow_worker) == answer(client)


def test_a_draft_model_is_counted_shared_and_replaced(spawn, connect, drafted_models, tmp_path):
    model, original = drafted_models["dense"]
    draft, owner = shutil.copy(original, tmp_path / "draft.gguf"), spawn(None)
    owner.set_app_config(
        {"model_list": [{"model_id": "id", "model": model, "overrides": {"draft_model": draft}}]}
    )
    planned = owner.models.retrieve("id").plan
    plain, drafted = owner.reload(model), owner.reload("id")
    assert (drafted.plan, drafted.draft_model) == (planned, str(draft))
    assert drafted.plan.draft_bytes == pytest.approx(os.path.getsize(draft), rel=0.02)
    assert drafted.memory_bytes == pytest.approx(2 * plain.memory_bytes, rel=0.01)
    assert drafted.digest == plain.digest
    assert connect(owner.endpoint).reload(model).draft_model == str(draft)

    os.replace(tiny_models.write(tmp_path / "new.gguf", layers=1), draft)
    assert owner.reload("id").plan.draft_bytes < planned.draft_bytes
    status = owner.status()
    assert (len(status.models), status.counters.loads) == (1, 3)


def test_a_drafter_that_cannot_work_is_refused_with_its_cause(client, models, tmp_path):
    words = [f"w{number}" for number in range(300)]
    larger = tiny_models.write(tmp_path / "larger.gguf", words=words)
    reordered = tiny_models.write(tmp_path / "reordered.gguf", words=words[::-1])
    head = tiny_models.write(tmp_path / "head.gguf", layers=0)
    for options, cause in [
        ({"draft_model": models["dense"]}, "it has 259 tokens, and the model has 559"),
        ({"draft_model": reordered}, "its token 409 is 'w149', and the model's is 'w150'"),
        ({"draft_model": head}, "not a whole language model"),
        ({"draft_model": __file__}, "Cannot use the draft model .* not a GGUF file"),
        ({"mtp": True}, "has no MTP head"),
        ({"mtp": True, "draft_model": larger}, "not both"),
    ]:
        with pytest.raises(stoker.ModelLoadError, match=cause):
            client.reload(larger, **options)
    with pytest.raises(stoker.ModelNotFoundError, match="Cannot use the draft model"):
        client.reload(larger, draft_model="absent.gguf")


def test_the_command_line_finds_a_draft_model_and_checks_a_config(drafted_models, tmp_path):
    model, draft = map(Path, drafted_models["dense"])
    run = [*STOKER, "run", model, "Hi", "--max-tokens", "4", "-o", f"draft_model={draft.name}"]
    subprocess.run(run, cwd=draft.parent, stdin=subprocess.DEVNULL, check=True)
    tiny_models.write_embedder(tmp_path / "other.gguf")
    entry = f'model_id = "a"\nmodel = "{model}"\noverrides.draft_model = "other.gguf"'
    (config := tmp_path / "stoker.toml").write_text(f"[[models]]\n{entry}")
    check = [*STOKER, "serve", "--check", "--config", config]
    assert "another vocabulary" in subprocess.run(check, capture_output=True, text=True).stderr


@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
def test_an_mtp_head_is_loaded_and_counted_unless_it_is_refused(client, tmp_path, architecture):
    model = tiny_models.write_with_mtp_head(tmp_path / "model.gguf", architecture)
    with_head, without = client.reload(model).plan, client.reload(model, mtp=False).plan
    assert (with_head.mtp, without.mtp, without.draft_bytes) == (True, False, 0)
    [used], [used_without] = with_head.devices, without.devices
    assert used.weight_bytes == used_without.weight_bytes + with_head.draft_bytes
    assert used.weight_bytes == pytest.approx(os.path.getsize(model), rel=0.02)
    assert used.context_bytes > used_without.context_bytes


def test_the_head_reads_each_token_with_the_state_before_it(cleanup, drafted_models):
    """The model's batches overlap and hold rejected tokens, as they do after a rollback."""
    start_backend()
    weights = Weights([Path(drafted_models["mtp"][0])], ChatOptions(), Placement(), load_mtp=True)
    cleanup.enter_context(closing(weights))
    target, head, reference = (
        cleanup.enter_context(closing(kind(weights, ContextShape(1024, 4, 512), 1)))
        for kind in (LlamaContext, MtpContext, MtpContext)
    )
    tokens, states = [*np.random.default_rng(0).bytes(311)], []
    target.output_hidden_states(lambda _, rows: states.extend(rows.copy()))
    target.decode([BatchEntry(3, 0, tokens, 1)])

    drafter, sequence = MtpDrafter(head, target), Sequence(tokens[:301], "a", slot=Slot(0, ""))
    sequence.slot.tokens, sequence.slot.position = tokens[:300], 300
    target.decode([BatchEntry(0, 0, tokens[:300], 1), BatchEntry(1, 0, [1, 2, 3], 1)])
    assert drafter.backlog(sequence) == 256
    drafter.read(sequence, 250)
    for end in (304, 309):
        drafter.begin([sequence])
        drafter.extend({sequence: 9})
        drafter.settle()
        target.copy(0, 2, None)
        target.decode([BatchEntry(0, 300, [*tokens[300:end], 9, 9], 1)])
        target.truncate(0, 0)
        target.copy(2, 0, None)
        target.truncate(2, 0)
        sequence.tokens = tokens[: end + 1]
    [(logits, state)] = reference.decode([MtpEntry(0, 0, tokens[45:310], states[44:309])])
    assert drafter.begin([sequence])[sequence] == pytest.approx(logits, abs=1e-3)
    [(logits, _)] = reference.decode([MtpEntry(0, 265, [9], [state])])
    assert drafter.extend({sequence: 9})[sequence] == pytest.approx(logits, abs=1e-3)
