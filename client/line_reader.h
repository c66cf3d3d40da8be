/* Messages from standard input. A terminal gets libedit's editing and history, and a bracketed paste joins
 * the current line, newlines included. Other input is read line by line. Main thread only. */
#ifndef TOKAMAK_CLIENT_LINE_READER_H
#define TOKAMAK_CLIENT_LINE_READER_H

#include <histedit.h>

#include "base/str.h"

struct line_reader {
    EditLine *editor; /* nullptr unless standard input is a terminal */
    History *history;
    FILE *terminal;
    char *line;
    size_t line_capacity;
};

/* On a terminal this sets the process's LC_CTYPE to a UTF-8 locale. */
void line_reader_init(struct line_reader *reader);
void line_reader_deinit(struct line_reader *reader);
/* False at the end of input. `line` is valid until the next call. SIGINT and SIGTERM end the process, after
 * the terminal's modes are restored. */
[[nodiscard]] bool line_reader_read_line(struct line_reader *reader, struct str *line);

#endif
