"""What the model store tells of a model."""

from stoker_protocol.results import Camel


class StoredModel(Camel):
    id: str
    """A name by which the model can be loaded, described and deleted."""
    size: int
    """Bytes that get loaded, the projector included. An estimate until a checkpoint is imported."""
    stored: bool
    download_size: int
    """Bytes still to fetch."""
    path: str | None = None
    modified: int | None = None
    """In Unix seconds."""
    vision: bool = False
    fits: bool | None = None
