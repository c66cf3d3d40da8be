/* The `tools` of a request, which both the prompt and the output parser read. Any thread. */
#ifndef TOKAMAK_TEXT_TOOLS_H
#define TOKAMAK_TEXT_TOOLS_H

#include "base/json.h"

enum { TOOLS_MAX_COUNT = 1024, TOOL_MAX_NAME_BYTES = 256, TOOL_SHORT_ID_BYTES = 9 };

/* Whether `tools` is absent, null, or a list of functions in OpenAI's shape. The error names the field. */
[[nodiscard]] bool tools_check(const struct json *tools, struct error *error);
/* `tools` must have passed tools_check. */
size_t tools_get_count(const struct json *tools);
const struct json *tools_get_function(const struct json *tools, size_t index);
/* Whether a function's name may contain `byte`. */
bool tool_is_name_byte(char byte);

/* Encodes `bits` as the nine letters and digits that Mistral's templates require in a call id. */
void tool_encode_short_id(uint64_t bits, char id[TOOL_SHORT_ID_BYTES]);

#endif
