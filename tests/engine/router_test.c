#include <criterion/criterion.h>

#include "engine/ranks/router.h"

enum { PAGE_TOKENS = 16, PAGES = 400, PROMPT_TOKENS = 4 * PAGE_TOKENS, SLOTS = 64 };

static struct router *router;

static void create_router(bool prefix_caching)
{
    router = router_create(&(struct router_config){2, SLOTS, PAGE_TOKENS, {PAGES, PAGES}, prefix_caching});
}

static uint32_t route_request(int32_t first_token, struct str salt, uint32_t choice_count, bool keep_live)
{
    int32_t prompt[PROMPT_TOKENS] = {first_token};
    struct engine_request request = {
        .prompt = prompt, .prompt_count = PROMPT_TOKENS, .choice_count = choice_count, .cache_salt = salt};
    uint32_t dp_rank = router_assign_request(router, &request);
    if (!keep_live)
        router_release_request(router, dp_rank, &request);
    return dp_rank;
}

static uint32_t route_and_release(int32_t first_token)
{
    return route_request(first_token, STR(""), 1, false);
}

Test(router, requests_follow_a_prefix_until_its_group_is_overloaded)
{
    create_router(true);
    for (int i = 0; i < 8; i++)
        cr_assert_eq(route_request(1, STR(""), 1, true), 0, "request %d", i);
    for (int i = 0; i < 8; i++)
        cr_assert_eq(route_request(1, STR(""), 1, true), 1, "request %d", i);
    router_destroy(router);
}

Test(router, new_prompts_go_to_the_least_loaded_group)
{
    create_router(true);
    cr_assert_eq(route_request(1, STR(""), 3, true), 0);
    for (int32_t first_token = 2; first_token < 5; first_token++)
        cr_assert_eq(route_request(first_token, STR(""), 1, true), 1);
    cr_assert_eq(route_request(5, STR(""), 1, true), 0);
    router_destroy(router);
}

Test(router, a_prefix_counts_only_with_caching_and_the_same_salt)
{
    create_router(true);
    cr_assert_eq(route_and_release(1), 0);
    cr_assert_eq(route_and_release(1), 0);
    cr_assert_eq(route_request(1, STR("other"), 1, false), 1);
    router_destroy(router);
    create_router(false);
    cr_assert_eq(route_and_release(1), 0);
    cr_assert_eq(route_and_release(1), 1);
    router_destroy(router);
}

Test(router, a_prefix_expires_after_page_count_other_pages)
{
    create_router(true);
    cr_assert_eq(route_and_release(0), 0);
    for (int32_t first_token = 1; first_token <= 2 * PAGES / 4; first_token++)
        cr_assert_eq(route_and_release(first_token), (uint32_t)first_token % 2);
    cr_assert_eq(route_and_release(0), 1);
    router_destroy(router);
}
