/* Masks of 64 spikes, as the spike-driven methods read them. */
#ifndef SFIT_KERNELS_CPU_PRODUCTS_MASKS_H
#define SFIT_KERNELS_CPU_PRODUCTS_MASKS_H

#include "kernels/cpu/products/vectors.h"

enum {
    CHUNK = SFIT_SPIKE_CHUNK
};

typedef uint64_t __attribute__((may_alias)) mask;

/* From 1 to 64 bits, which begin `first` bits into the first word. */
LANEWISE uint64_t bits_from(const uint32_t *words, int first, int count) {
    uint64_t bits = (words[0] | (first + count > 32 ? (uint64_t)words[1] << 32U : 0)) >> first;
    if (first > 0 && first + count > CHUNK) {
        bits |= (uint64_t)words[2] << (CHUNK - first);
    }
    return bits & ~UINT64_C(0) >> (CHUNK - count);
}

/* One binary digit of each of `count` bytes. */
LANEWISE uint64_t digits_of(const uint8_t *bytes, int count, int plane) {
#if LANES == 16
    const __m512i counts = _mm512_maskz_loadu_epi8(~UINT64_C(0) >> (CHUNK - count), bytes);
    return _mm512_test_epi8_mask(counts, _mm512_set1_epi8((char)(1 << plane)));
#else
    uint64_t digits = 0;
    int i = 0;
#if LANES == 8
    for (; i + 32 <= count; i += 32) {
        const __m256i counts = _mm256_loadu_si256((const __m256i *)(bytes + i));
        digits |= (uint64_t)(uint32_t)_mm256_movemask_epi8(_mm256_slli_epi16(counts, 7 - plane))
                  << i;
    }
#endif
    for (; i < count; i++) {
        digits |= (uint64_t)(bytes[i] >> plane & 1) << i;
    }
    return digits;
#endif
}

/* Which of `count` bytes are not 0. */
LANEWISE uint64_t nonzeros_of(const uint8_t *bytes, int count) {
#if LANES == 16
    const __m512i counts = _mm512_maskz_loadu_epi8(~UINT64_C(0) >> (CHUNK - count), bytes);
    return _mm512_test_epi8_mask(counts, counts);
#else
    uint64_t nonzeros = 0;
    int i = 0;
#if LANES == 8
    for (; i + 32 <= count; i += 32) {
        const __m256i counts = _mm256_loadu_si256((const __m256i *)(bytes + i));
        const __m256i zeros = _mm256_cmpeq_epi8(counts, _mm256_setzero_si256());
        nonzeros |= (uint64_t) ~(uint32_t)_mm256_movemask_epi8(zeros) << i;
    }
#endif
    for (; i < count; i++) {
        nonzeros |= (uint64_t)(bytes[i] != 0) << i;
    }
    return nonzeros;
#endif
}

void VARIANT(transpose_masks)(mask masks[CHUNK]);
int64_t VARIANT(count_set_bits)(const void *data, int64_t bytes);

#endif
