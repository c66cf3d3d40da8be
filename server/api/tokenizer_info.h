/* The body of GET /tokenizer_info, in vLLM's format: the members of tokenizer_config.json, with each added
 * token reduced to its text, and the chat template in use. */
#ifndef TOKAMAK_SERVER_API_TOKENIZER_INFO_H
#define TOKAMAK_SERVER_API_TOKENIZER_INFO_H

#include "base/error.h"
#include "base/str.h"

/* Reads the file, which may be absent, from `directory`. `chat_template` is empty if there is none. */
[[nodiscard]] bool tokenizer_info_write(const char *directory, struct str chat_template, struct buf *out,
                                        struct error *error);

#endif
