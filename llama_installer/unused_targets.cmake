# CMake includes this file after llama.cpp's project() call. That is after llama-cpp-python has
# forced LLAMA_BUILD_COMMON on, which is why a -D flag cannot turn it off.
set(LLAMA_BUILD_COMMON OFF CACHE BOOL "The binding never loads llama-common" FORCE)
set(MTMD_VIDEO OFF CACHE BOOL "Stoker decodes images with Pillow, and takes no video")
