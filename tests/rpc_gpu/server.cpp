// A llama.cpp RPC server that computes on the CPU, but has a fixed amount of memory like a GPU.
//
// Usage: server HOST:PORT CAPACITY REPORTED USAGE_FILE
// Allocations fail beyond CAPACITY bytes. Clients are told that the device has REPORTED bytes.
// USAGE_FILE always holds the number of bytes in use.

#include <cstdio>
#include <cstdlib>

#include "ggml-backend-impl.h"
#include "ggml-rpc.h"

static size_t capacity, reported, used;
static FILE * usage_file;
static ggml_backend_buffer_t (*cpu_allocate)(ggml_backend_buffer_type_t, size_t);
static void (*cpu_free)(ggml_backend_buffer_t);

static void set_used(size_t bytes) {
    used = bytes;
    rewind(usage_file);
    fprintf(usage_file, "%20zu", used);
    fflush(usage_file);
}

static void free_buffer(ggml_backend_buffer_t buffer) {
    set_used(used - buffer->size);
    cpu_free(buffer);
}

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_t buffer = used + size <= capacity ? cpu_allocate(type, size) : nullptr;
    if (buffer) {
        cpu_free = buffer->iface.free_buffer;
        buffer->iface.free_buffer = free_buffer;
        set_used(used + size);
    }
    return buffer;
}

static void get_memory(ggml_backend_dev_t, size_t * free, size_t * total) {
    *total = reported;
    *free = reported - used;
}

int main(int argc, char ** argv) {
    if (argc != 5 || !(usage_file = fopen(argv[4], "w"))) {
        return 2;
    }
    capacity = strtoull(argv[2], nullptr, 10);
    reported = strtoull(argv[3], nullptr, 10);
    set_used(0);

    ggml_backend_dev_t device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(device);
    cpu_allocate = type->iface.alloc_buffer;
    type->iface.alloc_buffer = allocate;
    device->iface.get_memory = get_memory;
    ggml_backend_rpc_start_server(argv[1], nullptr, 1, 1, &device);
    return 1;
}
