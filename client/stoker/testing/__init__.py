"""A scripted worker for an app's tests. It speaks the real protocol, and needs no model."""

from stoker.testing.script import Crash, Delay, Reasoning, ReportProgress, ToolCall
from stoker.testing.worker import ScriptedWorker

__all__ = ["Crash", "Delay", "Reasoning", "ReportProgress", "ScriptedWorker", "ToolCall"]
