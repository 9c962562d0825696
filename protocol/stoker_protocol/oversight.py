"""What a worker's owner is told of its clients' work."""

from stoker_protocol.results import Camel


class OpenRequest(Camel):
    id: str
    """The request's `uuid`, which is unique only within its client."""
    client: str
    """A label, and not the `clientId`, with which anyone could act as that client."""
    kind: str
    model_id: str | None
    age_seconds: float
    tokens: int
    """Generated so far, over all of its choices."""

    @property
    def full_id(self) -> str:
        return f"{self.id}@{self.client}"
