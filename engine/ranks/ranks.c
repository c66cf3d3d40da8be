#include "engine/ranks/ranks.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/shared_memory.h"
#include "base/str.h"
#include "engine/ranks/process_group.h"
#include "engine/ranks/supervisor.h"

/* A start in which no rank loads a byte or becomes ready for so long has hung, as NCCL's can. */
static const double START_STALL_SECONDS = 300;

struct ranks {
    struct control_block *control;
    struct supervisor supervisor;
    struct process_group *process_groups[PROGRAM_MAX_RANKS];
    pthread_t watcher;
    bool watched;
    void (*on_failure)(void *context, const struct error *failure);
    void *context;
};

static uint32_t count_process_groups(struct rank_layout layout)
{
    return layout.dp_size / shard_get_process_group_dp_size(layout);
}

static bool spawn_ranks(struct ranks *ranks, int control_fd, struct error *error)
{
    struct control_block *control = ranks->control;
    uint32_t created_count = 0, group_count = count_process_groups(control->setup.layout);
    for (; created_count < group_count; created_count++) {
        control->queues[created_count].memory_fd = shared_memory_create("tokamak-exchange", error);
        if (control->queues[created_count].memory_fd < 0)
            break;
    }
    bool started =
        created_count == group_count && supervisor_start(&ranks->supervisor, control, control_fd, error);
    while (created_count)
        close(control->queues[--created_count].memory_fd);
    return started;
}

static bool report_startup_timeout(const struct control_block *control, struct error *error)
{
    uint32_t rank = 0;
    while (rank + 1 < shard_get_rank_count(control->setup.layout) && control->ranks[rank].ready)
        rank++;
    return error_set(error,
                     "rank %u is not ready, and no rank has made progress for %.0f s; NCCL_DEBUG=INFO shows "
                     "whether they are stuck connecting",
                     rank, START_STALL_SECONDS);
}

static bool wait_until_ready(struct ranks *ranks, const struct backend_options *options, struct error *error)
{
    struct control_block *control = ranks->control;
    uint64_t last_progress = 0;
    for (double progressed_at = clock_get_seconds();;) {
        uint32_t seen = event_count_prepare_wait(&control->status_event), ready = 0, loading = 0,
                 count = ranks->supervisor.count;
        uint64_t loaded_bytes = 0, total_bytes = 0;
        for (const struct rank_status *status = control->ranks; status < control->ranks + count; status++) {
            ready += status->ready;
            loading += status->total_bytes > 0;
            loaded_bytes += status->loaded_bytes;
            total_bytes += status->total_bytes;
        }
        if (!supervisor_check(&ranks->supervisor, error))
            return false;
        if (loading == count && options->progress)
            options->progress(options->progress_context, loaded_bytes, total_bytes);
        if (ready == count)
            return true;
        if (loaded_bytes + ready != last_progress)
            progressed_at = clock_get_seconds();
        last_progress = loaded_bytes + ready;
        if (clock_get_seconds() - progressed_at > START_STALL_SECONDS)
            return report_startup_timeout(control, error);
        event_count_wait(&control->status_event, seen, 0, SUPERVISOR_POLL_INTERVAL_MS);
    }
}

static void log_layout(const struct ranks *ranks, const struct parallel_config *parallel,
                       const struct expert_class *experts)
{
    const struct rank_setup *setup = &ranks->control->setup;
    for (uint32_t rank = 0; rank < ranks->supervisor.count; rank++) {
        const struct backend_info *info = &ranks->control->ranks[rank].info;
        struct buf location = {};
        if (setup->is_gpu)
            buf_printf(&location, "GPU %u, ", setup->devices[rank]);
        log_info("rank %u is process %d on %s%s: %.2f GiB of weights, %u pages", rank,
                 ranks->supervisor.processes[rank].pid, buf_str(&location).data, info->device_name,
                 (double)info->weight_bytes / 0x1p30, info->page_count);
        buf_deinit(&location);
    }
    if (experts->local_expert_count < experts->expert_count)
        log_info("expert parallelism: each rank owns %u of the %u experts%s", experts->local_expert_count,
                 experts->expert_count,
                 setup->layout.expert_parallel ? ""
                                               : ", as slices of them would not be a multiple of 128 wide");
    if (parallel->dp_size * parallel->tp_size == 1)
        log_info("the ranks run no collectives");
    else if (!setup->is_gpu)
        log_info("collectives use shared memory");
    else if (ranks->control->ranks[0].info.has_in_kernel_collectives)
        log_info("collectives run inside the megakernel on the GEMV path, and use NCCL on the GEMM path");
    else
        log_info("collectives use NCCL");
}

