"""The types that a plugin is written against."""

from stoker_protocol.plugins import EngineContext, LogitProcessor, Registry

__all__ = ["EngineContext", "LogitProcessor", "Registry"]
