/* A futex on `epoch`. A waiter increments waiter_count before the kernel compares `epoch` with its key, so
 * either the notifier sees the waiter or the waiter sees the new epoch. */
#include "base/event_count.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"

uint32_t event_count_prepare_wait(struct event_count *event_count)
{
    return atomic_load(&event_count->epoch);
}

void event_count_notify(struct event_count *event_count)
{
    atomic_fetch_add(&event_count->epoch, 1);
    if (atomic_load(&event_count->waiter_count))
        syscall(SYS_futex, &event_count->epoch, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void event_count_wait(struct event_count *event_count, uint32_t key, uint32_t spin_us, uint32_t timeout_ms)
{
    for (uint64_t end_ns = clock_get_ns() + spin_us * 1000ULL;
         event_count_prepare_wait(event_count) == key && clock_get_ns() < end_ns;)
        sched_yield();
    if (event_count_prepare_wait(event_count) != key)
        return;
    struct timespec timeout = {timeout_ms / 1000, timeout_ms % 1000 * 1000000L};
    atomic_fetch_add(&event_count->waiter_count, 1);
    syscall(SYS_futex, &event_count->epoch, FUTEX_WAIT, key, &timeout, nullptr, 0);
    atomic_fetch_sub(&event_count->waiter_count, 1);
}
