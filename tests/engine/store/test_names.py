"""Which of a repository's files a name or a URL selects."""

import json
from pathlib import Path

import pytest

import stoker
from stoker_engine.store.filenames import choose_gguf, find_repository_projector
from stoker_protocol.model_names import RepoName
from tests.engine.store.test_downloads import fake_hub, hub  # noqa: F401
from tests.fake_hub import COMMIT

URL = "https://huggingface.co/acme/tiny"


def gguf_names(stems):
    return [f"{stem}.gguf" for stem in stems.split()]


@pytest.mark.parametrize(
    ("stems", "quant", "expected"),
    [
        ("eagle3-m-Q8_0 m-MXFP4", None, "m-MXFP4"),
        ("mtp-Q8_0 dflash-Q4_0 dspark-Q4_K_M model-Q8_0", None, "model-Q8_0"),
        ("imatrix_unsloth m-Q2_K", None, "m-Q2_K"),
        ("m-Q8_0-imatrix m.imatrix", None, "m-Q8_0-imatrix"),
        ("m-BF16 m-UD-IQ1_S m-UD-Q4_K_XL m-UD-Q8_K_XL", None, "m-UD-Q4_K_XL"),
        ("m-F16 m-MXFP4_MOE", None, "m-MXFP4_MOE"),
        ("m-BF16 m-IQ1_S m-Q3_K_M", None, "m-Q3_K_M"),
        ("m-MTP-Q8_0", None, "m-MTP-Q8_0"),
        ("m-UD-Q4_K_M m-Q8_0", None, "m-UD-Q4_K_M"),
        ("m-UD-Q4_K_M m-Q8_0", "q4_k_m", "m-UD-Q4_K_M"),
        ("m-UD-Q4_K_M model-long-Q4_K_M", "Q4_K_M", "model-long-Q4_K_M"),
        ("m-UD-Q4_K_M m-Q4_K_M", "UD-Q4_K_M", "m-UD-Q4_K_M"),
        ("m-BF16 model-F16", "F16", "model-F16"),
        ("m-2b-Q8_0 m-9b-Q8_0", "9B", "m-9b-Q8_0"),
    ],
)
def test_a_name_selects_a_model_and_never_a_draft_head(stems, quant, expected):
    _, files = choose_gguf(RepoName("acme/tiny", "main", quant), gguf_names(stems))
    assert files == gguf_names(expected)


def test_a_tag_matches_only_whole_words():
    for quant in ("F16", "Q4_K", "Q8_0"):
        with pytest.raises(stoker.ModelNotFoundError, match=r"It has: BF16, Q4_K_M$"):
            choose_gguf(RepoName("a/b", "main", quant), gguf_names("m-BF16 m-Q4_K_M mtp-m-Q8_0"))


def test_a_repository_with_only_a_draft_head_is_imported_or_refused():
    name, files = RepoName("a/b", "main", None), ["eagle3-m-Q8_0.gguf"]
    assert choose_gguf(name, [*files, "model.safetensors"]) is None
    with pytest.raises(stoker.ModelNotFoundError, match=r"no model, only.*eagle3-m-Q8_0"):
        choose_gguf(name, files)


def test_a_draft_head_does_not_hide_the_only_models_projector():
    files = gguf_names("eye-Q8_0 mtp-eye-Q8_0 imatrix mmproj-siglip-F16")
    assert find_repository_projector(files[0], files) == files[-1]


@pytest.mark.parametrize(
    ("url", "revision", "file"),
    [
        (f"{URL}/blob/main/a.gguf", "main", "a.gguf"),
        (f"{URL}/resolve/v1.0/Q8/a%20b.gguf?download=true", "v1.0", "Q8/a b.gguf"),
        (f"{URL}/blob/refs%2Fpr%2F3/a.gguf", "refs/pr/3", "a.gguf"),
        ("hf.co/acme/tiny/resolve/refs/pr/3/a.gguf", "refs/pr/3", "a.gguf"),
        (f"{URL}?show_file_info=a.gguf", "main", "a.gguf"),
        (f"{URL}/", "main", None),
        (f"{URL}/tree/v2#usage", "v2", None),
        (f"{URL}/blob/v2/model-00001-of-00002.safetensors", "v2", None),
    ],
)
def test_a_url_is_parsed_and_printed_again(url, revision, file):
    name = RepoName.parse(url)
    assert name == RepoName("acme/tiny", revision, None, file) == RepoName.parse(str(name))


