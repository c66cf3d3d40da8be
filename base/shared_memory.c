#include "base/shared_memory.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int shared_memory_create(const char *label, struct error *error)
{
    int fd = memfd_create(label, 0);
    if (fd < 0)
        error_set(error, "cannot create shared memory: %s", strerror(errno));
    return fd;
}

void *shared_memory_map(int fd, size_t size_bytes, struct error *error)
{
    void *base = MAP_FAILED;
    if (lseek(fd, 0, SEEK_END) >= (off_t)size_bytes || ftruncate(fd, (off_t)size_bytes) == 0)
        base = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
    if (base != MAP_FAILED)
        return base;
    error_set(error, "cannot map %.2f GiB of shared memory: %s", (double)size_bytes / 0x1p30,
              strerror(errno));
    return nullptr;
}
