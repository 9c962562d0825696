"""The part of Ollama's API that lists, describes and downloads models, and its adapters' base."""

import hashlib
import time
from datetime import UTC, datetime
from functools import partial

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from stoker.gateway.adapter import Adapter, Command, HttpError, S, StokerResult
from stoker.gateway.ollama_request import Json
from stoker.gateway.upstream import DEFAULT_TAG, Upstream
from stoker_protocol.codec import decode_json
from stoker_protocol.completions import Chunk
from stoker_protocol.options import CatalogueEntry
from stoker_protocol.results import (
    Capability,
    ModelDetails,
    ModelInfo,
    Progress,
    Stage,
    StoredModel,
)
from stoker_protocol.settings import Limits

# Some clients fail on a name that Ollama does not have, so the other capabilities are left out.
_CAPABILITIES: dict[Capability, str] = {
    "completion": "completion",
    "tools": "tools",
    "fill_in_the_middle": "insert",
    "vision": "vision",
    "embeddings": "embedding",
    "reasoning": "thinking",
}
# The pool does not schedule evictions. Clients show a time this far away as "forever".
_NO_EXPIRY = "2262-01-01T00:00:00Z"
_STARTED_AT = time.time()


class OllamaAdapter(Adapter):
    """The base of Ollama's adapters, whose streams are lines of JSON."""

    stream_type = "application/x-ndjson"

    def __init__(self, upstream: Upstream, request_id: str) -> None:
        super().__init__(request_id)
        self.upstream = upstream

    def read_body(
        self, data: bytes, limits: Limits, kind: type[S], inert: tuple[str, ...] = ()
    ) -> S:
        """Clients in Go send an empty string for each field that they leave unset."""
        fields = {name: value for name, value in decode_json(data, limits).items() if value != ""}
        return self.read_object(fields, kind, inert=inert)

    def response(self, result: StokerResult) -> object:
        raise NotImplementedError  # A `Command` has no result to translate.

    def events(self, chunk: Chunk) -> bytes:
        raise NotImplementedError

    def keep_alive(self) -> bytes:
        return b""

    def error_event(self, error: HttpError) -> bytes:
        return json_line(error_body(error))


class _NamedModel(Struct):
    """The body of `/api/show` and `/api/pull`. Older clients send the model as `name`."""

    model: str = ""
    name: str = ""
    stream: bool = True

    def __post_init__(self) -> None:
        if not (self.model or self.name):
            raise ValueError("Object missing required field `model`")
        self.model = self.model or self.name


class ShowAdapter(OllamaAdapter):
    """Translates `/api/show`."""

    def parse(self, data: bytes, limits: Limits) -> Command:
        body = self.read_body(data, limits, _NamedModel, ("verbose",))
        return Command(partial(self._show, body.model))

    async def _show(self, name: str) -> Json:
        """Clients size their prompts by the context, so this is the one that requests will get."""
        entry = await self.upstream.find_model(name)
        info = await self.upstream.model_info(entry)
        # Editors ask about every model, so a download is described without loading it.
        stored = None if info else await self.upstream.describe_download(entry.model_id)
        model: ModelInfo | StoredModel = stored or info or await self.upstream.load(entry)
        capabilities = [v for name, v in _CAPABILITIES.items() if name in model.capabilities]
        context_size = _context_size(model)
        return {
            "modelfile": "",
            "parameters": f"num_ctx {context_size}" if context_size else "",
            # Continue looks for `.Suffix` here to learn whether a model can fill in the middle.
            "template": "{{ .Prompt }}" + ("{{ .Suffix }}" if "insert" in capabilities else ""),
            "details": _details(model.details),
            "model_info": _metadata(model.details, context_size),
            "capabilities": capabilities,
            "modified_at": _modified_at(stored),
        }


class PullAdapter(OllamaAdapter):
    """Translates `/api/pull`. A stream reports the latest progress once a second."""

    def parse(self, data: bytes, limits: Limits) -> Command:
        body = self.read_body(data, limits, _NamedModel, ("insecure",))
        self.model = body.model
        self._stages: dict[Stage, Progress] = {}
        return Command(partial(self._pull, stream=body.stream), body.stream)

    def keep_alive(self) -> bytes:
        return self._progress_lines() or json_line({"status": "pulling manifest"})

    async def _pull(self, *, stream: bool) -> object:
        await self.upstream.pull(self.model, self._on_progress)
        success = {"status": "success"}
        return self._progress_lines(finished=True) + json_line(success) if stream else success

    def _on_progress(self, progress: Progress) -> None:
        """This runs on a callback thread, so it replaces the dict that the event loop reads."""
        if progress.total:
            self._stages = self._stages | {progress.stage: progress}

    def _progress_lines(self, *, finished: bool = False) -> bytes:
        """Clients draw one progress bar for each digest, so each stage gets a digest of its own."""
        stages, lines = [*self._stages.values()], b""
        for each in stages:
            digest = _digest_of(f"{self.model} {each.stage}")
            verb = "pulling" if each.stage == "download" else "converting"
            completed = each.total if finished or each is not stages[-1] else each.completed
            line = {"status": f"{verb} {digest[:12]}", "digest": f"sha256:{digest}"}
            lines += json_line(line | {"total": each.total, "completed": completed})
        return lines


