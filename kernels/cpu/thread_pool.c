/* A step is hundreds of jobs of some microseconds each, so threads spin briefly between jobs before they
 * sleep. A job waits for its tasks, never for its threads: on a busy machine, a thread that is not
 * scheduled delays nothing.
 *
 * The job's fields may be read only while holding a claimed task, which keeps the job from ending. */
#include "kernels/cpu/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* A wait pauses for some microseconds, then yields its core for some hundreds more. */
enum { PAUSES_BEFORE_YIELD = 256, WAITS_BEFORE_SLEEP = 1024 };

struct thread_pool {
    thread_pool_task *run;
    void *context;
    uint32_t task_count;
    atomic_uint unclaimed, unfinished;

    pthread_mutex_t mutex;
    pthread_cond_t wake;
    atomic_uint sleepers, next_thread;
    bool stopping; /* under the mutex */
    uint32_t thread_count;
    pthread_t *threads; /* from index 1 */
};

static void wait_briefly(uint32_t waits)
{
    if (waits >= PAUSES_BEFORE_YIELD) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

static bool run_one_task(struct thread_pool *pool, uint32_t thread)
{
    unsigned remaining = atomic_load(&pool->unclaimed);
    while (remaining && !atomic_compare_exchange_weak(&pool->unclaimed, &remaining, remaining - 1))
        continue;
    if (!remaining)
        return false;
    pool->run(pool->context, pool->task_count - remaining, thread);
    atomic_fetch_sub(&pool->unfinished, 1);
    return true;
}

/* False when the pool is stopping. */
static bool sleep_until_job(struct thread_pool *pool)
{
    pthread_mutex_lock(&pool->mutex);
    atomic_fetch_add(&pool->sleepers, 1);
    if (!atomic_load(&pool->unclaimed) && !pool->stopping)
        pthread_cond_wait(&pool->wake, &pool->mutex);
    atomic_fetch_sub(&pool->sleepers, 1);
    bool running = !pool->stopping;
    pthread_mutex_unlock(&pool->mutex);
    return running;
}

static void *run_thread(void *argument)
{
    struct thread_pool *pool = argument;
    uint32_t thread = atomic_fetch_add(&pool->next_thread, 1) + 1;
    while (sleep_until_job(pool)) {
        for (uint32_t waits = 0; waits < WAITS_BEFORE_SLEEP; waits++) {
            if (run_one_task(pool, thread))
                waits = 0;
            else
                wait_briefly(waits);
        }
    }
    return nullptr;
}

struct thread_pool *thread_pool_create(uint32_t thread_count, struct error *error)
{
    struct thread_pool *pool = memory_alloc(1, sizeof *pool);
    pool->threads = memory_alloc(thread_count, sizeof *pool->threads);
    pthread_mutex_init(&pool->mutex, nullptr);
    pthread_cond_init(&pool->wake, nullptr);
    for (pool->thread_count = 1; pool->thread_count < thread_count; pool->thread_count++) {
        int error_number = pthread_create(&pool->threads[pool->thread_count], nullptr, run_thread, pool);
        if (error_number) {
            error_set_thread_failure(error, "a CPU worker thread", error_number);
            error_wrap(error, "--threads %u", thread_count);
            thread_pool_destroy(pool);
            return nullptr;
        }
    }
    return pool;
}

void thread_pool_destroy(struct thread_pool *pool)
{
    if (!pool)
        return;
    pthread_mutex_lock(&pool->mutex);
    pool->stopping = true;
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
    for (uint32_t i = 1; i < pool->thread_count; i++)
        pthread_join(pool->threads[i], nullptr);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
    free(pool->threads);
    free(pool);
}

uint32_t thread_pool_get_thread_count(const struct thread_pool *pool)
{
    return pool->thread_count;
}

void thread_pool_run(struct thread_pool *pool, thread_pool_task *run, void *context, uint32_t task_count)
{
    if (task_count == 1) {
        run(context, 0, 0);
        return;
    }
    pool->run = run;
    pool->context = context;
    pool->task_count = task_count;
    atomic_store(&pool->unfinished, task_count);
    atomic_store(&pool->unclaimed, task_count);
    /* A thread counts itself a sleeper before it looks for tasks, so one of the two sees the other. */
    if (atomic_load(&pool->sleepers)) {
        pthread_mutex_lock(&pool->mutex);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->mutex);
    }
    while (run_one_task(pool, 0))
        continue;
    for (uint32_t waits = 0; atomic_load(&pool->unfinished); waits++)
        wait_briefly(waits);
}
