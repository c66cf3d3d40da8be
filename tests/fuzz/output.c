/* The first line is a request (see tests/support/marker_model.h) whose template's syntax is inferred. The
 * rest is generated text, which must parse the same however it is split. */
#include "tests/fuzz/fuzz.h"
#include "tests/support/marker_model.h"
#include "tests/support/transcript.h"

static void check_parser(struct transcript_options options, struct str text)
{
    struct buf unsplit = {}, split = {};
    transcript_record(options, text, nullptr, &unsplit);
    transcript_record(options, text, &(struct rng){text.size}, &split);
    assert(str_equal(buf_str(&unsplit), buf_str(&split)));
    assert(str_find(buf_str(&unsplit), STR("|BROKEN")) < 0 || str_find(text, STR("BROKEN")) >= 0);
    buf_deinit(&unsplit);
    buf_deinit(&split);
}

/* Without a plan, the output is the text up to the stop string. */
static void check_stop(const struct stop_table *stops, struct str stop_string, struct str text)
{
    struct buf transcript = {}, expected = {};
    transcript_record((struct transcript_options){.stops = stops}, text, &(struct rng){text.size},
                      &transcript);
    ptrdiff_t at = stop_string.size > 0 ? str_find(text, stop_string) : -1;
    text.size = at < 0 ? text.size : (size_t)at;
    buf_append(&expected, text.size > 0 ? STR("|content:") : STR(""));
    buf_append(&expected, text);
    buf_append(&expected, at < 0 ? STR("") : STR("|stop:0"));
    assert(str_equal(buf_str(&transcript), buf_str(&expected)));
    buf_deinit(&transcript);
    buf_deinit(&expected);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error error = {};
    struct str rest = {(const char *)data, size};
    struct json *body = json_parse(str_split(&rest, '\n'), nullptr, &error);
    struct output_request request = marker_model_parse_request(body);
    struct output_format *format = body ? marker_model_create_format(body, nullptr, &error) : nullptr;
    struct output_plan *plan = format ? output_plan_create(format, &request, &error) : nullptr;
    struct str stop_string = json_get_string(json_get(body, "stop"));
    struct stop_table *stops = stop_table_create(&stop_string, 1, false);
    struct buf text = {};
    utf8_append_repaired(&text, rest);
    if (plan) {
        check_parser((struct transcript_options){plan, stops, size % 2}, buf_str(&text));
        check_stop(stops, stop_string, buf_str(&text));
    } else {
        check_message(&error);
    }
    buf_deinit(&text);
    stop_table_destroy(stops);
    output_plan_destroy(plan);
    output_format_destroy(format);
    json_free(body);
    return 0;
}
