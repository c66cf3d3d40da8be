/* Brings a set of files into the selected snapshot, several at a time, under one progress bar. */
#ifndef TOKAMAK_CLIENT_HUB_FETCH_H
#define TOKAMAK_CLIENT_HUB_FETCH_H

#include "client/hub/cache.h"

struct hub_repository {
    const char *name; /* OWNER/MODEL; borrowed */
    struct hub_environment environment;
    struct hub_cache cache;
};

/* Downloads each of `files` that is missing or has the wrong size or, if verify_hashes, the wrong hash.
 * Offline, such a file is an error. The first failure cancels the other downloads, which can be resumed. */
[[nodiscard]] bool hub_fetch_files(const struct hub_repository *repository, const struct hub_listing *files,
                                   bool verify_hashes, struct error *error);

#endif
