/* What the libFuzzer targets share. Each other C file here is one target, whose seed corpus is in
 * seeds/NAME/. A target fails on a sanitizer's finding or on a violated invariant of the code under test. */
#ifndef TOKAMAK_TESTS_FUZZ_FUZZ_H
#define TOKAMAK_TESTS_FUZZ_FUZZ_H

#include "base/json.h"
#include "base/utf8.h"

#include <assert.h>
#include <stdint.h>

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* A message goes into a JSON response or a log. */
static inline void check_message(const struct error *error)
{
    assert(error->message[0] && utf8_is_valid(str_from(error->message)));
}

static inline void check_json(struct str text)
{
    struct error error;
    struct json *json = json_parse(text, &(struct json_limits){.max_depth = JSON_MAX_DEPTH}, &error);
    assert(json);
    json_free(json);
}

#endif
