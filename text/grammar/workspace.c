/* One budget bounds both the time and the memory of a compilation. */
#include "text/grammar/workspace.h"

#include "base/memory.h"
#include "base/str.h"

#include <stdlib.h>

enum { MAX_UNITS = 20 * 1000 * 1000, MAX_TRIAL_UNITS = MAX_UNITS / 8 };

bool workspace_charge(struct workspace *workspace, size_t units)
{
    workspace->used_units += units;
    size_t limit = workspace->trial_limit ? workspace->trial_limit : MAX_UNITS + workspace->extra_units;
    if (workspace->used_units > limit && !workspace->failed) {
        workspace_fail(workspace, "the schema is too large or too complex to enforce");
        workspace->is_exhausted = true;
    }
    return !workspace->failed;
}

bool workspace_begin_trial(struct workspace *workspace)
{
    if (!workspace_charge(workspace, 0))
        return false;
    workspace->trial_limit = workspace->used_units + MAX_TRIAL_UNITS;
    return true;
}

bool workspace_end_trial(struct workspace *workspace)
{
    bool succeeded = !workspace->failed;
    workspace->trial_limit = 0;
    workspace->failed = workspace->is_exhausted = false;
    return succeeded;
}

bool workspace_fail(struct workspace *workspace, const char *format, ...)
{
    if (workspace->failed)
        return false;
    workspace->failed = true;
    struct buf message = {};
    va_list arguments;
    va_start(arguments, format);
    buf_vprintf(&message, format, arguments);
    va_end(arguments);
    error_set(&workspace->error, "%s", buf_str(&message).data);
    buf_deinit(&message);
    return false;
}

void *workspace_alloc(struct workspace *workspace, size_t count, size_t item_bytes)
{
    workspace_charge(workspace, 8 + count * item_bytes / 4);
    MEMORY_RESERVE(workspace->owned, workspace->owned_capacity, workspace->owned_count + 1);
    return workspace->owned[workspace->owned_count++] = memory_alloc(count, item_bytes);
}

void workspace_deinit(struct workspace *workspace)
{
    for (size_t i = 0; i < workspace->owned_count; i++)
        free(workspace->owned[i]);
    free(workspace->owned);
    free(workspace->pattern_dfas);
    intern_deinit(&workspace->patterns);
}
