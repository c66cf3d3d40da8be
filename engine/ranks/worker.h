/* A rank's process, which the daemon starts as `tokamak rank RANK FD`. */
#ifndef TOKAMAK_ENGINE_RANKS_WORKER_H
#define TOKAMAK_ENGINE_RANKS_WORKER_H

#define WORKER_COMMAND "rank"

/* `arguments` are those after the command, and end with nullptr. Returns the exit code. */
int worker_main(char *const *arguments);

#endif
