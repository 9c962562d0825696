"""The model store, used directly against a fake hub: fetching, deleting and crash safety."""

import base64
import hashlib
import os
import random
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from stoker import (
    AbortedError,
    DownloadError,
    InvalidRequestError,
    ModelLoadError,
    ModelNotFoundError,
)
from stoker_engine.store import integrity
from stoker_engine.store.store import Store
from tests.engine.store.test_importer import write_checkpoint
from tests.fake_hub import COMMIT, FakeHub


def gguf(seed, size=1000):
    """Random bytes that pass for a GGUF file, since the store checks only the magic number."""
    return b"GGUF" + random.Random(seed).randbytes(size - 4)


Q4, Q8, PROJECTOR = gguf(4, 400_000), gguf(8, 800_000), gguf(16)

FETCH_SCRIPT = """
import resource, sys
from pathlib import Path
from stoker_engine.store.store import Store

home, name, pause_at, limit = sys.argv[1:]
if limit:
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), int(limit)))

def report(stage, done, total):
    global pause_at
    if stage == pause_at and (stage == "queue" or done > total / 2):
        pause_at = print("paused", flush=True)
        input()

try:
    print(Store(Path(home), offline=False).fetch(name, report).digest)
except Exception as error:
    print(repr(error))
"""


@pytest.fixture
def hub(monkeypatch):
    with closing(FakeHub()) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        # huggingface_hub read the variable when this process imported it.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        server.repos["Acme/Tiny"] = server.repos["acme/tiny"] = {
            "tiny-Q4_K_M.gguf": Q4,
            "tiny-Q8_0.gguf": Q8,
            "mmproj-BF16.gguf": gguf(1),
            "mmproj-F16.gguf": PROJECTOR,
            "mmproj-F32.gguf": gguf(2),
        }
        yield server


@pytest.fixture
def store(home, hub):
    return Store(home, offline=False)


@pytest.fixture
def offline(home):
    return Store(home, offline=True)


@pytest.fixture
def checkpoint(tmp_path, hub):
    """A checkpoint folder, which the hub also serves as acme/raw."""
    (folder := tmp_path / "checkpoint").mkdir()
    write_checkpoint(folder)
    hub.repos["acme/raw"] = {each.name: each.read_bytes() for each in folder.iterdir()}
    return folder


@pytest.fixture
def start_fetch(home, hub, cleanup):
    """Fetches in another process. With `pause_at`, returns once it has paused in that stage."""

    def start(name, pause_at="", limit=""):
        command = [sys.executable, "-B", "-c", FETCH_SCRIPT, home, name, pause_at, str(limit)]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        if pause_at:
            assert process.stdout.readline() == "paused\n"
        return process

    return start


def no_progress(*_):
    pass


def cancel_midway(store, name):
    def report(stage, done, total):
        if done > total / 2:
            raise AbortedError("Cancelled")

    with pytest.raises(AbortedError):
        store.fetch(name, report)


def files_in(home, pattern="*"):
    found = (home / "models").rglob(pattern)
    return sorted(each.name for each in found if each.is_file() and each.name != "lock")


def ids(store):
    return [model.id for model in store.list_models() if model.stored]


