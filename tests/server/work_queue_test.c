/* The order in which a work queue starts its items. */
#include "server/work_queue.h"

#include <criterion/criterion.h>
#include <ctype.h>
#include <string.h>

static char completed[16];

static void do_nothing(void *context)
{
    (void)context;
}

static void record_completion(void *context)
{
    completed[strlen(completed)] = *(const char *)context;
}

Test(work_queue, tenants_take_turns_and_each_keeps_its_order)
{
    static char names[] = "a123bB4c"; /* a letter names its tenant, and a digit is tenant a's */
    struct work_item items[sizeof names - 1];
    uv_loop_t loop;
    struct work_queue queue;
    cr_assert_eq(uv_loop_init(&loop), 0);
    work_queue_init(&queue, WORK_QUEUE_GRAMMAR, &loop);
    queue.limit = 1;
    for (size_t i = 0; names[i]; i++) {
        items[i] = (struct work_item){.run = do_nothing,
                                      .done = record_completion,
                                      .context = &names[i],
                                      .tenant = isdigit(names[i]) ? 'a' : tolower(names[i])};
        work_queue_submit(&queue, &items[i]);
    }
    uv_run(&loop, UV_RUN_DEFAULT);
    cr_assert_str_eq(completed, "a1bc2B34");
    cr_assert_eq(uv_loop_close(&loop), 0);
}
