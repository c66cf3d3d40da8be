/* The words have no merges, so a text is encoded as bytes unless it is one whole word. */
#include "tests/text/toy_tokenizer.h"

#include "base/json.h"

#include <criterion/criterion.h>

/* Chosen to cross the boundaries of strings, escapes, characters and tags. */
static const char *const WORDS[] = {"▁the",
                                    "▁cat",
                                    "ab",
                                    "abc",
                                    "abab",
                                    "aaaaaaa",
                                    "éé",
                                    "中文",
                                    "😀😀",
                                    "\":",
                                    "\":▁\"",
                                    "\",",
                                    "\"}",
                                    "{\"",
                                    "a\"",
                                    "ab\",\"",
                                    "\\n",
                                    "\\u00",
                                    "a\\",
                                    "\n▁▁",
                                    "],",
                                    "12",
                                    "0.5",
                                    "-1e",
                                    "true",
                                    "</",
                                    "p>",
                                    "x</p>y",
                                    "\n</p>",
                                    "call>",
                                    "<call>{",
                                    "!!",
                                    "a!!b",
                                    "@a.",
                                    "a-b",
                                    "\u2028\u2028",
                                    "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa",
                                    "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"};

struct tokenizer *parse_test_tokenizer(struct buf *json)
{
    struct error error;
    struct tokenizer *tokenizer = tokenizer_parse(buf_str(json), &error);
    cr_assert(tokenizer, "%s", error.message);
    buf_deinit(json);
    return tokenizer;
}

struct tokenizer *toy_tokenizer_create(void)
{
    struct buf json = {};
    buf_append(&json,
               STR("{\"added_tokens\":[{\"content\":\"<s>\",\"special\":true},"
                   "{\"content\":\"<call>\",\"special\":true}],"
                   "\"decoder\":{\"type\":\"Sequence\",\"decoders\":["
                   "{\"type\":\"Replace\",\"pattern\":{\"String\":\"▁\"},\"content\":\" \"},"
                   "{\"type\":\"ByteFallback\"},{\"type\":\"Fuse\"},"
                   "{\"type\":\"Strip\",\"content\":\" \",\"start\":1,\"stop\":0}]},"
                   "\"model\":{\"byte_fallback\":true,\"ignore_merges\":true,\"merges\":[],\"vocab\":{"));
    for (unsigned byte = 0; byte < 256; byte++)
        buf_printf(&json, "\"<0x%02X>\":%u,", byte, byte);
    for (size_t i = 0; i < sizeof WORDS / sizeof *WORDS; i++) {
        json_write_string(&json, str_from(WORDS[i]));
        buf_printf(&json, ":%zu,", 256 + i);
    }
    buf_truncate(&json, json.size - 1);
    buf_append(&json, STR("}}}"));
    return parse_test_tokenizer(&json);
}
