#include "client/output.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

static int first_errno;

void output_flush(void)
{
    /* If only the error indicator is set, errno is still that of the caller's failed write. */
    if ((fflush(stdout) != 0 || ferror(stdout)) && !first_errno)
        first_errno = errno ? errno : EIO;
}

bool output_check(struct error *error)
{
    output_flush();
    return !first_errno || error_set(error, "cannot write to standard output: %s", strerror(first_errno));
}
