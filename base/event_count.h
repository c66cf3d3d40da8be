/* An eventcount for the threads of any process that maps it. Zeroed memory is a valid one. A waiter calls
 * event_count_prepare_wait, tests its condition, and only then calls event_count_wait, so that no
 * notification in between is lost. */
#ifndef TOKAMAK_BASE_EVENT_COUNT_H
#define TOKAMAK_BASE_EVENT_COUNT_H

#include <stdatomic.h>
#include <stdint.h>

struct event_count {
    alignas(64) atomic_uint epoch;
    atomic_uint waiter_count;
};

uint32_t event_count_prepare_wait(struct event_count *event_count);
void event_count_notify(struct event_count *event_count);
/* Returns after a notification later than the event_count_prepare_wait that returned `key`, after about
 * timeout_ms, or spuriously. For the first spin_us it spins on sched_yield, which wakes faster than a
 * futex. */
void event_count_wait(struct event_count *event_count, uint32_t key, uint32_t spin_us, uint32_t timeout_ms);

#endif
