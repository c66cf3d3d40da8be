/* Sends one run's requests from one thread, and times their responses.
 *
 * A request's clock starts when it was due, not when it went out: a slow server, a busy client or the limit
 * on concurrency cannot hide a delay by postponing the request. The one exception is the closed loop, an
 * infinite rate with a limit on concurrency, where a request is due when a slot is freed. */
#ifndef TOKAMAK_CLIENT_BENCH_RUNNER_H
#define TOKAMAK_CLIENT_BENCH_RUNNER_H

#include "client/bench/result.h"
#include "client/bench/workload.h"

/* Returns when every conversation has ended, or soon after interrupt_is_requested(). The caller releases the
 * result. Fails only if the event loop cannot be created. */
[[nodiscard]] bool runner_run_load(struct bench_workload *workload, struct bench_load load,
                                   struct bench_result *result, struct error *error);

/* When each conversation arrives, in seconds from the first. The gaps are scaled so that their mean is
 * exactly 1 / rate. The caller frees the array. */
double *runner_schedule_arrivals(struct bench_load load, double burstiness, uint64_t seed);

#endif
