"""How slow work tells of its progress."""

from collections.abc import Callable

from stoker_protocol.results import Stage

Report = Callable[[Stage, int, int], None]
"""Takes a stage, and what is completed of a total. Raises `AbortedError` if no one is waiting."""

REPORT_EVERY = 0.1
"""Seconds between the reports of work that waits, which is how soon it notices a cancel."""
