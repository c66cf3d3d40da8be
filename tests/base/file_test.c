/* Files and the log. Each test runs in its own temporary directory. */
#include <criterion/criterion.h>
#include <ftw.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/json.h"
#include "base/log.h"

static char directory[] = "/tmp/tokamak-test-XXXXXX";
static struct error error;
static struct buf text;

static void enter_directory(void)
{
    cr_assert(mkdtemp(directory) && chdir(directory) == 0);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *position)
{
    (void)status, (void)kind, (void)position;
    return remove(path);
}

static void remove_directory(void)
{
    buf_deinit(&text);
    nftw(directory, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

TestSuite(file, .init = enter_directory, .fini = remove_directory);
TestSuite(log, .init = enter_directory, .fini = remove_directory);

Test(file, a_failed_read_names_the_file_and_changes_nothing)
{
    cr_assert(file_create_directories("a/b/", &error) && file_write("a/b/c",
                                                                    STR("12\0"
                                                                        "45"),
                                                                    &error));
    cr_assert(file_read("a/b/c", 5, &text, &error));
    cr_assert_not(file_read("a/b/c", 4, &text, &error));
    cr_assert_str_eq(error.message, "cannot read a/b/c: it is larger than the limit of 4 bytes");
    cr_assert_not(file_read("/dev/zero", 1 << 20, &text, &error));
    cr_assert_not(file_read("a", 1 << 20, &text, &error));
    cr_assert_str_eq(error.message, "cannot read a: Is a directory");
    cr_assert(str_equal(buf_str(&text), STR("12\0"
                                            "45")));
    cr_assert_not(file_create_directories("a/b/c/d", &error));
    cr_assert(strstr(error.message, "a/b/c:"), "%s", error.message);
}

Test(file, text_from_windows_becomes_utf8)
{
    const struct str saved[] = {STR("\xEF\xBB\xBFx\xF0\x9F\x98\x80"), STR("\xFF\xFEx\0\x3D\xD8\0\xDE"),
                                STR("\xFE\xFF\0x\xD8\x3D\xDE\0")};
    for (int i = 0; i < 3; i++) {
        buf_truncate(&text, 0);
        cr_assert(file_write("saved", saved[i], &error) && file_read_text("saved", 100, &text, &error));
        cr_assert_str_eq(text.data, "x\xF0\x9F\x98\x80");
    }
}

Test(file, write_follows_a_symlink_and_reports_a_full_disk)
{
    cr_assert(symlink("target", "link") == 0 && file_write("link", STR("new"), &error));
    cr_assert(file_read("target", 100, &text, &error) && str_is(buf_str(&text), "new"));
    cr_assert_not(file_write("/dev/full", STR("x"), &error));
    cr_assert_str_eq(error.message, "cannot write /dev/full: No space left on device");
}

static void log_line_needing_escapes(enum log_format format)
{
    const struct log_field fields[] = {{"user", "a b\n", 0}, {"n", nullptr, 1e12}, {"bad", nullptr, NAN}};
    cr_assert(freopen("log", "w", stderr));
    log_configure(LOG_LEVEL_WARNING, format);
    log_info("below the minimum level");
    log_write_fields(LOG_LEVEL_WARNING, "one\nline\033", fields, 3);
    fflush(stderr);
    cr_assert(file_read("log", 1000, &text, &error));
}

Test(log, no_text_can_forge_a_line)
{
    log_line_needing_escapes(LOG_FORMAT_TEXT);
    cr_assert_str_eq(strchr(text.data, ' '),
                     " warning: one\\nline\\x1b user=\"a b\\n\" n=1000000000000 bad=null\n");
}

Test(log, a_json_line_is_one_object)
{
    log_line_needing_escapes(LOG_FORMAT_JSON);
    struct json *line = json_parse(buf_str(&text), nullptr, &error);
    cr_assert(json_equals_string(json_get(line, "message"), "one\nline\033"), "%s", text.data);
    cr_assert(json_equals_string(json_get(line, "user"), "a b\n") &&
              json_equals_string(json_get(line, "level"), "warning"));
    json_free(line);
}
