/* Stop strings, compared with a reference search of the unsplit text. */
#include "base/memory.h"
#include "base/utf8.h"
#include "tests/support/transcript.h"
#include "text/output/stop.h"

#include <criterion/criterion.h>
#include <inttypes.h>
#include <stdlib.h>

static struct stop_matcher *create_matcher(const struct str *stops, size_t count, bool include_stop)
{
    struct stop_matcher *matcher = memory_alloc(1, sizeof *matcher);
    stop_matcher_init(matcher, stop_table_create(stops, count, include_stop));
    return matcher;
}

static void destroy_matcher(struct stop_matcher *matcher)
{
    stop_table_destroy((struct stop_table *)matcher->table);
    stop_matcher_deinit(matcher);
    free(matcher);
}

static void check_feed(struct stop_matcher *matcher, const char *fragment, bool armed, int match_index,
                       const char *expected)
{
    struct buf released = {};
    matcher->is_armed = armed;
    cr_assert_eq(stop_matcher_feed(matcher, str_from(fragment), false, &released), match_index, "after '%s'",
                 fragment);
    cr_assert_str_eq(buf_str(&released).data, expected);
    buf_deinit(&released);
}

Test(stop, a_stop_string_prefix_is_buffered)
{
    struct stop_matcher *matcher = create_matcher(&STR("END."), 1, false);
    check_feed(matcher, "one E", true, -1, "one ");
    check_feed(matcher, "N", true, -1, "");
    check_feed(matcher, "E", true, -1, "EN");
    check_feed(matcher, "ND", true, -1, "");
    check_feed(matcher, ". two", true, 0, "");
    check_feed(matcher, "three", true, 0, "");
    destroy_matcher(matcher);
}

Test(stop, finish_flushes_the_buffered_text)
{
    struct stop_matcher *matcher = create_matcher((struct str[]){STR(""), STR("END")}, 2, false);
    struct buf released = {};
    check_feed(matcher, "an EN", true, -1, "an ");
    stop_matcher_flush(matcher, &released);
    cr_assert_str_eq(released.data, "EN");
    buf_deinit(&released);
    destroy_matcher(matcher);
}

Test(stop, a_match_inside_a_token_truncates_it)
{
    struct stop_matcher *matcher = create_matcher((struct str[]){STR("five"), STR("wo")}, 2, true);
    check_feed(matcher, "one two five", true, 1, "one two");
    destroy_matcher(matcher);
}

Test(stop, a_match_before_min_tokens_is_text)
{
    struct stop_matcher *matcher = create_matcher(&STR("ab"), 1, false);
    check_feed(matcher, "abxa", false, -1, "abx");
    check_feed(matcher, "b", true, 0, "");
    destroy_matcher(matcher);
}

Test(stop, hidden_text_matches_and_is_not_released)
{
    struct stop_matcher *matcher = create_matcher(&STR("<s>user"), 1, false);
    struct buf released = {};
    cr_assert_eq(stop_matcher_feed(matcher, STR("<s>"), true, &released), -1);
    check_feed(matcher, "us!", true, -1, "us!");
    cr_assert_eq(stop_matcher_feed(matcher, STR("<s>"), true, &released), -1);
    check_feed(matcher, "user", true, 0, "");
    cr_assert_eq(released.size, 0);
    destroy_matcher(matcher);
}

enum { STOP_COUNT = 3 };

static void add_letters(struct buf *text, struct rng *rng, uint32_t count)
{
    const struct str letters[] = {STR("a"), STR("a"), STR("b"), STR("é"), STR("è"), STR("\0")};
    while (count-- > 0)
        buf_append(text, letters[rng_next_in_range(rng, 0, 5)]);
}

/* Truncates `text` and returns the index of the longest of the strings that end first. */
static int find_stop_reference(struct str *text, const struct str *stops, bool include_stop)
{
    for (size_t end = 1; end <= text->size; end++) {
        int best = -1;
        for (int i = 0; i < STOP_COUNT; i++)
            if (str_ends_with(str_slice(*text, 0, end), stops[i]) &&
                (best < 0 || stops[i].size > stops[best].size))
                best = i;
        if (best >= 0) {
            text->size = include_stop ? end : end - stops[best].size;
            return best;
        }
    }
    return -1;
}

Test(stop, any_split_stops_at_the_same_offset)
{
    int matches = 0;
    enum { SEED_COUNT = 20000 };
    for (uint64_t seed = 0; seed < SEED_COUNT; seed++) {
        struct rng rng = {seed};
        struct buf words[STOP_COUNT] = {}, text = {}, released = {};
        struct str stops[STOP_COUNT];
        for (int i = 0; i < STOP_COUNT; i++) {
            add_letters(&words[i], &rng, rng_next_in_range(&rng, 2, 6));
            stops[i] = buf_str(&words[i]);
        }
        add_letters(&text, &rng, rng_next_in_range(&rng, 0, 40));
        bool include_stop = rng_next_bool(&rng, 0.3);
        struct stop_matcher *matcher = create_matcher(stops, STOP_COUNT, include_stop);
        int match_index = -1;
        bool is_valid_utf8 = true;
        for (struct str rest = buf_str(&text); rest.size > 0;) {
            match_index =
                stop_matcher_feed(matcher, transcript_take_fragment(&rest, &rng, 6), false, &released);
            is_valid_utf8 &= utf8_is_valid(buf_str(&released));
        }
        stop_matcher_flush(matcher, &released);

        struct str expected = buf_str(&text);
        if (match_index != find_stop_reference(&expected, stops, include_stop) ||
            !str_equal(buf_str(&released), expected) || !is_valid_utf8)
            cr_assert_fail("seed %" PRIu64, seed);
        matches += match_index >= 0;
        destroy_matcher(matcher);
        for (int i = 0; i < STOP_COUNT; i++)
            buf_deinit(&words[i]);
        buf_deinit(&text);
        buf_deinit(&released);
    }
    cr_assert(matches > SEED_COUNT / 4 && matches < SEED_COUNT * 3 / 4, "%d matches", matches);
}
