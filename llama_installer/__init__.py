"""The part of `make install` that installs llama-cpp-python, the binding to llama.cpp.

It runs in `.venv` before the binding is there, and uses no library but the standard one.
"""
