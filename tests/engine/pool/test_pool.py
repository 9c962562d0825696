"""The model pool itself, with real models and a real decode loop, and no socket."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import pytest

from stoker_engine.backend.native_log import start_backend
from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.models.loading import ModelLoader
from stoker_engine.pool.entry import ModelSpec
from stoker_engine.pool.pool import ModelPool
from stoker_engine.store.store import Store
from stoker_protocol.errors import InvalidRequestError, ModelLoadError
from stoker_protocol.options import ChatOptions
from stoker_protocol.settings import PoolSettings, WorkerSettings

pytestmark = pytest.mark.anyio


class PoolDriver:
    """Sends requests to a pool. Its models are copies of one file, named "a", "b" and "c"."""

    def __init__(self, folder, home, settings):
        self.folder = folder
        self.decode_loop = DecodeLoop(asyncio.get_running_loop().call_soon_threadsafe, None)
        worker = WorkerSettings(endpoint="", home=str(home), cache_folder="", pool=settings)
        self.pool = ModelPool(Store(home, offline=True), self.decode_loop, worker)

    @property
    def loaded(self):
        return "".join(info.model_id for info in self.pool.describe())

    @property
    def loads(self):
        return self.decode_loop.counters.loads

    def path(self, name):
        return (self.folder / f"{name}.gguf").resolve()

    @asynccontextmanager
    async def use(self, name, owner="app", report=lambda *_: None, preempt=lambda: None, **options):
        chosen = ChatOptions(**options)
        spec = ModelSpec(name, str(self.path(name)), chosen, chosen)
        files = await self.pool.fetch(spec, report, refresh=False)
        async with self.pool.use(spec, files, owner, report, preempt=preempt) as model:
            yield model

    async def request(self, name, *arguments, **keywords):
        """Use a model, and release it at once."""
        async with self.use(name, *arguments, **keywords) as model:
            return model

    async def start_queued(self, name, owner="other", **options):
        """Start a request that must wait, and return its task once it has reported `queue`."""
        queued = asyncio.Event()

        def report(stage, *_):
            if stage == "queue":
                queued.set()

        task = asyncio.create_task(self.request(name, owner, report, **options))
        await queued.wait()
        return task

    @asynccontextmanager
    async def drained(self, name, *, by):
        """Use a model until loads of the models in `by` drain it. Yield it and the load tasks."""
        preempted = asyncio.Event()
        async with self.use(name, preempt=preempted.set) as model:
            loads = [await self.start_queued(each) for each in by]
            await preempted.wait()
            yield model, loads


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def start_pool(models, tmp_path, home):
    start_backend()
    for name in "abc":
        shutil.copy(models["dense"], tmp_path / f"{name}.gguf")
    drivers = []

    def start(**settings):
        drivers.append(PoolDriver(tmp_path, home, PoolSettings(**settings)))
        return drivers[-1]

    yield start
    for driver in drivers:
        for name in driver.loaded:
            assert await driver.pool.force_unload(name, name) == 0
        await driver.pool.evict_file(driver.path("a"))  # This waits until every model is freed.


async def test_concurrent_requests_share_one_load(start_pool):
    driver, reports = start_pool(), [[] for _ in range(4)]
    requests = [
        driver.request("a", object(), lambda *report, own=own: own.append(report))
        for own in reports
    ]
    first, *others = await asyncio.gather(*requests)
    assert (others, driver.loads) == ([first] * 3, 1)
    assert [own[-1] for own in reports] == [("load", 100, 100)] * 4


async def test_a_larger_context_replaces_the_smaller_copy_once_that_is_idle(start_pool):
    driver = start_pool()
    async with driver.use("a", context_window_size=256):
        larger = await driver.request("a", context_window_size=512)
        assert driver.loaded == "aa"
    assert [info.context_size for info in driver.pool.describe()] == [512]
    assert await driver.request("a", context_window_size=256) is larger


async def size_of(start_pool, context_size):
    return (await start_pool().request("a", context_window_size=context_size)).memory_bytes


async def test_a_larger_context_takes_over_the_memory_and_the_pin_of_its_copy(start_pool):
    driver = start_pool(max_bytes=await size_of(start_pool, 1024))
    async with driver.use("a", "operator", context_window_size=256, pinned=True):
        growing = await driver.start_queued("a", context_window_size=1024)
        assert [info.context_size for info in driver.pool.describe()] == [256]
    larger = await growing
    assert (driver.loaded, larger.context_size) == ("a", 1024)
    assert await driver.request("a", "operator", context_window_size=256) is larger
    with pytest.raises(ModelLoadError, match="pinned a"):
        await driver.request("b", context_window_size=1024)


async def test_a_context_that_cannot_fit_leaves_the_smaller_copy_serving(start_pool):
    driver = start_pool(max_bytes=await size_of(start_pool, 256))
    small = await driver.request("a", context_window_size=256)
    with pytest.raises(ModelLoadError, match="does not fit"):
        await driver.request("a", context_window_size=2048)
    assert (await driver.request("a", context_window_size=256), driver.loads) == (small, 1)


async def test_a_failed_replacement_restores_the_copy_and_is_not_tried_again(
    start_pool, monkeypatch
):
    def load(loader, *arguments):
        if loader._options.context_window_size > 512:
            raise ModelLoadError("Another program has taken the memory")
        return real_load(loader, *arguments)

    real_load, driver = ModelLoader.load, start_pool(max_models=1)
    monkeypatch.setattr(ModelLoader, "load", load)
    await driver.request("a", "operator", context_window_size=256, pinned=True)
    for _ in range(3):
        with pytest.raises(ModelLoadError, match="has taken the memory"):
            await driver.request("a", context_window_size=1024)
        assert ([info.context_size for info in driver.pool.describe()], driver.loads) == ([256], 2)
    assert (await driver.request("a", context_window_size=512)).context_size == 512
    with pytest.raises(ModelLoadError, match="a are pinned"):
        await driver.request("b")


async def test_a_replacement_outlasts_its_request_and_drops_the_pin_of_a_lost_owner(
    start_pool,
):
    def leave_at_load(stage, *_):
        if stage == "load":
            growing.cancel()
            driver.pool.release_owner("operator")

    driver = start_pool(max_models=1)
    await driver.request("a", "operator", context_window_size=256, pinned=True)
    growing = asyncio.create_task(
        driver.request("a", report=leave_at_load, context_window_size=512)
    )
    with pytest.raises(asyncio.CancelledError):
        await growing
    assert (await driver.request("a", context_window_size=256)).context_size == 512
    await driver.request("b")
    assert (driver.loaded, driver.loads) == ("b", 3)


async def test_the_least_recently_used_model_is_evicted(start_pool):
    driver = start_pool(max_models=2)
    for name in "abac":
        await driver.request(name)
    assert (driver.loaded, driver.loads) == ("ac", 3)


async def test_an_idle_model_is_evicted_before_an_older_one_that_is_in_use(start_pool):
    driver = start_pool(max_models=2)
    async with driver.use("a"):
        await driver.request("b")
        await driver.request("c")
    assert driver.loaded == "ac"


async def test_the_byte_budget_evicts_only_as_many_models_as_it_must(start_pool):
    size = (await start_pool().request("a")).memory_bytes
    driver = start_pool(max_bytes=int(2.5 * size))
    for name in "abc":
        await driver.request(name)
    assert driver.loaded == "bc"


async def test_a_pinned_model_is_not_evicted_until_its_owner_leaves(start_pool):
    driver = start_pool(max_models=1)
    await driver.request("a", pinned=True)
    await driver.request("a")  # A later request that does not mention the pin keeps it.
    with pytest.raises(ModelLoadError, match="a are pinned"):
        await driver.request("b", "other")
    with pytest.raises(InvalidRequestError, match="a is pinned"):
        await driver.pool.evict_file(driver.path("a"))
    driver.pool.release_owner("app")
    assert driver.loaded == "a"
    await driver.request("b", "other")
    assert driver.loaded == "b"


async def test_only_idle_unpinned_models_expire_and_the_longest_ttl_counts(start_pool):
    driver = start_pool(ttl_seconds=0)
    await driver.request("a", pinned=True)
    await driver.request("b", ttl_seconds=999)
    await driver.request("b", "other")
    async with driver.use("c"):
        driver.pool.evict_expired()
        assert driver.loaded == "abc"
    driver.pool.evict_expired()
    assert driver.loaded == "ab"
    driver.pool.release_owner("app")
    driver.pool.evict_expired()
    assert driver.loaded == ""


async def test_an_unloaded_model_stays_while_it_has_a_user_or_another_owner(start_pool):
    driver = start_pool()
    await driver.request("a", "other")
    async with driver.use("a"):
        driver.pool.unload("app", None)
    assert driver.loaded == "a"
    async with driver.use("a", "other"):
        driver.pool.unload("other", str(driver.path("a")))
        assert driver.loaded == "a"
    assert driver.loaded == ""


async def test_a_load_waits_for_room_until_the_model_in_use_is_released(start_pool):
    driver = start_pool(max_models=1)
    async with driver.use("a"):
        waiting = await driver.start_queued("b")
        await driver.request("a")
        assert (driver.loaded, waiting.done()) == ("a", False)
    await waiting
    assert driver.loaded == "b"


async def test_a_waiting_load_takes_the_room_that_an_unpin_makes(start_pool):
    driver = start_pool(max_models=2)
    await driver.request("a", "operator", pinned=True)
    async with driver.use("b"):
        waiting = await driver.start_queued("c")
        driver.pool.unpin("operator")
        await waiting
    assert driver.loaded == "bc"


async def test_a_request_for_a_drained_model_runs_after_the_waiting_load(start_pool):
    driver = start_pool(max_models=1)
    async with driver.drained("a", by="b") as (first, [load]):
        queued_request = await driver.start_queued("a")
    assert await queued_request is not first
    assert (load.done(), driver.loaded, driver.loads) == (True, "a", 3)


async def test_a_drain_admits_queued_requests_again_after_its_timeout(start_pool):
    driver = start_pool(max_models=1)
    async with driver.drained("a", by="bc") as (model, loads):
        queued_request = await driver.start_queued("a")
        assert await queued_request is model
    await asyncio.gather(*loads)


async def test_a_cancelled_wait_evicts_nothing_and_ends_the_drain(start_pool):
    driver, reports = start_pool(max_models=1), []
    async with driver.drained("a", by="b") as (model, [load]):
        queued_request = await driver.start_queued("a")
        load.cancel()
        assert await queued_request is model
        await driver.request("a", report=lambda *report: reports.append(report))
    assert (reports, driver.loaded, driver.loads) == ([], "a", 1)


@pytest.mark.parametrize("shared", [False, True])
async def test_a_cancelled_load_ends_unless_another_request_shares_it(start_pool, shared):
    def cancel_at_load(stage, _, total):
        if (stage, total) == ("load", 100):
            cancelled.cancel()

    driver = start_pool()
    cancelled = asyncio.create_task(driver.request("a", report=cancel_at_load))
    if shared:
        await driver.request("a", "other")
    with pytest.raises(asyncio.CancelledError):
        await cancelled
    await driver.request("b")  # Loads run one at a time, so the first has ended by now.
    assert (driver.loaded, driver.loads) == (("ab", 2) if shared else ("b", 1))


async def test_a_failed_load_fails_every_waiter_and_can_be_retried(start_pool):
    driver = start_pool()
    whole = driver.path("a").read_bytes()
    driver.path("a").write_bytes(whole[:-1000])
    errors = await asyncio.gather(driver.request("a"), driver.request("a"), return_exceptions=True)
    assert [type(error) for error in errors] == [ModelLoadError] * 2
    driver.path("a").write_bytes(whole)
    await driver.request("a")
    assert driver.loaded == "a"
