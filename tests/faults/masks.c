/* Slow grammar masks. */
#include <unistd.h>

#include "base/clock.h"
#include "tests/faults/faults.h"
#include "text/grammar.h"

DECLARE_WRAPPER(grammar_matcher_fill_mask);

void wrap_grammar_matcher_fill_mask(struct grammar_matcher *matcher, uint32_t *mask)
{
    if (injected_faults.mask_delay_ms)
        clock_sleep_ms(injected_faults.mask_delay_ms);
    while (injected_faults.mask_lock_path && access(injected_faults.mask_lock_path, F_OK) == 0)
        clock_sleep_ms(1);
    real_grammar_matcher_fill_mask(matcher, mask);
}
