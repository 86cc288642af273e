/* Size arithmetic that cannot wrap. A result that overflows sticks at SFIT_TOO_BIG through any
 * further sum or product, so one test at the end of a computation checks all of it. */
#ifndef SFIT_BASE_CHECKED_H
#define SFIT_BASE_CHECKED_H

#include <stdint.h>

#define SFIT_TOO_BIG UINT64_MAX

static inline uint64_t sfit_add(uint64_t a, uint64_t b) {
    uint64_t sum = 0;
    return __builtin_add_overflow(a, b, &sum) ? SFIT_TOO_BIG : sum;
}

static inline uint64_t sfit_mul(uint64_t a, uint64_t b) {
    uint64_t product = 0;
    return __builtin_mul_overflow(a, b, &product) ? SFIT_TOO_BIG : product;
}

static inline uint64_t sfit_min_size(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline uint64_t sfit_max_size(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static inline uint64_t sfit_round_up(uint64_t size, uint64_t multiple) {
    return sfit_add(size, (multiple - size % multiple) % multiple);
}

#endif