def test_a_dynamic_quant_is_stored_under_each_of_its_names(fake_hub, spawn):  # noqa: F811
    files = fake_hub.repos["acme/tiny"]
    files["tiny-UD-Q4_K_M.gguf"] = files.pop("tiny-Q4_K_M.gguf")
    files["mtp-Q4_K_M.gguf"] = b"GGUF"
    assert spawn(None).models.pull("acme/tiny").id == "acme/tiny:UD-Q4_K_M"
    offline = spawn("acme/tiny:q4_k_m", offline=True)
    for name in ("acme/tiny:UD-Q4_K_M", f"{URL}/blob/main/tiny-UD-Q4_K_M.gguf"):
        assert offline.reload(name).stored_id == "acme/tiny:UD-Q4_K_M"
    assert fake_hub.downloads == [("tiny-UD-Q4_K_M.gguf", 0)]
    offline.unload("acme/tiny")
    assert offline.status().models == []


def test_a_url_selects_its_file_even_if_another_has_its_label(fake_hub, spawn, models):  # noqa: F811
    fake_hub.repos["acme/tiny"]["old/tiny b-Q8_0.gguf"] = Path(models["dense"]).read_bytes()
    client, shadowed = spawn(None), f"{URL}/blob/main/old/tiny%20b-Q8_0.gguf"
    first = client.reload(f"{URL}/resolve/main/tiny-Q8_0.gguf?download=true")
    assert first.digest == client.reload(models["hybrid"]).digest
    assert client.reload(shadowed).digest == client.reload(models["dense"]).digest
    offline = spawn(None, offline=True)
    assert [each.id for each in offline.models.list()] == ["acme/tiny:Q8_0", shadowed]
    assert offline.reload("acme/tiny:Q8_0").digest == first.digest
    for name in (shadowed, f"{URL}/blob/main/tiny-Q8_0.gguf"):
        offline.models.delete(name)
    assert offline.models.list() == []


def test_a_url_that_is_not_a_models_is_refused_with_the_cause(fake_hub, spawn):  # noqa: F811
    fake_hub.repos["acme/tiny"]["mmproj-F16.gguf"] = b"GGUF"
    client = spawn(None)
    for url, cause in (
        (f"{URL}/blob/main/absent.gguf", r"no file absent\.gguf.*tiny-Q8_0\.gguf"),
        (f"{URL}/blob/main/mmproj-F16.gguf", "projector, not a model"),
        (f"{URL}/blob/main/README.md", r"URL of a \.gguf file"),
        (f"{fake_hub.url}/tiny.gguf", r"URL of a \.gguf file on Hugging Face"),
    ):
        with pytest.raises(stoker.StokerError, match=cause):
            client.reload(url)
    assert fake_hub.downloads == []


def test_a_stored_name_keeps_a_file_that_it_would_no_longer_select(fake_hub, spawn, home, models):  # noqa: F811
    repo = home / "models/hub/acme/tiny"
    (repo / COMMIT).mkdir(parents=True)
    (kept := repo / COMMIT / "mtp-Q4_K_M.gguf").write_bytes(Path(models["hybrid"]).read_bytes())
    reference = {"version": 1, "id": "acme/tiny:Q4_K_M", "commit": COMMIT, "files": [kept.name]}
    for name in ("main@.json", "main@Q4_K_M.json"):
        (repo / name).write_text(json.dumps(reference))
    client, url = spawn(None), f"{URL}/blob/main/tiny-Q4_K_M.gguf"
    assert client.models.pull(url).id == url
    for name in ("acme/tiny", "acme/tiny:Q4_K_M"):
        assert client.models.pull(name).path == str(kept)
