/* A submitted request: the engine's own copy of it, and what each thread keeps for it. */
#ifndef TOKAMAK_ENGINE_REQUEST_HANDLE_H
#define TOKAMAK_ENGINE_REQUEST_HANDLE_H

#include <stddef.h>

#include "engine/engine.h"
#include "scheduler/scheduler.h"

struct mask_task;

struct request_handle {
    /* Fixed. */
    struct engine_request request;
    uint32_t dp_rank;
    void *storage; /* of the request's arrays and strings */

    /* The event loop's. */
    struct request_handle *previous, *next;
    bool released;
    bool *closed; /* for each choice: it has finished or was cancelled */

    /* The engine thread's. */
    struct scheduler_job *job;
    struct mask_task *
        *mask_tasks; /* for each choice, from its first mask to its end; nullptr with no grammar */
};

[[nodiscard]] bool request_handle_validate(const struct engine_info *info,
                                           const struct engine_request *request, struct error *error);
/* The request must have passed request_handle_validate. */
struct request_handle *request_handle_create(const struct engine_info *info,
                                             const struct engine_request *request);
void request_handle_destroy(struct request_handle *handle);

/* `request` is a handle's own. */
static inline struct request_handle *request_handle_from_request(const struct engine_request *request)
{
    return (struct request_handle *)((const char *)request - offsetof(struct request_handle, request));
}

#endif
