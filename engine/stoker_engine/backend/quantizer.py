"""Runs llama.cpp's quantiser in a child process, because the call itself cannot be cancelled."""

import os
import re
import subprocess
import sys
import threading
from collections.abc import Generator
from pathlib import Path

from stoker_engine.runtime.children import lower_priority, module_command
from stoker_engine.runtime.host import usable_cores
from stoker_engine.runtime.jobs import REPORT_INTERVAL
from stoker_protocol.errors import DownloadError, ModelLoadError

_TENSOR_LINE = re.compile(r"^\[ *(\d+)/ *(\d+)\]", re.MULTILINE)
_ERROR_LINE = re.compile(r"failed to quantize: (.+)")
_BUFFER_BYTES = 2**28


def quantize(source: Path, target: Path, quant: str) -> Generator[float, None, None]:
    """Quantise a GGUF file, and yield the fraction done at intervals. Closing this cancels it."""
    lines: list[str] = []
    with subprocess.Popen(
        [*module_command(__name__), source, target, quant],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as child:
        reader = threading.Thread(target=lines.extend, args=[child.stdout], name="quantizer-log")
        try:
            reader.start()
            while reader.is_alive():
                number, count = (_TENSOR_LINE.findall("".join(lines)) or [(0, 1)])[-1]
                yield int(number) / (int(count) + 1)
                reader.join(REPORT_INTERVAL)
            child.wait()
        finally:
            child.kill()
            reader.join()
    if child.returncode:
        if not (error := _ERROR_LINE.search("".join(lines))):
            last_line = lines[-1].strip() if lines else "no output"
            raise DownloadError(f"llama.cpp's quantiser ended with {child.returncode}: {last_line}")
        if "iostream" in error[1]:  # C++ streams do not report the system's error.
            raise DownloadError(f"Cannot write {target}. The disk may be full.")
        raise ModelLoadError(f"llama.cpp cannot quantise this model to {quant}: {error[1]}")
    yield 1.0


def _main(source: str, target: str, quant: str) -> int:
    from llama_cpp import llama_cpp as native

    def exit_with_parent() -> None:
        os.read(0, 1)  # This returns when the parent's end of the pipe closes.
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    lower_priority()
    native.llama_backend_init()
    params = native.llama_model_quantize_default_params()
    params.ftype = getattr(native, f"LLAMA_FTYPE_MOSTLY_{quant}")
    params.nthread, params.max_buf_size = usable_cores(), _BUFFER_BYTES
    return int(native.llama_model_quantize(os.fsencode(source), os.fsencode(target), params))


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
