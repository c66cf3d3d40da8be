#include "client/hub/syntax.h"

#include <string.h>

bool hub_is_hex(struct str text, size_t digit_count)
{
    return text.size == digit_count && strspn(text.data, "0123456789abcdef") == digit_count;
}

bool hub_is_safe_name(struct str name, size_t max_parts)
{
    static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-/";
    if (!name.size || strspn(name.data, allowed) != name.size || str_ends_with(name, STR("/")))
        return false;
    for (size_t part_count = 1; name.size; part_count++) {
        struct str part = str_split(&name, '/');
        if (part_count > max_parts || !part.size || part.data[0] == '.')
            return false;
    }
    return true;
}

void hub_append_replacing_slashes(struct buf *out, const char *name, struct str replacement)
{
    for (struct str rest = str_from(name); rest.size;) {
        buf_append(out, str_split(&rest, '/'));
        buf_append(out, rest.size ? replacement : STR(""));
    }
}

struct str hub_find_next_page_query(struct str link_header)
{
    while (link_header.size) {
        struct str parameters = str_split(&link_header, '<'), url = str_split(&parameters, '>');
        if (str_find(parameters, STR("rel=\"next\"")) >= 0 || str_find(parameters, STR("rel=next")) >= 0) {
            str_split(&url, '?');
            return url;
        }
    }
    return STR("");
}