async def list_models(upstream: Upstream, _: Request) -> Response:
    models = await _models(upstream)
    listed = [_summary(*each) | {"modified_at": _modified_at(each[2])} for each in models]
    return JSONResponse({"models": listed})


async def list_loaded(upstream: Upstream, _: Request) -> Response:
    listed = []
    for entry, info, stored in await _models(upstream):
        loaded = stored.loaded if stored else info and await _loaded_copy(upstream, info)
        if loaded and loaded.plan:
            on_gpus = (use for use in loaded.plan.devices if use.device != "CPU")
            memory = {
                "size": loaded.memory_bytes,
                "size_vram": sum(use.resident_bytes for use in on_gpus),
                "context_length": loaded.context_size,
            }
            listed.append(_summary(entry, loaded, None) | memory | {"expires_at": _NO_EXPIRY})
    return JSONResponse({"models": listed})


async def _loaded_copy(upstream: Upstream, info: ModelInfo) -> ModelInfo | None:
    """Describe a model as it is loaded now. A cluster keeps all its models as they were loaded."""
    if not upstream.is_single_worker:
        return info
    status = await upstream.status()
    copies = reversed(status.models if status else [])
    return next((each for each in copies if each.digest == info.digest), None)


async def _models(
    upstream: Upstream,
) -> list[tuple[CatalogueEntry, ModelInfo | None, StoredModel | None]]:
    """Return the operator's models and then the downloads, each with what is known of it."""
    served = [(each, await upstream.model_info(each)) for each in await upstream.models()]
    known = {info.stored_id for _, info in served if info} | {each.model_id for each, _ in served}
    downloads = [each for each in (await upstream.downloads()).values() if each.id not in known]
    return [
        *((entry, info, None) for entry, info in served),
        *((CatalogueEntry(each.id, each.id), each.loaded, each) for each in downloads),
    ]


def _summary(entry: CatalogueEntry, info: ModelInfo | None, stored: StoredModel | None) -> Json:
    """Open WebUI adds the default tag to a name that has none, and looks for that in the list."""
    name = entry.model_id if ":" in entry.model_id else entry.model_id + DEFAULT_TAG
    return {
        "name": name,
        "model": name,
        "size": stored.size if stored else info.details.size if info and info.details else 0,
        "digest": info.digest if info else _digest_of(name),
        "details": _details(model.details if (model := info or stored) else None),
    }


def _details(details: ModelDetails | None) -> Json:
    """Every key is always present, because Zed refuses the whole list if one is missing."""
    count = details.parameter_count if details else 0
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
    return {
        "parent_model": "",
        "format": "gguf",
        "family": details.architecture if details else "",
        "families": [details.architecture] if details else [],
        "parameter_size": size if details else "",
        "quantization_level": details.quantization if details else "",
    }


def _context_size(model: ModelInfo | StoredModel) -> int | None:
    if isinstance(model, ModelInfo):
        return model.context_size
    return model.plan.context_size if model.plan else None


def _metadata(details: ModelDetails | None, context_size: int | None) -> Json:
    """Return the GGUF keys that clients read."""
    if not details:
        return {}
    return {
        "general.architecture": details.architecture,
        "general.parameter_count": details.parameter_count,
        f"{details.architecture}.context_length": context_size or details.trained_context_size,
        f"{details.architecture}.embedding_length": details.embedding_size,
    }


def _modified_at(stored: StoredModel | None) -> str:
    return timestamp((stored and stored.modified) or _STARTED_AT)


def _digest_of(name: str) -> str:
    """A stand-in for the digest of files that have not been read."""
    return hashlib.sha256(name.encode()).hexdigest()


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.fromtimestamp(seconds or time.time(), UTC)
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def error_body(error: HttpError) -> Json:
    return {"error": error.message}


def json_line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"
