/* The engine's statistics, as its thread gathers them. */
#ifndef TOKAMAK_ENGINE_STATS_COLLECTOR_H
#define TOKAMAK_ENGINE_STATS_COLLECTOR_H

#include "engine/cost.h"
#include "engine/device.h"
#include "engine/engine.h"
#include "scheduler/scheduler.h"

struct stats_collector {
    struct engine_stats stats;
    const struct program *program;
    struct program_cost cost;
    double recent_bytes, recent_seconds;
    double busy_until;       /* as far as busy_seconds has counted */
    uint64_t *expert_counts; /* nullptr in a dense model */
    uint64_t experts_read_after_step;
    double experts_read_at;
};

void stats_collector_init(struct stats_collector *collector, const struct program *program,
                          struct program_cost cost);
void stats_collector_deinit(struct stats_collector *collector);
/* Call when work arrives after an idle period. */
void stats_collector_mark_busy(struct stats_collector *collector, double now);
void stats_collector_record_step(struct stats_collector *collector, const struct step_load *load,
                                 const struct backend_result *result, double now);
/* Brings `stats` up to date. While steps run, the device's expert counts are read at most once a second. */
void stats_collector_refresh(struct stats_collector *collector, const struct scheduler *scheduler,
                             struct backend *backend, double now);
/* Sets the two imbalances from counts [layer][expert]. */
void stats_compute_expert_imbalance(struct engine_stats *stats, const struct program *program,
                                    const uint64_t *counts);
/* Adds one TP group's statistics to `sum`, except the imbalances. */
void stats_add_group(struct engine_stats *sum, const struct engine_stats *group);

#endif
