"""Adds llama.cpp's libraries, which are loaded by path, and warns if they are not portable."""

import logging

from PyInstaller.utils.hooks import collect_dynamic_libs, copy_metadata

from stoker.bundling.tuning import portability_warning

binaries = collect_dynamic_libs("llama_cpp")
datas = copy_metadata("llguidance")  # llguidance reads its own version when it is imported.
if warning := portability_warning():
    logging.getLogger("PyInstaller").warning(warning)
