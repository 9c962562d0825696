"""The build hook of `stoker-client`, which needs files from outside its own folder."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class IncludeProtocol(BuildHookInterface):
    """Adds the protocol and the licence from the repository. An sdist already has both."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if (Path(self.root) / "PKG-INFO").exists():
            return
        repository = Path(self.root).parent
        build_data["force_include"][str(repository / "protocol/stoker_protocol")] = (
            "stoker_protocol"
        )
        files = "extra_metadata" if self.target_name == "wheel" else "force_include"
        build_data[files][str(repository / "LICENSE")] = "LICENSE"