def sha256(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def sri(algorithm, data):
    return f"{algorithm}-{base64.b64encode(hashlib.new(algorithm, data).digest()).decode()}"


def test_a_model_is_described_without_fetching_or_writing(store, hub, home):
    model, size = store.describe("hf.co/Acme/Tiny"), len(Q4 + PROJECTOR)
    assert (model.id, model.stored, model.vision) == ("Acme/Tiny:Q4_K_M", False, True)
    assert (model.size, model.download_size, model.path) == (size, size, None)
    assert (hub.downloads, list(home.iterdir())) == ([], [])


def test_a_checkpoints_size_is_estimated_without_its_weights(store, hub, checkpoint):
    remote, local = store.describe("acme/raw"), store.describe(str(checkpoint))
    assert hub.downloads == [("config.json", 0)]
    assert (remote.stored, local.stored, local.download_size) == (False, False, 0)
    whole = sum(map(len, hub.repos["acme/raw"].values()))
    assert remote.download_size == pytest.approx(whole, rel=0.01)
    real = store.fetch("acme/raw", no_progress).paths[0].stat().st_size
    assert remote.size == local.size == pytest.approx(real, rel=0.2)
    assert store.describe("acme/raw").size == real
    with pytest.raises(ModelNotFoundError, match="Q9"):
        store.describe("acme/raw:Q9")


def test_a_stored_model_needs_no_hub(store, offline, hub):
    files = store.fetch("acme/tiny:q4_k_m", no_progress)
    assert [path.read_bytes() for path in (*files.paths, files.projector)] == [Q4, PROJECTOR]
    hub.close()
    for each in (store, offline):
        assert each.fetch("acme/tiny", no_progress, sha256(Q4)) == files
        model = each.describe("acme/tiny")
        assert (model.stored, model.download_size, model.size) == (True, 0, len(Q4 + PROJECTOR))
        modified = int(max(path.stat().st_mtime for path in files.all_paths))
        assert (model.path, model.modified) == (str(files.paths[0]), modified)
    with pytest.raises(ModelNotFoundError, match="offline"):
        offline.describe("acme/tiny:Q8_0")


def test_each_model_is_listed_once_under_an_id_that_resolves_to_it(
    store, offline, hub, checkpoint, home
):
    hub.revisions |= {"same": COMMIT, "old": "01" * 20}
    for name in ("Acme/Tiny@same", "Acme/Tiny", "Acme/Tiny@old", "acme/raw", f"{checkpoint}:f16"):
        store.fetch(name, no_progress)
    expected = [f"{checkpoint}:F16", "acme/raw:Q8_0", "Acme/Tiny:Q4_K_M", "Acme/Tiny@old:Q4_K_M"]
    assert ids(offline) == expected
    for model in offline.list_models():
        assert offline.describe(model.id) == model
        assert str(offline.fetch(model.id, no_progress).paths[0]) == model.path
        offline.delete(model.id, no_progress)
    assert files_in(home) == []


def test_a_shared_projector_is_deleted_with_its_last_model(store, home):
    store.fetch("acme/tiny", no_progress, sha256(Q4))
    store.fetch("acme/tiny:Q8_0", no_progress)
    store.delete("acme/tiny:Q4_K_M", no_progress)
    assert files_in(home, "[mt]*") == ["main@Q8_0.json", "mmproj-F16.gguf", "tiny-Q8_0.gguf"]
    with pytest.raises(ModelNotFoundError, match=r"not in the store\. It has: acme/tiny:Q8_0"):
        store.delete("acme/tiny", no_progress)
    store.delete("acme/tiny:Q8_0", no_progress)
    assert files_in(home) == []


@pytest.mark.parametrize("name", ["acme/tiny", "acme/raw"])
def test_an_unfinished_download_can_be_deleted(store, offline, checkpoint, home, name):
    cancel_midway(store, name)
    [listed] = offline.list_models()
    on_disk = sum(each.stat().st_size for each in home.rglob(f"{COMMIT}/**/*") if each.is_file())
    assert (listed.stored, listed.path, listed.size) == (False, None, on_disk)
    assert listed.download_size == pytest.approx(store.describe(name).download_size, abs=1000)
    offline.delete(listed.id, no_progress)
    assert files_in(home) == []


def test_a_users_own_files_are_never_deleted(store, checkpoint, tmp_path):
    (user_file := tmp_path / "own.gguf").write_bytes(Q4)
    with pytest.raises(InvalidRequestError, match="only what it downloaded"):
        store.delete(str(user_file), no_progress)
    store.fetch(str(checkpoint), no_progress)
    store.delete(str(checkpoint), no_progress)
    with pytest.raises(ModelNotFoundError, match="no Q8_0 import"):
        store.delete(str(checkpoint), no_progress)
    assert (store.describe(str(user_file)).size, len(os.listdir(checkpoint))) == (len(Q4), 3)


def test_an_import_still_works_after_its_folder_is_removed(store, checkpoint, home):
    files = store.fetch(str(checkpoint), no_progress)
    shutil.rmtree(checkpoint)
    assert (ids(store), store.fetch(str(checkpoint), no_progress)) == ([str(checkpoint)], files)
    store.delete(str(checkpoint), no_progress)
    assert files_in(home) == []


def test_a_cancelled_download_resumes(store, hub, home):
    cancel_midway(store, "acme/tiny")
    received = next(home.rglob("*.gguf.partial")).stat().st_size
    assert (ids(store), files_in(home, "*.gguf")) == ([], [])
    assert store.describe("acme/tiny").download_size == len(Q4 + PROJECTOR) - received
    assert store.fetch("acme/tiny", no_progress).paths[0].read_bytes() == Q4
    assert hub.downloads[1] == ("tiny-Q4_K_M.gguf", received)


def test_a_newer_commit_replaces_an_unfinished_download(store, hub, home):
    cancel_midway(store, "acme/tiny")
    hub.revisions["main"] = "02" * 20
    store.fetch("acme/tiny", no_progress)
    assert (files_in(home, "*.partial"), list(home.rglob(COMMIT))) == ([], [])


def test_a_model_is_not_stored_until_its_projector_is(store, offline):
    store.fetch("acme/tiny", no_progress).projector.unlink()
    assert ids(offline) == []
    assert store.describe("acme/tiny").download_size == len(PROJECTOR)
    assert store.fetch("acme/tiny", no_progress).projector.read_bytes() == PROJECTOR


def test_two_processes_that_pull_at_once_download_once(start_fetch, store, hub):
    processes = [start_fetch("acme/tiny", "download"), start_fetch("acme/tiny:Q4_K_M", "queue")]
    digests = {each.communicate("\n")[0].strip() for each in processes}
    assert digests == {store.fetch("acme/tiny", no_progress).digest}
    assert hub.downloads == [("tiny-Q4_K_M.gguf", 0), ("mmproj-F16.gguf", 0)]


def test_a_killed_download_releases_its_lock_and_resumes(start_fetch, store, hub, home):
    def cancel(*_):
        raise AbortedError("Cancelled")

    process = start_fetch("acme/tiny", "download")
    with pytest.raises(AbortedError):
        store.delete("acme/tiny", cancel)
    process.kill()
    process.wait()
    assert (ids(store), files_in(home, "*.gguf")) == ([], [])
    assert store.fetch("acme/tiny", no_progress).paths[0].read_bytes() == Q4
    assert hub.downloads[1][1] > 0


def test_a_killed_import_is_done_again(start_fetch, store, checkpoint, hub, home):
    process = start_fetch("acme/raw", "import")
    process.kill()
    process.wait()
    assert (ids(store), files_in(home, "*.gguf")) == ([], [])
    assert (
        store.fetch("acme/raw", no_progress).digest
        == store.fetch(str(checkpoint), no_progress).digest
    )
    assert hub.downloads.count(("model.safetensors", 0)) == 1
    assert files_in(home, "*.partial") == files_in(home, "*.safetensors") == []


def test_a_full_disk_leaves_no_file_that_looks_complete(start_fetch, store, checkpoint, hub, home):
    for name in ("acme/tiny", str(checkpoint)):
        assert start_fetch(name, limit=30_000).communicate()[0].startswith("DownloadError")
    assert (ids(store), files_in(home, "*.gguf")) == ([], [])
    assert store.fetch("acme/tiny", no_progress).paths[0].read_bytes() == Q4
    assert ("tiny-Q4_K_M.gguf", 30_000) in hub.downloads


def test_too_little_space_is_refused_before_weights_are_fetched(
    store, checkpoint, hub, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20_000))
    for name in ("acme/raw", str(checkpoint), "acme/tiny"):
        with pytest.raises(DownloadError, match=r"needs [\d.]+ MB.*has 0\.0 MB free") as refusal:
            store.fetch(name, no_progress)
    assert refusal.value.details == {"needed": len(Q4 + PROJECTOR), "free": 20_000}
    assert hub.downloads == [("config.json", 0)]


