/* Categories come from utf8proc, through a table of ranges built on first use. */
#include "text/grammar/charset.h"

#include "text/grammar/dfa.h"

#include <pthread.h>
#include <utf8proc.h>

static struct u32_list category_starts;

static void find_category_starts(void)
{
    for (int32_t code = 0; code <= CODE_MAX; code++)
        if (!code || utf8proc_category(code) != utf8proc_category(code - 1))
            u32_list_push(&category_starts, code);
    u32_list_push(&category_starts, CODE_MAX + 1);
}

void charset_add(struct u32_list *set, uint32_t first, uint32_t last)
{
    u32_list_push(set, first);
    u32_list_push(set, last);
}

bool charset_add_category(struct u32_list *set, struct str name)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_category_starts);
    size_t count_before = set->count;
    const uint32_t *starts = category_starts.items;
    for (size_t i = 0; name.size && i + 1 < category_starts.count; i++)
        if (str_starts_with((struct str){utf8proc_category_string((int32_t)starts[i]), 2}, name))
            charset_add(set, starts[i], starts[i + 1] - 1);
    return set->count > count_before;
}

#define ADD_RANGES(set, ...) \
    u32_list_append(set, (uint32_t[]){__VA_ARGS__}, sizeof((uint32_t[]){__VA_ARGS__}) / sizeof(uint32_t))

void charset_add_class(struct u32_list *set, char letter, bool use_superset)
{
    if (letter == 'd') {
        charset_add(set, '0', '9');
        if (use_superset)
            (void)charset_add_category(set, STR("Nd")); /* a valid name */
    } else if (letter == 'w') {
        ADD_RANGES(set, '0', '9', 'A', 'Z', '_', '_', 'a', 'z');
        static const char *const categories[] = {"L", "M", "N", "Pc"};
        for (size_t i = 0; use_superset && i < sizeof categories / sizeof *categories; i++)
            (void)charset_add_category(set, str_from(categories[i])); /* valid names */
    } else if (letter == 's') {
        ADD_RANGES(set, '\t', '\r', ' ', ' ', 0xA0, 0xA0, 0x1680, 0x1680, 0x2000, 0x200A, 0x2028, 0x2029,
                   0x202F, 0x202F, 0x205F, 0x205F, 0x3000, 0x3000);
        if (use_superset)
            ADD_RANGES(set, 0x1C, 0x1F, 0x85, 0x85, 0xFEFF, 0xFEFF);
    } else {
        ADD_RANGES(set, 0, '\n' - 1, '\n' + 1, '\r' - 1, '\r' + 1, 0x2027, 0x202A, CODE_MAX);
        if (use_superset)
            charset_add(set, '\r', CODE_MAX);
    }
}

void charset_normalize(struct u32_list *set)
{
    u32_list_sort_unique(set, 2);
    uint32_t *items = set->items;
    size_t kept = 0;
    for (size_t i = 0; i < set->count; i += 2) {
        if (!kept || items[i] > items[kept - 1] + 1) {
            items[kept++] = items[i];
            items[kept++] = items[i + 1];
        } else if (items[i + 1] > items[kept - 1]) {
            items[kept - 1] = items[i + 1];
        }
    }
    set->count = kept;
}

void charset_invert(struct u32_list *set)
{
    charset_normalize(set);
    struct u32_list inverse = {};
    uint32_t next_code = 0;
    for (size_t i = 0; i < set->count; i += 2) {
        if (next_code < set->items[i])
            charset_add(&inverse, next_code, set->items[i] - 1);
        next_code = set->items[i + 1] + 1;
    }
    if (next_code <= CODE_MAX)
        charset_add(&inverse, next_code, CODE_MAX);
    u32_list_deinit(set);
    *set = inverse;
}

bool charset_has_code(const uint32_t *set, size_t count, uint32_t code)
{
    for (size_t low = 0, high = count / 2; low < high;) {
        size_t middle = (low + high) / 2;
        if (code < set[2 * middle])
            high = middle;
        else if (code > set[2 * middle + 1])
            low = middle + 1;
        else
            return true;
    }
    return false;
}
