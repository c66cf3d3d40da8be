/* Ctrl-C as a flag, for a client that has something to finish first. A second one ends the process. */
#ifndef TOKAMAK_CLIENT_INTERRUPT_H
#define TOKAMAK_CLIENT_INTERRUPT_H

/* Clears the flag and catches the next SIGINT or SIGTERM, which also interrupts a blocking call. */
void interrupt_install_handler(void);
/* Restores the default action of both signals. */
void interrupt_restore_default(void);
bool interrupt_is_requested(void);
/* After interrupt_restore_default: ends the process with the signal that was caught, if any. */
void interrupt_raise_if_requested(void);

#endif
