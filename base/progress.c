#include "base/progress.h"

#include <inttypes.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/log_sink.h"
#include "base/utf8.h"

enum { BAR_CELLS = 20, LOG_INTERVAL_SECONDS = 10 };
constexpr double REDRAW_INTERVAL_SECONDS = 0.1;

static void append_statistics(struct buf *line, const struct progress *progress, uint64_t done,
                              uint64_t total)
{
    double elapsed = progress->last_draw_seconds - progress->started_seconds;
    double rate =
        elapsed > 0 && done > progress->initial_done ? (double)(done - progress->initial_done) / elapsed : 0;
    if (total)
        buf_printf(line, "%3d%% ", (int)(100.0 * (double)done / (double)total));
    if (progress->counts_bytes)
        buf_printf(line, "%.1f/%.1f MB, %.1f MB/s", (double)done / 1e6, (double)total / 1e6, rate / 1e6);
    else
        buf_printf(line, "%" PRIu64 "/%" PRIu64 ", %.1f/s", done, total, rate);
    if (rate > 0 && done < total)
        buf_printf(line, ", %.0f s left", (double)(total - done) / rate);
}

/* A line wider than the terminal would wrap, and each redraw would leave a copy behind. */
static void draw_bar(const struct progress *progress, double fraction, struct str statistics)
{
    struct buf line = {};
    buf_printf(&line, "\r%s [", progress->label);
    for (int cell = 1; cell <= BAR_CELLS; cell++)
        buf_push(&line, cell <= fraction * BAR_CELLS ? '#' : '.');
    buf_printf(&line, "] %.*s", STR_ARG(statistics));
    struct winsize window = {};
    size_t columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col : 80;
    buf_truncate(&line, utf8_truncate(buf_str(&line), columns).size); /* "\r" takes no column */
    buf_append(&line, STR("\033[K"));
    log_sink_write(buf_str(&line));
    buf_deinit(&line);
}

void progress_update(struct progress *progress, uint64_t done, uint64_t total)
{
    double now = clock_get_seconds();
    if (progress->started_seconds == 0) {
        progress->started_seconds = progress->last_draw_seconds = now;
        progress->initial_done = done;
    }
    double since_draw_seconds = now - progress->last_draw_seconds;
    bool complete = total && done >= total;
    if (since_draw_seconds < REDRAW_INTERVAL_SECONDS && !complete)
        return;
    bool terminal = log_is_terminal();
    if (!log_is_enabled(LOG_LEVEL_INFO) || (!terminal && since_draw_seconds < LOG_INTERVAL_SECONDS))
        return;

    progress->last_draw_seconds = now;
    struct buf statistics = {};
    append_statistics(&statistics, progress, done, total);
    if (terminal)
        draw_bar(progress, total ? (double)done / (double)total : 0, buf_str(&statistics));
    else
        log_info("%s: %s", progress->label, statistics.data);
    progress->is_drawn = terminal;
    buf_deinit(&statistics);
}

void progress_finish(struct progress *progress)
{
    if (progress->is_drawn)
        log_sink_write(STR("\n"));
    progress->is_drawn = false;
}
