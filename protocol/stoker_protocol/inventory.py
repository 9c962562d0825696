"""What the model store tells of a model."""

from stoker_protocol.results import Camel, ModelInfo


class StoredModel(Camel):
    id: str
    """A name by which the model can be loaded, described and deleted."""
    size: int
    """Bytes that get loaded, the projector included. An estimate until a checkpoint is imported.

    In a list, an unfinished download has the bytes that it takes on disk.
    """
    stored: bool
    download_size: int
    """Bytes still to fetch."""
    path: str | None = None
    modified: int | None = None
    """In Unix seconds."""
    vision: bool = False
    fits: bool | None = None
    loaded: ModelInfo | None = None
    """Its newest copy in the worker's memory, by whatever name that was loaded."""
