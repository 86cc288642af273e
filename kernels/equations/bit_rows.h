/* Reading a row of bits from any channel on. */
#ifndef SFIT_EQUATIONS_BIT_ROWS_H
#define SFIT_EQUATIONS_BIT_ROWS_H

#include "kernels/tensor.h"

/* The lowest `count` bits, at most 32, are channels from `first` on, and the rest are 0. Only the
 * words that hold them are touched. */
SFIT_INLINE uint32_t sfit_bits_at(const sfit_tensor *t, int64_t row, int64_t first, int64_t count) {
    if (count <= 0) {
        return 0;
    }
    const int64_t row_words = ((int64_t)t->channels + 31) >> 5;
    const uint32_t *words = (const uint32_t *)t->data + row * row_words + (first >> 5);
    const uint32_t skipped = (uint32_t)first % 32U;
    uint32_t bits = words[0] >> skipped;
    if (skipped > 0 && skipped + sfit_min(count, 32) > 32) {
        bits |= words[1] << (32U - skipped);
    }
    return count < 32 ? bits & ((1U << (uint32_t)count) - 1U) : bits;
}

/* Exchanges bit j of word i with bit i of word j, by swapping ever smaller corners. */
SFIT_INLINE void sfit_transpose_bits(uint32_t words[32]) {
    uint32_t low = 0xFFFFU;
#ifndef __CUDACC__
#pragma GCC unroll 5
#endif
    for (uint32_t size = 16; size > 0; size /= 2, low ^= low << size) {
        for (uint32_t corner = 0; corner < 32; corner += 2 * size) {
            for (uint32_t i = corner; i < corner + size; i++) {
                const uint32_t differing = (words[i] >> size ^ words[i + size]) & low;
                words[i] ^= differing << size;
                words[i + size] ^= differing;
            }
        }
    }
}

#endif
