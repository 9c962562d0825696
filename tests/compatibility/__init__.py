"""Checks that programs written for a release, and the files that it stored, still work.

Each folder in `releases/` was written by `record.py`, with that release's own code, and is never
edited afterwards. Nothing here names an internal module or class, so those are free to change.
"""

from pathlib import Path

RELEASES = Path(__file__).parent / "releases"