def test_every_file_is_synced_before_it_is_renamed(store, checkpoint, home, monkeypatch):
    synced, named, replace = set(), set(), Path.replace

    def identity(stat):
        return stat.st_ino, stat.st_size, stat.st_mtime_ns

    def rename(source, target):
        assert identity(source.stat()) in synced
        named.add(target.name)
        return replace(source, target)

    monkeypatch.setattr(os, "fsync", lambda file: synced.add(identity(os.fstat(file))))
    monkeypatch.setattr(Path, "replace", rename)
    for name in ("acme/tiny", "acme/raw", str(checkpoint)):
        store.fetch(name, no_progress)
    assert named >= set(files_in(home)) > {"tiny-Q4_K_M.gguf", "imported-Q8_0.gguf"}


@pytest.mark.parametrize(
    "format_hash",
    [sha256, lambda data: sri("sha256", data), lambda data: sri("sha384", data)],
    ids=["hex", "sri-256", "sri-384"],
)
def test_integrity_is_checked_for_new_and_stored_files(store, home, format_hash):
    def refused():
        with pytest.raises(DownloadError) as refusal:
            store.fetch("acme/tiny", no_progress, format_hash(Q8))
        return f"expected {format_hash(Q8)}, found {format_hash(Q4)}" in refusal.value.message

    assert refused()
    assert files_in(home, "*.gguf*") == []
    store.fetch("acme/tiny", no_progress, format_hash(Q4))
    assert refused()
    assert ids(store) == ["acme/tiny:Q4_K_M"]


