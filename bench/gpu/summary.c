#include "bench/gpu/summary.h"

#include <math.h>
#include <string.h>

constexpr uint32_t MAX_OP_NAMES = 32;

struct time_range {
    double first, mean, last;
};

struct kind_total {
    const char *name;
    uint32_t count;
    struct time_range marks[MARKS];
};

static struct time_range get_time_range(const struct trace *trace, uint32_t op, enum trace_mark mark,
                                        double start_us)
{
    struct time_range time_range = {INFINITY, 0, -INFINITY};
    uint32_t count = 0;
    for (uint32_t sm = 0; sm < trace->sm_count; sm++) {
        uint64_t time_ns = trace_get_mark_ns(trace, op, sm, mark);
        if (!time_ns)
            continue;
        double us = (double)(int64_t)(time_ns - trace->begin_ns) / 1e3 - start_us;
        time_range =
            (struct time_range){fmin(time_range.first, us), time_range.mean + us, fmax(time_range.last, us)};
        count++;
    }
    time_range.mean /= count;
    return count ? time_range : (struct time_range){};
}

void summary_print_trace(const struct trace *trace)
{
    static const char *const MARK_NAMES[MARKS] = {"begin", "ready", "done", "end"};
    struct kind_total totals[MAX_OP_NAMES] = {};
    double start_us = 0;
    for (uint32_t op = 0; op < trace->op_count; op++) {
        struct kind_total *total = totals;
        while (total->count && strcmp(total->name, trace->ops->names[op]) != 0 &&
               total < totals + MAX_OP_NAMES - 1)
            total++;
        total->name = trace->ops->names[op];
        total->count++;
        for (int mark = MARK_READY; mark < MARKS; mark++) {
            struct time_range time_range = get_time_range(trace, op, mark, start_us),
                              *sum = &total->marks[mark];
            *sum = (struct time_range){sum->first + time_range.first, sum->mean + time_range.mean,
                                       sum->last + time_range.last};
        }
        start_us += get_time_range(trace, op, MARK_END, start_us).last;
    }
    for (const struct kind_total *total = totals; total < totals + MAX_OP_NAMES && total->count; total++) {
        printf("  %-11s %4.1f%%", total->name, 100 * total->marks[MARK_END].last / start_us);
        for (int mark = MARK_READY; mark < MARKS; mark++)
            printf(" | %s %.1f %.1f %.1f", MARK_NAMES[mark], total->marks[mark].first / total->count,
                   total->marks[mark].mean / total->count, total->marks[mark].last / total->count);
        putchar('\n');
    }
}
