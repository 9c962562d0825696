"""Works out which model a request means, and whether its client may have it."""

from stoker_engine.pool import Wanted
from stoker_engine.server.session import Session
from stoker_protocol.errors import AccessDeniedError, ModelNotFoundError
from stoker_protocol.options import CatalogueEntry, ChatOptions, with_defaults


class Catalogue:
    def __init__(self, entries: list[CatalogueEntry], *, remote: bool) -> None:
        self.entries = {entry.model_id: entry for entry in entries}
        self._remote = remote

    def resolve(self, session: Session, name: str | None, options: ChatOptions | None) -> Wanted:
        """A client's own catalogue is read first, and may point into the operator's."""
        expected = session.expected
        name = name or (expected.name if expected else next(iter(self.entries), None))
        if name is None:
            raise ModelNotFoundError("No model is named. Pass `model`, or call `reload` first.")
        if options is None and expected and expected.name == name:
            return expected
        source, options = name, options or ChatOptions()
        if own := session.catalogue.get(source):
            source, options = own.model, with_defaults(options, own.overrides)
        if entry := self.entries.get(source) or self._by_source(source):
            source, options = entry.model, with_defaults(options, entry.overrides)
        elif self._remote:
            offered = ", ".join(self.entries) or "none"
            message = f"Remote clients may use only the operator's models, which are: {offered}"
            raise AccessDeniedError(message, available=list(self.entries))
        fixed = (entry.overrides or ChatOptions()) if entry and self._remote else None
        return Wanted(name, source, options, fixed or options)

    def _by_source(self, source: str) -> CatalogueEntry | None:
        return next((entry for entry in self.entries.values() if entry.model == source), None)
