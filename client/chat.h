/* `tokamak chat`: a conversation with a running server, on the terminal. */
#ifndef TOKAMAK_CLIENT_CHAT_H
#define TOKAMAK_CLIENT_CHAT_H

#include "config/table.h"

struct chat_options {
    char *base_url, *model, *api_key;
    char *host;
    uint32_t port;
    char *system_prompt, *quick;
    uint32_t max_tokens; /* 0: the server's default */
    double temperature;  /* negative: the server's default */
};

extern const struct option_table chat_table;

/* Reads messages from standard input until EOF. Responses go to standard output, all else to standard error.
 * On a terminal a failed turn is reported and the chat continues; in a pipe it ends the chat, as a failed
 * write to standard output always does. */
[[nodiscard]] bool chat_run(const struct chat_options *options, struct error *error);

#endif
