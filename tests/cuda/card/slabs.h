/* The tests' copy of copies.c passes the sizes of its slabs through this. */
#ifndef SFIT_TESTS_CUDA_SLABS_H
#define SFIT_TESTS_CUDA_SLABS_H

#include <stdint.h>

int64_t sfit_emulated_slab_bytes(int64_t shipped);
int64_t sfit_emulated_call_elements(int64_t shipped);

#endif