def test_a_checked_file_is_read_again_only_when_it_changes(store, home, tmp_path, monkeypatch):
    reads, hash_file = [], integrity.hash_file
    monkeypatch.setattr(integrity, "hash_file", lambda *a: reads.append(a[0]) or hash_file(*a))
    (user_file := tmp_path / "own.gguf").write_bytes(Q4)
    for name in ("acme/tiny", str(user_file)) * 2:
        Store(home, offline=False).fetch(name, no_progress, hashlib.sha512(Q4).hexdigest().upper())
    assert [each for each in reads if each.suffix == ".gguf"] == [user_file]
    user_file.write_bytes(gguf(5, len(Q4)))
    os.utime(user_file, (1, 1))
    with pytest.raises(DownloadError, match="integrity"):
        store.fetch(str(user_file), no_progress, sri("sha512", Q4))


def edit_in_place(path, offset):
    """Change one byte, and keep the size and the mtime."""
    before = path.stat()
    with path.open("rb+") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_digest_covers_every_byte_and_does_not_depend_on_the_path(offline, tmp_path):
    (folder := tmp_path / "here").mkdir()
    names = ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf", "mmproj-a.gguf"]
    for name in names:
        (folder / name).write_bytes(gguf(name, 5_000_000))
    digests = [offline.fetch(str(folder / names[0]), no_progress).digest]
    for name in names:
        edit_in_place(folder / name, 2**20 + 7)
        digests.append(offline.fetch(str(folder / names[1]), no_progress).digest)
    assert len(set(digests)) == 4
    copy = shutil.copytree(folder, tmp_path / "there") / names[0]
    elsewhere = Store(tmp_path / "home", offline=True).fetch(str(copy), no_progress)
    hashes = b"".join(hashlib.sha256((folder / name).read_bytes()).digest() for name in names)
    assert elsewhere.digest == digests[-1] == hashlib.sha256(hashes).hexdigest()


def test_a_digest_from_version_0_1_0_still_matches_its_model(offline, tmp_path):
    (user_file := tmp_path / "own.gguf").write_bytes(Q4)
    old_digest = hashlib.sha256(len(Q4).to_bytes(8) + Q4).hexdigest()
    files = offline.fetch(str(user_file), no_progress)
    assert (files.has_digest(old_digest), files.has_digest(files.digest)) == (True, True)
    user_file.write_bytes(Q8)
    assert not offline.fetch(str(user_file), no_progress).has_digest(old_digest)


