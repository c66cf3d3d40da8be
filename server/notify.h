/* systemd's readiness protocol (sd_notify). Without NOTIFY_SOCKET in the environment it does nothing. */
#ifndef TOKAMAK_SERVER_NOTIFY_H
#define TOKAMAK_SERVER_NOTIFY_H

#include <stdint.h>

/* Sends lines such as "READY=1". Never blocks; a message that cannot be sent is dropped. */
void notify_send(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* The service manager's maximum interval between "WATCHDOG=1" messages, or 0 if the watchdog is disabled. */
uint64_t notify_get_watchdog_timeout_ms(void);

#endif
