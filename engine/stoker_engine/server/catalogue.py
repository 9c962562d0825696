"""Works out which model a request means, and whether its client may have it."""

from dataclasses import replace

from stoker_engine.pool.entry import Composition, Wanted
from stoker_engine.server.session import Session
from stoker_protocol.errors import AccessDeniedError, InvalidRequestError, ModelNotFoundError
from stoker_protocol.options import CatalogueEntry, ChatOptions, with_defaults


class Catalogue:
    def __init__(self, entries: list[CatalogueEntry], *, remote: bool) -> None:
        self.entries = {entry.model_id: entry for entry in entries}
        self.remote = remote
        self.embedders: set[str] = set()
        """The operator's models that have turned out to make embeddings."""

    def adopt(self, other: "Catalogue") -> None:
        self.entries, self.embedders = other.entries, other.embedders

    def resolve(
        self,
        session: Session,
        name: str | None,
        options: ChatOptions | None,
        *,
        embeds: bool = False,
    ) -> Wanted:
        """A client's own catalogue is read first, and may point into the operator's."""
        name = name or self._default(session, embeds)
        options = options or session.expected.get(name) or ChatOptions()
        wanted = _follow(Wanted(name, name, options, options), session.catalogue, operator=False)
        if not self.remote:
            return self._named_by_operator(wanted)
        if (entry := self._entry_for(wanted.source)) is None:
            offered = ", ".join(self.entries) or "none"
            message = f"Remote clients may use only the operator's models, which are: {offered}"
            raise AccessDeniedError(message, available=list(self.entries))
        fixed = self.as_given(entry.model_id)
        if (own := wanted.composition) and (fixed.composition or own.engine != "caption"):
            raise AccessDeniedError(f"Only the operator may choose the engine of {entry.model_id}")
        chosen = self._named_by_operator(wanted)
        return replace(chosen, load_options=fixed.options, type=fixed.type)

    def offered(self) -> list[Wanted]:
        return [self.as_given(name) for name in self.entries]

    def for_engine(self, session: Session, composition: Composition, name: str) -> Wanted:
        """An engine may use the models that whoever composed it may."""
        wanted = (
            self.as_given(name) if composition.by_operator else self.resolve(session, name, None)
        )
        if wanted.composition:
            raise InvalidRequestError(f"An engine cannot call {name}, which has an engine too")
        return wanted

    def as_given(self, name: str) -> Wanted:
        """What a name means to the operator."""
        return self._named_by_operator(Wanted(name, name, ChatOptions(), ChatOptions()))

    def _named_by_operator(self, wanted: Wanted) -> Wanted:
        entry = self._entry_for(wanted.source)
        wanted = replace(wanted, source=entry.model_id) if entry else wanted
        return _follow(wanted, self.entries, operator=True)

    def _default(self, session: Session, embeds: bool) -> str:
        offered = (name for name in self.entries if (name in self.embedders) == embeds)
        if name := session.defaults.get(embeds) or next(offered, session.defaults.get(not embeds)):
            return name
        kind = "embedding model" if embeds else "model"
        raise ModelNotFoundError(f"No {kind} is named. Pass `model`, or call `reload` first.")

    def _entry_for(self, name: str) -> CatalogueEntry | None:
        plain = (each for each in self.entries.values() if each.model == name and not each.engine)
        return self.entries.get(name) or next(plain, None)


def _follow(wanted: Wanted, entries: dict[str, CatalogueEntry], *, operator: bool) -> Wanted:
    """An entry's model may be another entry's id. The nearer entry wins where both speak."""
    unread = dict(entries)
    while entry := unread.pop(wanted.source, None):
        options = with_defaults(wanted.options, entry.overrides)
        wanted = Wanted(
            wanted.name,
            entry.source,
            options,
            options,
            wanted.type or entry.model_type,
            wanted.integrity or entry.integrity,
            wanted.composition or _composition(entry, operator),
            (*wanted.aliases, entry.model_id),
        )
    return wanted


def _composition(entry: CatalogueEntry, operator: bool) -> Composition | None:
    if entry.image_to_text_model:
        settings = entry.settings | {"image_to_text_model": entry.image_to_text_model}
        return Composition("caption", settings, operator)
    return Composition(entry.engine, entry.settings, operator) if entry.engine else None
