/* The environment variables of Hugging Face's own client. An empty variable counts as unset. */
#ifndef TOKAMAK_CLIENT_HUB_ENVIRONMENT_H
#define TOKAMAK_CLIENT_HUB_ENVIRONMENT_H

#include "base/str.h"

struct hub_environment {
    struct buf endpoint; /* without a trailing slash */
    struct buf cache_directory;
    struct buf token, token_source; /* the source is an option, a variable or a path, for messages */
    const char *offline_variable;   /* the variable that forbids requests, or nullptr */
};

/* `download_directory` and `token` override the environment; either may be nullptr. */
void hub_environment_init(struct hub_environment *environment, const char *download_directory,
                          const char *token);
void hub_environment_deinit(struct hub_environment *environment);

/* Appends the trimmed text of a token or reference file, or nothing if it cannot be read. */
void hub_read_trimmed_file(const char *path, struct buf *out);

#endif
