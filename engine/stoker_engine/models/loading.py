"""Fits a model to the free memory, and loads it. This runs on a job thread."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

from stoker_engine.backend.devices import choose_gpus, find_gpus
from stoker_engine.backend.draft_model import check_draft_model, draft_options
from stoker_engine.backend.fitting import HOST, Fit, FreeMemory, ModelSizes, fit_model, memory_range
from stoker_engine.backend.lazy_memory import untouched_bytes
from stoker_engine.backend.measuring import measure_model, with_draft_model
from stoker_engine.backend.mtp import has_mtp_head
from stoker_engine.backend.weights import Weights
from stoker_engine.models.embedding import EmbeddingModel
from stoker_engine.models.model import GenerativeModel, LoadedModel
from stoker_engine.models.reranker import RerankerModel
from stoker_engine.runtime.host import available_memory
from stoker_engine.runtime.logs import log
from stoker_engine.store.files import ModelFiles
from stoker_protocol.errors import ModelLoadError
from stoker_protocol.options import ChatOptions

# Another program can take GPU memory during a load, and a driver can overstate what is free. After
# a failed allocation, the load is fitted again to these shares of the reported memory.
_RETRY_SHARES = (0.8, 0.6, 0.3)


class ModelLoader:
    """Measures, fits and loads one model with one set of options."""

    def __init__(self, files: ModelFiles, options: ChatOptions, *, embeds: bool = False) -> None:
        """`embeds` loads a model for embeddings even if it could generate text."""
        self._files, self._options, self._embeds = files, options, embeds
        self._draft = files.draft if options.draft_model else None

    def memory_range(self) -> tuple[int, int]:
        with self._measure(mtp=bool(self._options.mtp)) as model:
            low, high = memory_range(model, self._options)
        if self._prefers_mtp():
            with self._measure(mtp=True) as model:
                _, high = memory_range(model, self._options)
        return low, high

    def fit(self, budget_bytes: int, reclaimable: Mapping[str, int], gpu_share: float = 1.0) -> Fit:
        """`reclaimable` has the bytes on each device that evictions would free before the load."""
        gpus = [
            replace(gpu, free_bytes=int(gpu.free_bytes * gpu_share) + reclaimable.get(gpu.name, 0))
            for gpu in choose_gpus(find_gpus(), self._options)
        ]
        host_bytes = available_memory() - untouched_bytes() + reclaimable.get(HOST, 0)
        memory = FreeMemory(gpus, host_bytes, budget_bytes)
        if self._prefers_mtp():  # Its head is not worth moving any other weights off the GPUs.
            with suppress(ModelLoadError), self._measure(mtp=True) as model:
                fit = fit_model(model, memory, self._options)
                is_whole = fit.placement.offloaded in (0, len(model.layers))
                if is_whole and not fit.plan.cpu_expert_layers:
                    return fit
        with self._measure(mtp=bool(self._options.mtp)) as model:
            return fit_model(model, memory, self._options)

    def load(
        self,
        budget_bytes: int = 2**62,
        threads: int | None = None,
        on_progress: Callable[[float], bool] = lambda _: True,
    ) -> LoadedModel:
        """`on_progress` gets a fraction from 0 to 1, and returns false to abort."""
        fit = self.fit(budget_bytes, {})
        for share in _RETRY_SHARES:
            try:
                return self._open(fit, threads, on_progress)
            except ModelLoadError as error:
                if not (error.details.get("out_of_memory") and fit.placement.gpu_layers):
                    raise
                log.warning("%s. Trying again with less GPU memory.", error)
            fit = self.fit(budget_bytes, {}, share)
        return self._open(fit, threads, on_progress)

    def check_drafter(self) -> None:
        """Raise if the options ask for a drafter that this model cannot have."""
        paths, options = self._files.paths, self._options
        if options.mtp and options.draft_model:
            raise ModelLoadError("A model can have `mtp` or a `draft_model`, but not both")
        if options.mtp and not has_mtp_head(paths):
            raise ModelLoadError(f"`mtp` is set, but {paths[0]} has no MTP head that can be run")
        if self._draft:
            check_draft_model(paths[0], self._draft.paths)

    def _prefers_mtp(self) -> bool:
        if self._options.mtp is not None or self._options.draft_model or self._embeds:
            return False
        with suppress(ModelLoadError):  # The load will say what is wrong with the file.
            return has_mtp_head(self._files.paths, by_default=True)
        return False

    @contextmanager
    def _measure(self, *, mtp: bool) -> Iterator[ModelSizes]:
        files, options = self._files, self._options
        adapters = [each.path for each in files.adapters]
        self.check_drafter()
        with measure_model(
            files.paths, files.projector, options, embeds=self._embeds, adapters=adapters, mtp=mtp
        ) as model:
            if not self._draft or model.embeds:
                yield model
                return
            paths = self._draft.paths
            with measure_model(paths, None, draft_options(options), embeds=False) as draft:
                if draft.embeds:
                    raise ModelLoadError(f"The draft model {paths[0]} is an embedding model")
                yield with_draft_model(model, draft)

    def _open(
        self, fit: Fit, threads: int | None, on_progress: Callable[[float], bool]
    ) -> LoadedModel:
        with ExitStack() as on_failure:
            weights = Weights(
                self._files.paths, self._options, fit.placement, on_progress, load_mtp=fit.plan.mtp
            )
            on_failure.enter_context(closing(weights))
            for path, scale in self._files.adapters:
                weights.adapters.load(weights.handle, path, scale)
            kind: type[LoadedModel] = RerankerModel if weights.reranks else EmbeddingModel
            kind = kind if weights.embeds or self._embeds else GenerativeModel
            model = kind(self._files, weights, fit, threads)
            on_failure.pop_all()
        return model
