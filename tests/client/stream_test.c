/* Reading a server's events, with no server. */
#include <criterion/criterion.h>
#include <string.h>

#include "client/api.h"

#define EVENT(choice) "data: {\"choices\":[{" choice "}]}\n\n"
#define ROLE EVENT("\"delta\":{\"role\":\"assistant\",\"content\":\"\"}")
#define STOP EVENT("\"delta\":{},\"finish_reason\":\"stop\"")

static void append_delta(void *context, const struct api_delta *delta)
{
    buf_printf(context, "[%.*s|%.*s]", STR_ARG(delta->reasoning), STR_ARG(delta->content));
}

Test(stream, parses_identically_at_every_split_offset)
{
    struct str bytes = STR(": ping\n\n" ROLE EVENT(
        "\"delta\":{\"reasoning_content\":\"hm\"}") "event: x\r\ndata:{\"choices\":\r\ndata: "
                                                    "[{\"delta\":{\"content\":\"\xC3\xA9\"}}]}\r\n\r\n" STOP
                                                    "data: "
                                                    "{\"choices\":[],\"usage\":{\"prompt_tokens\":9,"
                                                    "\"completion_tokens\":5}}");
    for (size_t split_offset = 0; split_offset <= bytes.size; split_offset++) {
        struct buf deltas = {};
        struct error error;
        struct api_stream stream = {.on_delta = append_delta, .context = &deltas};
        api_stream_feed(&stream, str_slice(bytes, 0, split_offset));
        api_stream_feed(&stream, str_slice(bytes, split_offset, bytes.size));
        cr_assert(api_stream_end(&stream, CURLE_OK, &error), "%s", error.message);
        cr_assert_str_eq(deltas.data, "[hm|][|\xC3\xA9]");
        cr_assert(stream.prompt_tokens == 9 && stream.output_tokens == 5);
        buf_deinit(&deltas);
    }
}

Test(stream, empty_text_is_a_token_only_from_a_known_server_and_a_role_never_is)
{
    for (uint64_t is_known_server = 0; is_known_server < 2; is_known_server++) {
        struct buf deltas = {};
        struct error error;
        struct api_stream stream = {
            .on_delta = append_delta, .context = &deltas, .empty_text_is_token = is_known_server};
        api_stream_feed(&stream, STR(ROLE));
        cr_assert_eq(stream.first_seconds, 0);
        api_stream_feed(&stream, STR(EVENT("\"text\":\"\"") STOP));
        cr_assert(api_stream_end(&stream, CURLE_OK, &error));
        cr_assert_eq(stream.delta_count, is_known_server);
        buf_deinit(&deltas);
    }
}

Test(stream, an_incomplete_response_is_a_failure)
{
    const char *cases[][2] = {
        {EVENT("\"text\":\"a\""), "ended before"},
        {ROLE "data: [DONE]\n\n", "ended before"},
        {"data: {\"error\":{\"message\":\"broke\"}}\n\ndata: [DONE]\n\n", "broke"},
        {EVENT("\"text\":\"a\",\"finish_reason\":\"abort\""), "aborted"},
        {"data: {\n\n" STOP, "not JSON"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct buf deltas = {};
        struct error error;
        struct api_stream stream = {.on_delta = append_delta, .context = &deltas};
        api_stream_feed(&stream, str_from(cases[i][0]));
        cr_assert_not(api_stream_end(&stream, CURLE_OK, &error), "case %zu", i);
        cr_expect(strstr(error.message, cases[i][1]), "%s", error.message);
        buf_deinit(&deltas);
    }
}
