/* Anonymous mappings without a reservation: an untouched byte costs nothing. */
#include "kernels/cpu/arena.h"

#include <assert.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>

enum { CACHE_LINE_BYTES = 64 };

void *arena_alloc(struct arena *arena, size_t count, size_t item_bytes)
{
    size_t offset = arena->used_bytes;
    arena->used_bytes += (count * item_bytes + CACHE_LINE_BYTES - 1) / CACHE_LINE_BYTES * CACHE_LINE_BYTES;
    assert(!arena->base || arena->used_bytes <= arena->mapped_bytes);
    return arena->base ? arena->base + offset : nullptr;
}

bool arena_map(struct arena *arena, bool huge_pages, struct error *error)
{
    size_t size = arena->used_bytes;
    void *base =
        mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED)
        return error_set(error, "cannot map %.2f GiB of memory: %s", (double)size / 0x1p30, strerror(errno));
    madvise(base, size, huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE); /* advisory: may fail */
    *arena = (struct arena){.base = base, .mapped_bytes = size};
    return true;
}

void arena_deinit(struct arena *arena)
{
    if (arena->base)
        munmap(arena->base, arena->mapped_bytes);
    *arena = (struct arena){};
}
