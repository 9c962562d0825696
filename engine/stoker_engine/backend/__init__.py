"""The wrappers of llama.cpp's C API. No other package imports `llama_cpp`."""
