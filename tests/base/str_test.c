/* Strings, buffers and errors. */
#include <criterion/criterion.h>
#include <string.h>

#include "base/error.h"
#include "base/utf8.h"

Test(str, a_nul_is_an_ordinary_byte)
{
    struct str text = STR("a\0b,c");
    cr_assert_eq(str_find(text, STR("\0b")), 1);
    cr_assert_not(str_is(text, "a"));
    cr_assert(str_equal(str_split(&text, ','), STR("a\0b")));
    cr_assert(str_is(text, "c"));
}

Test(str, the_empty_string_may_have_no_data)
{
    struct str none = {};
    cr_assert(str_equal(none, STR("")) && str_starts_with(STR("a"), none) && str_ends_with(none, none));
    cr_assert_eq(str_find(none, STR("a")), -1);
    cr_assert_eq(str_trim(none).size + str_split(&none, ',').size + str_from(nullptr).size, 0);
}

Test(str, split_keeps_empty_fields_and_trim_keeps_inner_spaces)
{
    struct str rest = STR(",a,,b");
    const char *fields[] = {"", "a", "", "b"};
    for (int i = 0; i < 4; i++)
        cr_assert(str_is(str_split(&rest, ','), fields[i]), "field %d", i);
    cr_assert_eq(rest.size, 0);
    cr_assert(str_is(str_trim(STR(" \t\r\na b\f\v ")), "a b"));
}

Test(buf, can_append_itself_while_it_grows)
{
    struct buf buf = {};
    buf_append(&buf, STR("ab"));
    for (int i = 0; i < 12; i++)
        buf_append(&buf, buf_str(&buf));
    cr_assert_eq(strlen(buf.data), 2 << 12);
    for (size_t i = 0; i < buf.size; i++)
        cr_assert_eq(buf.data[i], "ab"[i % 2]);
    buf_deinit(&buf);
}

Test(buf, stays_terminated_at_every_size)
{
    for (int width = 1; width < 300; width++) {
        struct buf buf = {};
        buf_printf(&buf, "<%*d>", width, 7);
        cr_assert(buf.size == (size_t)width + 2 && str_ends_with(str_from(buf.data), STR("7>")));
        buf_consume(&buf, (size_t)width);
        cr_assert_str_eq(buf.data, "7>");
        buf_truncate(&buf, 1);
        cr_assert_str_eq(buf.data, "7");
        buf_deinit(&buf);
    }
}

Test(error, may_quote_itself_and_is_truncated_at_a_character_boundary)
{
    struct error error;
    error_set(&error, "inner");
    error_set(&error, "(%s)", error.message);
    error_wrap(&error, "outer %d", 1);
    cr_assert_str_eq(error.message, "outer 1: (inner)");
    error_set(&error, "%*s\xE2\x82\xAC", (int)sizeof error.message - 3, "");
    cr_assert_eq(strlen(error.message), sizeof error.message - 3);
}

Test(utf8, every_character_round_trips_and_its_prefixes_are_incomplete)
{
    for (uint32_t code = 0; code <= 0x110000; code++) {
        char bytes[UTF8_MAX_BYTES];
        struct str text = {bytes, utf8_encode(code, bytes)};
        bool exists = code < 0xD800 || (code > 0xDFFF && code <= 0x10FFFF);
        struct utf8_char decoded = utf8_decode(text, 0);
        if (decoded.status != UTF8_OK || decoded.size != text.size ||
            decoded.code != (exists ? code : 0xFFFD) ||
            utf8_get_incomplete_tail_size(str_slice(text, 0, text.size - 1)) != text.size - 1)
            cr_assert_fail("U+%04X", code);
    }
}

/* The counts are those of Python's decode(errors="replace"). */
Test(utf8, each_invalid_sequence_becomes_one_replacement)
{
    const struct {
        const char *bytes;
        size_t replacements;
    } cases[] = {{"\x80", 1},         {"\xC0\x80", 2},         {"\xE0\x80\x80", 3}, {"\xED\xA0\x80", 3},
                 {"\xF0\x9F\x98", 1}, {"\xF4\x90\x80\x80", 4}, {"\xE2\x82\xE2", 2}, {"\xFF\xFE", 2}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct buf out = {};
        utf8_append_repaired(&out, str_from(cases[i].bytes));
        cr_assert_not(utf8_is_valid(str_from(cases[i].bytes)));
        cr_assert(out.size == 3 * cases[i].replacements && utf8_is_valid(buf_str(&out)), "case %zu", i);
        buf_deinit(&out);
    }
}
