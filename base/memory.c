#include "base/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log_sink.h"

/* Not through log_error, which allocates. */
[[noreturn]] static void exit_out_of_memory(size_t count, size_t item_bytes)
{
    char line[256];
    snprintf(line, sizeof line,
             "tokamak: out of memory allocating %zu items of %zu bytes; raise the memory limit (ulimit -v, "
             "ulimit -d, or the container's)\n",
             count, item_bytes);
    log_sink_write(str_from(line));
    log_sink_flush();
    _exit(EXIT_FAILURE);
}

void *memory_alloc(size_t count, size_t item_bytes)
{
    void *memory = count && item_bytes ? calloc(count, item_bytes) : calloc(1, 1);
    if (!memory)
        exit_out_of_memory(count, item_bytes);
    return memory;
}

void *memory_resize(void *old, size_t count, size_t item_bytes)
{
    size_t size_bytes;
    if (__builtin_mul_overflow(count, item_bytes, &size_bytes))
        exit_out_of_memory(count, item_bytes);
    void *memory = realloc(old, size_bytes ? size_bytes : 1);
    if (!memory)
        exit_out_of_memory(count, item_bytes);
    return memory;
}
