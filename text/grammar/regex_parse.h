/* A regular expression as a nondeterministic program. */
#ifndef TOKAMAK_TEXT_GRAMMAR_REGEX_PARSE_H
#define TOKAMAK_TEXT_GRAMMAR_REGEX_PARSE_H

#include "text/grammar/intern.h"
#include "text/grammar/regex.h"

enum regex_op {
    REGEX_MATCHED,   /* regardless of the remaining text */
    REGEX_CHARACTER, /* one of the set `argument` */
    REGEX_FORK,      /* also continues at `argument` */
    REGEX_AT_START,
    REGEX_LOOKAHEAD,          /* the program at `argument` matches here */
    REGEX_NEGATIVE_LOOKAHEAD, /* it does not */
};

struct regex_step {
    enum regex_op op;
    uint32_t argument, next;
};

/* Step 0 is the only REGEX_MATCHED. */
struct regex_program {
    struct regex_step *steps;
    size_t count, capacity;
    uint32_t start;
    struct intern_table sets; /* normalized charsets */
};

/* Fills a zeroed program, which the caller releases even after a failure. */
[[nodiscard]] bool regex_parse(struct workspace *workspace, struct str pattern, enum regex_mode mode,
                               struct regex_program *program);
void regex_program_deinit(struct regex_program *program);

#endif
