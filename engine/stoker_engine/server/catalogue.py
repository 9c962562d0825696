"""Resolves a model's name through the client's catalogue and the operator's."""

from dataclasses import replace
from itertools import chain

from stoker_engine.pool.entry import EngineSpec, ModelSpec
from stoker_engine.server.session import Session
from stoker_protocol.client_state import MODEL_KINDS, DefaultModel, ModelKind, kind_of
from stoker_protocol.errors import AccessDeniedError, InvalidRequestError, ModelNotFoundError
from stoker_protocol.model_names import canonical_name
from stoker_protocol.options import CatalogueEntry, ChatOptions, LoraAdapter, with_defaults
from stoker_protocol.results import ModelInfo

_MAX_ALIAS_DEPTH = 32


class Catalogue:
    """The operator's models. They are the only ones that a remote client may use."""

    def __init__(self, entries: list[CatalogueEntry], *, remote: bool) -> None:
        self.entries = {entry.model_id: entry for entry in entries}
        self.remote = remote
        self._kinds: dict[str, ModelKind] = {}
        self._by_canonical_name: dict[tuple[str, tuple[LoraAdapter, ...]], CatalogueEntry] = {}

    def record_loaded(self, spec: ModelSpec, info: ModelInfo) -> None:
        """Remember what only a load reveals: the model's type and its other names."""
        self._kinds[spec.name] = kind_of(info)
        if not spec.engine_spec:
            names = {(each, spec.adapters): self.entries[spec.name] for each in info.aliases}
            self._by_canonical_name = names | self._by_canonical_name

    def replace_with(self, other: "Catalogue") -> None:
        self.entries, self._kinds = other.entries, other._kinds
        self._by_canonical_name = other._by_canonical_name

    def specs(self) -> list[ModelSpec]:
        return [self.resolve_for_operator(name) for name in self.entries]

    def default_name(self, session: Session, default: DefaultModel) -> str:
        """The model for a request that names none: the client's last, or the operator's first."""
        if error := default.error:
            raise error
        configured = (id_ for id_ in self.entries if self._kinds.get(id_, "chat") == default.kind)
        of_any_kind = (session.reloads.model(kind).name for kind in MODEL_KINDS)
        if name := next(filter(None, chain([default.name], configured, of_any_kind)), None):
            return name
        kind = {"chat": "model", "embedding": "embedding model"}.get(default.kind, default.kind)
        raise ModelNotFoundError(f"No {kind} is named. Pass `model`, or call `reload` first.")

    def resolve(self, session: Session, name: str, options: ChatOptions | None) -> ModelSpec:
        """The client's own catalogue is applied first, and may refer to the operator's ids."""
        options = options or self._reload_options(session, name)
        spec = ModelSpec(name, name, options, options, threads=session.store_threads)
        spec = _apply_entries(spec, session.catalogue, by_operator=False)
        if not self.remote:
            return self._apply_operator_entries(spec)
        if (entry := self._find_entry(spec)) is None:
            offered = ", ".join(self.entries) or "none"
            message = f"Remote clients may use only the operator's models, which are: {offered}"
            raise AccessDeniedError(message, available=list(self.entries))
        configured = self.resolve_for_operator(entry.model_id)
        if spec.engine_spec and (configured.engine_spec or spec.engine_spec.engine != "caption"):
            raise AccessDeniedError(f"Only the operator may choose the engine of {entry.model_id}")
        # A template is a program that the worker runs.
        if spec.options.chat_template not in (None, configured.options.chat_template):
            message = f"Only the operator may set the `chat_template` of {entry.model_id}"
            raise AccessDeniedError(message, param="chat_template")
        spec = self._apply_operator_entries(spec)
        if spec.adapters != configured.adapters:
            message = f"Only the operator may choose the adapters of {entry.model_id}"
            raise AccessDeniedError(message, param="lora_adapters")
        return replace(spec, load_options=configured.options, type=configured.type)

    def resolve_for_operator(self, name: str) -> ModelSpec:
        return self._apply_operator_entries(ModelSpec(name, name, ChatOptions(), ChatOptions()))

    def for_engine(self, session: Session, engine: EngineSpec, name: str) -> ModelSpec:
        """An engine may use the same models as whoever configured it."""
        if engine.by_operator:
            spec = self.resolve_for_operator(name)
        else:
            spec = self.resolve(session, name, None)
        if spec.engine_spec:
            raise InvalidRequestError(f"An engine cannot call {name}, which has an engine too")
        return spec

    def is_id(self, session: Session, name: str) -> bool:
        """Whether this is a catalogue id, which has its own options, and not just a model name."""
        entry = session.catalogue.get(name) or self.entries.get(name)
        return entry is not None and (
            entry.source != name or bool(entry.engine or entry.chat_model)
        )

    def _apply_operator_entries(self, spec: ModelSpec) -> ModelSpec:
        entry = self._find_entry(spec)
        spec = replace(spec, source=entry.model_id if entry else spec.source, remote=self.remote)
        return _apply_entries(spec, self.entries, by_operator=True)

    def _reload_options(self, session: Session, name: str) -> ChatOptions:
        """The options of the client's last `reload` of this model, under any of its names."""
        reloaded_as = name if self.is_id(session, name) else session.model_aliases.resolve(name)
        return session.reload_options.get(reloaded_as) or ChatOptions()

    def _find_entry(self, spec: ModelSpec) -> CatalogueEntry | None:
        """Find the operator's entry by its id, or else by any name of its model.

        An entry with adapters is another model, so its base model's name alone does not find it.
        """
        name = spec.source
        return (
            self.entries.get(name)
            or self._find_by_model(name, spec.adapters)
            or (self._find_by_model(name, ()) if spec.adapters else None)
        )

    def _find_by_model(self, name: str, adapters: tuple[LoraAdapter, ...]) -> CatalogueEntry | None:
        for entry in self.entries.values():
            is_plain = entry.model == name and not entry.engine
            if is_plain and adapters == (entry.overrides.adapters if entry.overrides else ()):
                return entry
        if not self._by_canonical_name:
            return None
        canonical = canonical_name(name, follow_paths=not self.remote)
        return self._by_canonical_name.get((canonical, adapters))


def _apply_entries(
    spec: ModelSpec, entries: dict[str, CatalogueEntry], *, by_operator: bool
) -> ModelSpec:
    """An entry's model may be another entry's id. Where both set an option, the first wins."""
    visited: set[str] = set()
    while spec.source not in visited and (entry := entries.get(spec.source)):
        if len(visited) == _MAX_ALIAS_DEPTH:
            message = f"{spec.name} leads through more than {_MAX_ALIAS_DEPTH} catalogue entries"
            raise InvalidRequestError(message, param="model", limit=_MAX_ALIAS_DEPTH)
        visited.add(entry.model_id)
        options = with_defaults(spec.options, entry.overrides)
        spec = replace(
            spec,
            source=entry.source,
            options=options,
            load_options=options,
            type=spec.type or entry.model_type,
            integrity=spec.integrity or entry.integrity,
            engine_spec=spec.engine_spec or _engine_of(entry, by_operator),
            aliases=(*spec.aliases, entry.model_id),
        )
    return spec


def _engine_of(entry: CatalogueEntry, by_operator: bool) -> EngineSpec | None:
    if entry.image_to_text_model:
        settings = entry.settings | {"image_to_text_model": entry.image_to_text_model}
        return EngineSpec("caption", settings, by_operator)
    return EngineSpec(entry.engine, entry.settings, by_operator) if entry.engine else None
