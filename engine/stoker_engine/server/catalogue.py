"""Works out which model a request means, and whether its client may have it."""

from dataclasses import replace

from stoker_engine.pool.entry import EngineSpec, ModelSpec
from stoker_engine.server.session import Session
from stoker_protocol.client_state import DefaultModel
from stoker_protocol.errors import AccessDeniedError, InvalidRequestError, ModelNotFoundError
from stoker_protocol.model_names import canonical_name
from stoker_protocol.options import CatalogueEntry, ChatOptions, with_defaults

_LONGEST_CHAIN = 32


class Catalogue:
    def __init__(self, entries: list[CatalogueEntry], *, remote: bool) -> None:
        self.entries = {entry.model_id: entry for entry in entries}
        self.remote = remote
        self.embedders: set[str] = set()
        """The operator's models that have turned out to make embeddings."""
        self.aliases: dict[str, CatalogueEntry] = {}
        """The operator's entries, by the canonical names of the models that they have loaded."""

    def adopt(self, other: "Catalogue") -> None:
        self.entries, self.embedders = other.entries, other.embedders
        self.aliases = other.aliases

    def resolve(
        self,
        session: Session,
        name: str | None,
        options: ChatOptions | None,
        default: DefaultModel | None = None,
    ) -> ModelSpec:
        """A client's own catalogue is read first, and may point into the operator's."""
        name = name or self._default(session, default or session.reloads.model(embeds=False))
        options = options or self._expected(session, name)
        spec = ModelSpec(name, name, options, options, threads=session.store_threads)
        spec = _follow(spec, session.catalogue, operator=False)
        if not self.remote:
            return self._named_by_operator(spec)
        if (entry := self._entry_for(spec.source)) is None:
            offered = ", ".join(self.entries) or "none"
            message = f"Remote clients may use only the operator's models, which are: {offered}"
            raise AccessDeniedError(message, available=list(self.entries))
        fixed = self.as_given(entry.model_id)
        if (own := spec.engine_spec) and (fixed.engine_spec or own.engine != "caption"):
            raise AccessDeniedError(f"Only the operator may choose the engine of {entry.model_id}")
        chosen = self._named_by_operator(spec)
        return replace(chosen, load_options=fixed.options, type=fixed.type)

    def offered(self) -> list[ModelSpec]:
        return [self.as_given(name) for name in self.entries]

    def for_engine(self, session: Session, engine_spec: EngineSpec, name: str) -> ModelSpec:
        """An engine may use the models that whoever composed it may."""
        spec = self.as_given(name) if engine_spec.by_operator else self.resolve(session, name, None)
        if spec.engine_spec:
            raise InvalidRequestError(f"An engine cannot call {name}, which has an engine too")
        return spec

    def as_given(self, name: str) -> ModelSpec:
        """What a name means to the operator."""
        return self._named_by_operator(ModelSpec(name, name, ChatOptions(), ChatOptions()))

    def _named_by_operator(self, spec: ModelSpec) -> ModelSpec:
        entry = self._entry_for(spec.source)
        source = entry.model_id if entry else spec.source
        spec = replace(spec, source=source, remote=self.remote)
        return _follow(spec, self.entries, operator=True)

    def is_id(self, session: Session, name: str) -> bool:
        """An id has options of its own, so it is no mere spelling of its model's name."""
        entry = session.catalogue.get(name) or self.entries.get(name)
        return entry is not None and (
            entry.source != name or bool(entry.engine or entry.chat_model)
        )

    def _expected(self, session: Session, name: str) -> ChatOptions:
        """The options of the client's last reload of this model, by any spelling."""
        reloaded_as = name if self.is_id(session, name) else session.model_aliases.resolve(name)
        return session.expected.get(reloaded_as) or ChatOptions()

    def _default(self, session: Session, default: DefaultModel) -> str:
        if error := default.error:
            raise error
        offered = (name for name in self.entries if (name in self.embedders) == default.embeds)
        other = session.reloads.model(embeds=not default.embeds).name
        if name := default.name or next(offered, other):
            return name
        kind = "embedding model" if default.embeds else "model"
        raise ModelNotFoundError(f"No {kind} is named. Pass `model`, or call `reload` first.")

    def _entry_for(self, name: str) -> CatalogueEntry | None:
        plain = (each for each in self.entries.values() if each.model == name and not each.engine)
        if (entry := self.entries.get(name) or next(plain, None)) or not self.aliases:
            return entry
        return self.aliases.get(canonical_name(name, follow_paths=not self.remote))


def _follow(spec: ModelSpec, entries: dict[str, CatalogueEntry], *, operator: bool) -> ModelSpec:
    """An entry's model may be another entry's id. The nearer entry wins where both speak."""
    followed: set[str] = set()
    while spec.source not in followed and (entry := entries.get(spec.source)):
        if len(followed) == _LONGEST_CHAIN:
            message = f"{spec.name} leads through more than {_LONGEST_CHAIN} catalogue entries"
            raise InvalidRequestError(message, param="model", limit=_LONGEST_CHAIN)
        followed.add(entry.model_id)
        options = with_defaults(spec.options, entry.overrides)
        spec = replace(
            spec,
            source=entry.source,
            options=options,
            load_options=options,
            type=spec.type or entry.model_type,
            integrity=spec.integrity or entry.integrity,
            engine_spec=spec.engine_spec or _engine_spec(entry, operator),
            aliases=(*spec.aliases, entry.model_id),
        )
    return spec


def _engine_spec(entry: CatalogueEntry, operator: bool) -> EngineSpec | None:
    if entry.image_to_text_model:
        settings = entry.settings | {"image_to_text_model": entry.image_to_text_model}
        return EngineSpec("caption", settings, operator)
    return EngineSpec(entry.engine, entry.settings, operator) if entry.engine else None
