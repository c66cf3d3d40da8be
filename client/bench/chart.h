/* A report's curves as SVG. */
#ifndef TOKAMAK_CLIENT_BENCH_CHART_H
#define TOKAMAK_CLIENT_BENCH_CHART_H

#include "client/bench/report.h"

/* One <svg> element: a legend, then a panel for each metric, two to a row. */
void chart_write_svg(const struct bench_report *report, const enum bench_metric *metrics, int metric_count,
                     struct buf *out);
/* Escaped for XML and HTML alike. */
void chart_write_escaped(struct buf *out, const char *text);

#endif
