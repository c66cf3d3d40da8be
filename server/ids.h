/* Random numbers and ids for requests, responses and seeds. Any thread. Unique, but not cryptographic. */
#ifndef TOKAMAK_SERVER_IDS_H
#define TOKAMAK_SERVER_IDS_H

#include <stdint.h>

enum { IDS_BYTES = 48 };

uint64_t ids_generate_random(void);
/* The prefix, of at most 15 bytes, and 32 hexadecimal digits. */
void ids_generate_string(char id[IDS_BYTES], const char *prefix);

#endif
