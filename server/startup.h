/* Loads the engine, tokenizer and chat template from a model directory. */
#ifndef TOKAMAK_SERVER_STARTUP_H
#define TOKAMAK_SERVER_STARTUP_H

#include "server/service.h"

/* Initializes service->served_model and service->engine, which signals service->wake. On failure neither
 * stays initialized. */
[[nodiscard]] bool startup_load_model(struct service *service, const char *model_directory,
                                      struct error *error);
/* Logs that the daemon is ready, and a request to try. */
void startup_log_ready(const struct service *service, const struct http_socket *socket,
                       double started_seconds);

#endif