struct ranks *ranks_start(const struct rank_setup *setup, const struct program *unsharded,
                          struct error *error)
{
    struct program first_shard;
    if (!shard_program(&first_shard, unsharded, setup->layout, 0, error))
        return nullptr;
    struct parallel_config parallel = first_shard.parallel;
    struct expert_class experts = first_shard.expert_classes[0]; /* zeros in a dense model */
    shard_free(&first_shard);
    int control_fd = shared_memory_create("tokamak-control-block", error);
    if (control_fd < 0)
        return nullptr;
    struct ranks *ranks = memory_alloc(1, sizeof *ranks);
    ranks->control = control_block_create(control_fd, setup, error);
    bool spawned = ranks->control && spawn_ranks(ranks, control_fd, error);
    close(control_fd);
    if (!spawned || !wait_until_ready(ranks, &setup->options, error)) {
        supervisor_kill(&ranks->supervisor);
        ranks_stop(ranks);
        return nullptr;
    }
    for (uint32_t group_index = 0; group_index < count_process_groups(setup->layout); group_index++)
        ranks->process_groups[group_index] = process_group_create(
            ranks->control, group_index, experts.local_expert_count == experts.expert_count);
    log_layout(ranks, &parallel, &experts);
    return ranks;
}

static void *watch_ranks(void *context)
{
    struct ranks *ranks = context;
    struct control_block *control = ranks->control;
    pthread_setname_np(pthread_self(), "tokamak-watch");
    for (;;) {
        uint32_t seen = event_count_prepare_wait(&control->status_event);
        struct error failure;
        bool healthy = supervisor_check(&ranks->supervisor, &failure);
        if (control->closing)
            return nullptr;
        if (!healthy) {
            supervisor_kill(&ranks->supervisor);
            ranks->on_failure(ranks->context, &failure);
            return nullptr;
        }
        event_count_wait(&control->status_event, seen, 0, SUPERVISOR_POLL_INTERVAL_MS);
    }
}

bool ranks_watch(struct ranks *ranks, void (*on_failure)(void *context, const struct error *failure),
                 void *context, struct error *error)
{
    ranks->on_failure = on_failure;
    ranks->context = context;
    int failure = pthread_create(&ranks->watcher, nullptr, watch_ranks, ranks);
    ranks->watched = !failure;
    return !failure || error_set_thread_failure(error, "the thread that monitors the ranks", failure);
}

void ranks_stop(struct ranks *ranks)
{
    if (ranks->control)
        control_block_close(ranks->control);
    if (ranks->watched)
        pthread_join(ranks->watcher, nullptr);
    supervisor_stop(&ranks->supervisor);
    for (uint32_t group_index = 0; group_index < PROGRAM_MAX_RANKS; group_index++)
        process_group_destroy(ranks->process_groups[group_index]);
    if (ranks->control)
        control_block_unmap(ranks->control);
    free(ranks);
}

struct backend *ranks_get_backend(struct ranks *ranks, uint32_t dp_rank)
{
    uint32_t group_dp_size = shard_get_process_group_dp_size(ranks->control->setup.layout);
    return process_group_get_backend(ranks->process_groups[dp_rank / group_dp_size], dp_rank % group_dp_size);
}

void ranks_get_expert_counts(const struct ranks *ranks, uint64_t *counts)
{
    const struct rank_setup *setup = &ranks->control->setup;
    memset(counts, 0, setup->expert_count_entries * sizeof *counts);
    for (uint32_t rank = 0; rank < shard_get_rank_count(setup->layout); rank++) {
        const atomic_ullong *rank_counts = control_block_get_expert_counts(ranks->control, rank);
        for (uint32_t i = 0; i < setup->expert_count_entries; i++)
            counts[i] += atomic_load_explicit(&rank_counts[i], memory_order_relaxed);
    }
}
