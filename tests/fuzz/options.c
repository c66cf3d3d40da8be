/* Any text is parsed or rejected: as a YAML file, and with each line as an argument and as a variable. */
#include "tests/fuzz/fuzz.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "config/layer.h"
#include "config/options.h"

static void read_as_file(struct option_layer *layer, struct str text)
{
    int fd = memfd_create("options", 0);
    ssize_t written_bytes = write(fd, text.data, text.size);
    assert(written_bytes == (ssize_t)text.size);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    option_layer_read_file(layer, path);
    close(fd);
}

/* Calls the layers' readers directly: options_parse would open the files that the input names. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    enum { MAX_LINES = 32 };
    struct str text = {(const char *)data, size}, rest = text;
    char *lines[MAX_LINES + 1] = {};
    for (size_t i = 0; rest.size && i < MAX_LINES; i++)
        lines[i] = str_copy(str_split(&rest, '\n'));

    struct options options = {};
    struct option_report report = {};
    struct option_layer layer;
    option_layer_init(&layer, &serve_table, &options, &report);
    read_as_file(&layer, text);
    option_layer_read_variables(&layer, lines);
    option_layer_read_flags(&layer, lines);
    option_layer_finish(&layer);
    if (options.hf_overrides) {
        struct error error;
        struct json *object = option_parse_json_object(str_from(options.hf_overrides), &error);
        assert(object);
        json_free(object);
    }
    for (uint32_t i = 0; i < options.api_key.count; i++)
        assert(options.api_key.items[i][0]);

    option_report_deinit(&report);
    options_deinit(&serve_table, &options);
    for (char **line = lines; *line; line++)
        free(*line);
    return 0;
}
