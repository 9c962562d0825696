# Stoker's settings for compiling llama.cpp. CMake includes this file after llama.cpp's project()
# call. That is after llama-cpp-python has forced LLAMA_BUILD_COMMON on, which is why a -D flag
# cannot turn it off.
set(LLAMA_BUILD_COMMON OFF CACHE BOOL "The binding never loads llama-common" FORCE)
set(MTMD_VIDEO OFF CACHE BOOL "Stoker decodes images with Pillow, and takes no video")

# With few tokens in a batch, the CPU's matrix kernels spend most of their time waiting for weights.
# They read several rows at once, or stride across rows, and the hardware prefetcher follows neither
# pattern. GCC can insert software prefetches, which change no result. `latency` divided by a
# loop's cost is how many iterations ahead it prefetches. docs/performance.md has the gains.
function(stoker_prefetch source latency)
    set_property(
        SOURCE "${PROJECT_SOURCE_DIR}/ggml/src/ggml-cpu/${source}"
        DIRECTORY "${PROJECT_SOURCE_DIR}/ggml/src"
        APPEND PROPERTY COMPILE_OPTIONS
        -fprefetch-loop-arrays
        --param=prefetch-latency=${latency}
        # GCC's own limits would skip these loops as too dense in loads.
        --param=simultaneous-prefetches=20000
        --param=min-insn-to-prefetch-ratio=1
        --param=prefetch-min-insn-to-mem-ratio=1
    )
endfunction()

function(stoker_prefetch_weights)
    stoker_prefetch(llamafile/sgemm.cpp 32000) # Batches of Q8_0 and floats: the next tile of rows.
    stoker_prefetch(tiled/tiled.cpp 3300) # Batches of K-quants: about 32 rows.
    stoker_prefetch(arch/x86/quants.c 2500) # Single tokens.
    stoker_prefetch(arch/x86/repack.cpp 4000) # Repacked weights.
endfunction()

# Clang has no such pass for x86, and no other processor has been measured.
if(CMAKE_C_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU"
   AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    # A source file's properties can be set only once its directory has been added.
    cmake_language(DEFER CALL stoker_prefetch_weights)
endif()
