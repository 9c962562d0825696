"""Fits a model to the free memory, and loads it. This runs on a job thread."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace

from stoker_engine.backend.devices import choose_gpus, find_gpus
from stoker_engine.backend.fitting import HOST, Fit, FreeMemory, ModelSizes, fit_model, memory_range
from stoker_engine.backend.measuring import measure_model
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

    def memory_range(self) -> tuple[int, int]:
        with self._measure() as model:
            return memory_range(model, self._options)

    def fit(self, budget_bytes: int, reclaimable: Mapping[str, int], gpu_share: float = 1.0) -> Fit:
        """`reclaimable` has the bytes on each device that evictions would free before the load."""
        gpus = [
            replace(gpu, free_bytes=int(gpu.free_bytes * gpu_share) + reclaimable.get(gpu.name, 0))
            for gpu in choose_gpus(find_gpus(), self._options)
        ]
        memory = FreeMemory(gpus, available_memory() + reclaimable.get(HOST, 0), budget_bytes)
        with self._measure() as model:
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

    def _measure(self) -> AbstractContextManager[ModelSizes]:
        files, adapters = self._files, [each.path for each in self._files.adapters]
        return measure_model(
            files.paths, files.projector, self._options, embeds=self._embeds, adapters=adapters
        )

    def _open(
        self, fit: Fit, threads: int | None, on_progress: Callable[[float], bool]
    ) -> LoadedModel:
        with ExitStack() as on_failure:
            weights = Weights(self._files.paths, self._options, fit.placement, on_progress)
            on_failure.enter_context(closing(weights))
            for path, scale in self._files.adapters:
                weights.adapters.load(weights.handle, path, scale)
            kind: type[LoadedModel] = RerankerModel if weights.reranks else EmbeddingModel
            kind = kind if weights.embeds or self._embeds else GenerativeModel
            model = kind(self._files, weights, fit, threads)
            on_failure.pop_all()
        return model
