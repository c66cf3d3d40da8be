#include "client/interrupt.h"

#include <signal.h>
#include <stddef.h>
#include <unistd.h>

static volatile sig_atomic_t caught_signal;

static void on_signal(int signal_number)
{
    caught_signal = signal_number;
}

static void set_handler(void (*handler)(int))
{
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESETHAND};
    sigaction(SIGINT, &action, nullptr);
    sigaction(SIGTERM, &action, nullptr);
}

void interrupt_install_handler(void)
{
    caught_signal = 0;
    set_handler(on_signal);
}

void interrupt_restore_default(void)
{
    set_handler(SIG_DFL);
}

bool interrupt_is_requested(void)
{
    return caught_signal != 0;
}

void interrupt_raise_if_requested(void)
{
    if (!caught_signal)
        return;
    raise(caught_signal);
    _exit(128 + caught_signal); /* PID 1 survives the signal */
}
