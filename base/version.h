/* The release number. The Makefile reads it from here. */
#ifndef TOKAMAK_BASE_VERSION_H
#define TOKAMAK_BASE_VERSION_H

#define TOKAMAK_VERSION "0.1.0"

#endif