def test_a_long_hash_reports_progress_and_can_be_cancelled(offline, tmp_path):
    (user_file := tmp_path / "own.gguf").write_bytes(b"GGUF")
    os.truncate(user_file, 2**40)  # It is sparse, and would take minutes to read.
    reports = []

    def report(stage, done, total):
        reports.append((stage, total))
        if done:
            raise AbortedError("Cancelled")

    with pytest.raises(AbortedError):
        offline.fetch(str(user_file), report)
    assert reports[-1] == ("load", pytest.approx(2**40))


def test_a_checkpoints_integrity_is_that_of_its_weights(store, checkpoint):
    weights = (checkpoint / "model.safetensors").read_bytes()
    for name in ("acme/raw", str(checkpoint)) * 2:
        with pytest.raises(DownloadError, match=sha256(weights)):
            store.fetch(name, no_progress, sha256(b""))
        store.fetch(name, no_progress, sha256(weights))
    with pytest.raises(InvalidRequestError, match="must be a SHA-256"):
        store.fetch("acme/raw", no_progress, sri("sha512", weights))


@pytest.mark.parametrize(
    "value", ["", "abc", "md5:" + "0" * 32, "sha512:" + "0" * 64, "sha256-AAAA", "sha256-é"]
)
def test_a_malformed_integrity_is_refused(offline, value):
    with pytest.raises(InvalidRequestError, match="integrity must be"):
        offline.fetch("acme/tiny", no_progress, value)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ("mmproj-F16 mmproj-Eye-2B-Q8_0 dog", "mmproj-Eye-2B-Q8_0"),
        ("mmproj-eye-2b-f32 eye-2b.mmproj-f16 dog", "eye-2b.mmproj-f16"),
        ("mmproj-model-f16 Eye-2B-Q8_0", "mmproj-model-f16"),
        ("mmproj-BF16 mmproj-F16 mmproj-dog-F16", "mmproj-F16"),
        ("mmproj-Eye-F16", "mmproj-Eye-F16"),
        ("mmproj-Eye-F16 Eye-7B-Q8_0", None),
        ("mmproj-F16 dog-Q8_0", None),
        ("mmproj-Eye-7B-F16", None),
        ("mmproj-Eye-2B-VL-F16", None),
    ],
)
def test_only_a_projector_with_a_matching_name_is_attached(offline, tmp_path, others, expected):
    for name in ("Eye-2B-Q4_K_M", *others.split()):
        (tmp_path / f"{name}.gguf").write_bytes(gguf(name))
    files = offline.fetch(str(tmp_path / "Eye-2B-Q4_K_M.gguf"), no_progress)
    assert (files.projector and files.projector.stem) == expected


def test_a_projector_is_part_of_its_model_and_cannot_be_loaded_alone(store, checkpoint, home):
    for name in ("acme/raw", str(checkpoint)):
        plain = store.fetch(name, no_progress)
        (projector := plain.paths[0].with_name("mmproj-imported-Q8_0.gguf")).write_bytes(PROJECTOR)
        files = store.fetch(name, no_progress)
        assert (files.paths, files.projector) == (plain.paths, projector)
        assert files.digest != plain.digest
        assert store.describe(name).vision
        with pytest.raises(ModelLoadError, match="projector, not a model"):
            store.fetch(str(projector), no_progress)
        store.delete(name, no_progress)
    assert files_in(home) == []


def test_records_from_a_newer_stoker_are_not_deleted(store, checkpoint, home):
    for name in ("acme/tiny", "acme/tiny:Q8_0", str(checkpoint)):
        store.fetch(name, no_progress)
    for record in ("main@Q8_0.json", "source.json"):
        next(home.rglob(record)).write_text('{"version": 2, "files": {}}')
    before = files_in(home)
    for name in ("acme/tiny", str(checkpoint)):
        with pytest.raises(ModelLoadError, match="newer Stoker"):
            store.delete(name, no_progress)
    assert (ids(store), files_in(home)) == (["acme/tiny:Q4_K_M"], before)
