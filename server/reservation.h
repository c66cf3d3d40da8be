/* A job's share of the response budget. Event loop only.
 *
 * Each function that returns bool records an error in job->request.api_error when it fails: status 400 if the
 * response could never fit, or 503 if it does not fit now. */
#ifndef TOKAMAK_SERVER_RESERVATION_H
#define TOKAMAK_SERVER_RESERVATION_H

#include "server/job.h"

/* The budget's limit, from the memory that is available now. Call once the model is loaded. */
uint64_t reservation_compute_limit_bytes(void);

/* Before the body of a route that does not generate is parsed. */
[[nodiscard]] bool reservation_reserve_for_body(struct job *job);
/* Before a parsed request is submitted to the engine. */
[[nodiscard]] bool reservation_reserve_for_generation(struct job *job);
/* When more than job->reserved_token_count tokens have been generated. */
[[nodiscard]] bool reservation_extend(struct job *job);
/* Replaces the estimate with the size of job->out. */
[[nodiscard]] bool reservation_reserve_for_output(struct job *job);
void reservation_release(struct job *job);

#endif
