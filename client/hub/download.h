/* One file from the hub, resumed if it was interrupted and checked against its hash. Thread-safe. */
#ifndef TOKAMAK_CLIENT_HUB_DOWNLOAD_H
#define TOKAMAK_CLIENT_HUB_DOWNLOAD_H

#include "client/hub/api.h"

/* Receives the number of the file's bytes that are done. Returns false to cancel. */
struct download_observer {
    bool (*on_progress)(void *context, uint64_t done_bytes);
    void *context;
};

/* Whether `path` has the file's size and, if verify_hash, its hash. `observer` may be nullptr. */
bool download_is_intact(const struct hub_file *file, const char *path, bool verify_hash,
                        const struct download_observer *observer);
/* `path` appears only when complete and verified. A failure keeps what can be resumed. */
[[nodiscard]] bool download_file(const struct hub_environment *environment, const struct hub_file *file,
                                 const char *url, const char *path, const struct download_observer *observer,
                                 struct error *error);

#endif
