"""Detects whether the installed llama.cpp was tuned to the CPU that built it."""

import re
from importlib import metadata

_ADVICE = (
    "On another CPU, the bundle's worker can die of an illegal instruction. Before you ship it,"
    ' build llama-cpp-python with CMAKE_ARGS="-DGGML_NATIVE=OFF": see Stoker\'s docs/install.md.'
)


def portability_warning() -> str | None:
    match _build_options().get("GGML_NATIVE", "").upper():
        case "OFF" | "0" | "FALSE" | "NO":
            return None
        case "":
            return f"llama.cpp may be tuned to the CPU that built it, as is the default. {_ADVICE}"
        case _:
            return f"llama.cpp is tuned to the CPU that built it. {_ADVICE}"


def _build_options() -> dict[str, str]:
    """Read the build options from CMake's installed config, as the libraries do not record them."""
    try:
        files = metadata.files("llama-cpp-python") or []
        text = "".join(each.read_text() for each in files if each.name == "ggml-config.cmake")
    except (metadata.PackageNotFoundError, OSError):
        return {}
    return dict(re.findall(r'^set\((\w+) "(.*)"\)', text, re.MULTILINE))
