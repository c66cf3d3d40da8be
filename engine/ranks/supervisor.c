/* When one rank fails its peers wait for it and may fail in turn, so the rank reported is a dead one, else an
 * unresponsive one, else the first that failed. A long step is no missed heartbeat: a worker loop keeps
 * iterating while its back end works, and a back end that makes no progress times out by itself. */
#include "engine/ranks/supervisor.h"

#include <math.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "engine/ranks/worker.h"

enum { EXIT_TIMEOUT_MS = 5000, EXIT_POLL_INTERVAL_MS = 2 };
/* The heartbeat timeout exceeds the back ends' stall timeout by the margin. The short one applies once
 * another rank has failed. */
static const double MIN_HEARTBEAT_TIMEOUT_SECONDS = 7, HEARTBEAT_MARGIN_SECONDS = 2,
                    SHORT_HEARTBEAT_TIMEOUT_SECONDS = 3;

/* A terminal or systemd signals all of them, but the ranks must serve until the daemon has drained. */
static int spawn_rank(pid_t *pid, uint32_t rank, int control_fd)
{
    char rank_text[16], fd_text[16];
    snprintf(rank_text, sizeof rank_text, "%u", rank);
    snprintf(fd_text, sizeof fd_text, "%d", control_fd);
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGINT);
    sigaddset(&blocked, SIGTERM);
    sigaddset(&blocked, SIGHUP);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    int failure = posix_spawn(pid, "/proc/self/exe", nullptr, &attributes,
                              (char *[]){"tokamak", WORKER_COMMAND, rank_text, fd_text, nullptr}, environ);
    posix_spawnattr_destroy(&attributes);
    return failure;
}

bool supervisor_start(struct supervisor *supervisor, struct control_block *control, int control_fd,
                      struct error *error)
{
    *supervisor = (struct supervisor){.control = control, .checked_at = clock_get_seconds()};
    signal(SIGCHLD, SIG_DFL); /* if inherited as ignored, children would be reaped without a status */
    for (uint32_t rank = 0; rank < shard_get_rank_count(control->setup.layout); rank++) {
        int failure = spawn_rank(&supervisor->processes[rank].pid, rank, control_fd);
        if (failure)
            return error_set(error, "cannot start rank %u: %s", rank, strerror(failure));
        supervisor->count++;
    }
    return true;
}

static void poll_process_status(struct rank_process *process)
{
    int status;
    while (!process->ended && waitpid(process->pid, &status, WNOHANG | WUNTRACED | WCONTINUED) > 0) {
        process->stopped = WIFSTOPPED(status);
        process->ended = WIFEXITED(status) || WIFSIGNALED(status);
        process->status = status;
    }
}

static void check_heartbeat(struct rank_process *process, const struct rank_status *status, double seconds)
{
    uint32_t heartbeat = status->heartbeat;
    bool may_be_busy = !status->ready || status->submitting || status->failed_at_ns;
    bool unresponsive = process->stopped || (heartbeat == process->heartbeat && !may_be_busy);
    process->unresponsive_seconds = unresponsive ? process->unresponsive_seconds + seconds : 0;
    process->heartbeat = heartbeat;
}

static bool report_dead_rank(const struct rank_process *process, uint32_t rank, struct error *failure)
{
    if (WIFSIGNALED(process->status))
        return error_set(failure, "rank %u (process %d) died of signal %d (%s)", rank, process->pid,
                         WTERMSIG(process->status), strsignal(WTERMSIG(process->status)));
    return error_set(failure, "rank %u (process %d) died with exit code %d", rank, process->pid,
                     WEXITSTATUS(process->status));
}

bool supervisor_check(struct supervisor *supervisor, struct error *failure)
{
    /* Time that the daemon itself was suspended does not count. */
    double now = clock_get_seconds(),
           seconds = fmin(now - supervisor->checked_at, 2 * SUPERVISOR_POLL_INTERVAL_MS / 1e3);
    supervisor->checked_at = now;
    const struct rank_status *statuses = supervisor->control->ranks, *first_failed = nullptr;
    for (const struct rank_status *status = statuses; status < statuses + supervisor->count; status++)
        if (status->failed_at_ns && (!first_failed || status->failed_at_ns < first_failed->failed_at_ns))
            first_failed = status;
    if (first_failed)
        clock_sleep_ms(
            SUPERVISOR_POLL_INTERVAL_MS); /* a dying rank's sockets close before it can be waited for */

    for (uint32_t rank = 0; rank < supervisor->count; rank++) {
        struct rank_process *process = &supervisor->processes[rank];
        poll_process_status(process);
        if (process->ended)
            return report_dead_rank(process, rank, failure);
        check_heartbeat(process, &statuses[rank], seconds);
    }
    double heartbeat_timeout_seconds =
        fmax(MIN_HEARTBEAT_TIMEOUT_SECONDS,
             supervisor->control->setup.options.stall_timeout_ms / 1e3 + HEARTBEAT_MARGIN_SECONDS);
    for (uint32_t rank = 0; rank < supervisor->count; rank++) {
        const struct rank_process *process = &supervisor->processes[rank];
        if (process->unresponsive_seconds >
            (first_failed ? SHORT_HEARTBEAT_TIMEOUT_SECONDS : heartbeat_timeout_seconds))
            return error_set(failure, "rank %u (process %d) has %s for %.0f s", rank, process->pid,
                             process->stopped ? "been stopped" : "not responded",
                             process->unresponsive_seconds);
    }
    return !first_failed ||
           error_set(failure, "rank %td: %s", first_failed - statuses, first_failed->failure.message);
}

void supervisor_kill(struct supervisor *supervisor)
{
    for (uint32_t rank = 0; rank < supervisor->count; rank++)
        if (!supervisor->processes[rank].ended)
            kill(supervisor->processes[rank].pid, SIGKILL);
}

static void wait_for_exit(struct supervisor *supervisor)
{
    double deadline = clock_get_seconds() + EXIT_TIMEOUT_MS / 1e3;
    for (uint32_t rank = 0; rank < supervisor->count; rank++) {
        struct rank_process *process = &supervisor->processes[rank];
        for (poll_process_status(process); !process->ended && clock_get_seconds() < deadline;
             poll_process_status(process))
            clock_sleep_ms(EXIT_POLL_INTERVAL_MS);
    }
}

void supervisor_stop(struct supervisor *supervisor)
{
    wait_for_exit(supervisor);
    supervisor_kill(supervisor);
    wait_for_exit(supervisor);
}
