/* A next page's query lies within its Link header, and a safe name cannot leave its directory. */
#include <stdlib.h>

#include "client/hub/syntax.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *copy = str_copy((struct str){(const char *)data, size});
    struct str text = {copy, size}, query = hub_find_next_page_query(text);
    assert(!query.size || (query.data > copy && query.data + query.size < copy + size));
    if (hub_is_safe_name(text, SIZE_MAX))
        assert(copy[0] != '/' && copy[0] != '.' && str_find(text, STR("/.")) < 0);
    free(copy);
    return 0;
}
