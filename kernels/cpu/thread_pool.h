/* A thread pool that runs the tasks of one job at a time. With no job its threads sleep. */
#ifndef TOKAMAK_KERNELS_CPU_THREAD_POOL_H
#define TOKAMAK_KERNELS_CPU_THREAD_POOL_H

#include <stdint.h>

#include "base/error.h"

struct thread_pool;

/* `thread` is below the pool's thread count and is 0 on the caller of thread_pool_run: an index for scratch.
 */
typedef void thread_pool_task(void *context, uint32_t task, uint32_t thread);

/* The count includes the thread that calls thread_pool_run. */
[[nodiscard]] struct thread_pool *thread_pool_create(uint32_t thread_count, struct error *error);
void thread_pool_destroy(struct thread_pool *pool);
uint32_t thread_pool_get_thread_count(const struct thread_pool *pool);

/* Starts tasks 0 to task_count - 1 in order and returns when all have ended. One caller at a time. */
void thread_pool_run(struct thread_pool *pool, thread_pool_task *run, void *context, uint32_t task_count);

#endif
