/* Any text is parsed or rejected, and a parsed document round-trips through json_write. */
#include "tests/fuzz/fuzz.h"

static bool reserialize(struct str text, struct buf *out)
{
    struct error error = {};
    struct json *json = json_parse(text, nullptr, &error);
    if (!json) {
        check_message(&error);
        return false;
    }
    json_write(out, json);
    json_free(json);
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct str text = {(const char *)data, size};
    struct buf once = {}, twice = {};
    if (reserialize(text, &once)) {
        bool parsed_again = reserialize(buf_str(&once), &twice);
        assert(utf8_is_valid(text) && parsed_again && str_equal(buf_str(&once), buf_str(&twice)));
    }
    buf_deinit(&once);
    buf_deinit(&twice);
    return 0;
}
