/* Number literals under bounds. The digit count is limited so that generation terminates. An integer
 * or a multiple has no exponent. A literal is in range whether it is parsed exactly or as a double. */
#ifndef TOKAMAK_TEXT_GRAMMAR_NUMBER_H
#define TOKAMAK_TEXT_GRAMMAR_NUMBER_H

#include "base/json.h"
#include "text/grammar/dfa.h"

enum number_rule {
    NUMBER_MINIMUM,
    NUMBER_EXCLUSIVE_MINIMUM,
    NUMBER_MAXIMUM,
    NUMBER_EXCLUSIVE_MAXIMUM,
    NUMBER_MULTIPLE_OF
};

struct number_limit {
    enum number_rule rule;
    const struct json *value; /* a finite number; above 0 for a multiple */
};

const struct dfa *number_build_dfa(struct workspace *workspace, bool integer,
                                   const struct number_limit *limits, size_t count);
/* Appends a finite number with no exponent and no redundant zero, the form that number_build_dfa accepts. */
void number_write_decimal(struct buf *out, const struct json *number);

#endif
