/* The ranks' processes: starts them, identifies the one that failed, and stops them. One thread at a time. */
#ifndef TOKAMAK_ENGINE_RANKS_SUPERVISOR_H
#define TOKAMAK_ENGINE_RANKS_SUPERVISOR_H

#include "engine/ranks/control_block.h"

enum { SUPERVISOR_POLL_INTERVAL_MS = 200 };

struct rank_process {
    pid_t pid;
    bool ended, stopped;
    int status; /* once it has ended */
    uint32_t heartbeat;
    double unresponsive_seconds;
};

struct supervisor {
    struct control_block *control;
    uint32_t count; /* started so far */
    struct rank_process processes[PROGRAM_MAX_RANKS];
    double checked_at;
};

/* The kernel kills the ranks when the calling thread ends. Call supervisor_stop even if it fails. */
[[nodiscard]] bool supervisor_start(struct supervisor *supervisor, struct control_block *control,
                                    int control_fd, struct error *error);
/* Call at least every SUPERVISOR_POLL_INTERVAL_MS. False, naming it, if a rank has died, failed or missed its
 * heartbeat. */
[[nodiscard]] bool supervisor_check(struct supervisor *supervisor, struct error *failure);
/* Does not wait for them. */
void supervisor_kill(struct supervisor *supervisor);
/* After control_block_close: gives the ranks a few seconds to exit, and kills those that do not. */
void supervisor_stop(struct supervisor *supervisor);

#endif
