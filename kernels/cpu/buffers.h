/* Storage for a program's buffers. Those whose lifetimes do not overlap share it. */
#ifndef TOKAMAK_KERNELS_CPU_BUFFERS_H
#define TOKAMAK_KERNELS_CPU_BUFFERS_H

#include "kernels/cpu/arena.h"
#include "kernels/program.h"

/* The bytes of the buffer of which `writer` is the first op to name it as its output. */
typedef size_t buffer_size_function(const void *context, const struct op *writer);

/* The address of each of program->buffers. Everything is allocated from the arena: see arena.h. */
void **cpu_buffers_allocate(const struct program *program, buffer_size_function *get_size_bytes,
                            const void *context, struct arena *arena);

#endif
