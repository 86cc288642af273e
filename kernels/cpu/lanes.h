/* One register of floats, on which the equations of kernels/equations compute in place of a float:
 * it must be included before them. Each lane rounds as a float does, on every instruction set.
 *
 * Loads and stores take the `count` first lanes, and the other lanes load as zero. */
#ifndef SFIT_KERNELS_CPU_LANES_H
#define SFIT_KERNELS_CPU_LANES_H

#ifdef SFIT_EQUATIONS_VALUE_H
#error "include lanes.h before the equations"
#endif
#define SFIT_VALUES_ARE_VECTORS

#include "kernels/tensor.h"

#if defined(__AVX512BW__) && defined(__AVX512VL__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#if LANES > 4
#include <immintrin.h>
#endif

#define LANEWISE static inline __attribute__((always_inline))

typedef float sfit_value __attribute__((vector_size(4 * LANES)));
typedef float unaligned_value __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t lane_words __attribute__((vector_size(4 * LANES)));
typedef uint16_t lane_halves __attribute__((vector_size(2 * LANES), aligned(2)));

LANEWISE sfit_value sfit_all(float value) {
    return value - (sfit_value){0};
}

#if LANES == 16

typedef __mmask16 sfit_mask;

LANEWISE sfit_mask sfit_every(bool truth) {
    return truth ? 0xFFFFU : 0U;
}

LANEWISE sfit_mask first_lanes(int count) {
    return (sfit_mask)((1U << (unsigned)count) - 1U);
}

LANEWISE sfit_mask sfit_at_least(sfit_value a, sfit_value b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
}

LANEWISE sfit_mask sfit_both(sfit_mask a, sfit_mask b) {
    return _kand_mask16(a, b);
}

LANEWISE sfit_mask either(sfit_mask a, sfit_mask b) {
    return _kor_mask16(a, b);
}

LANEWISE sfit_mask but_not(sfit_mask a, sfit_mask b) {
    return _kandn_mask16(b, a);
}

LANEWISE sfit_value sfit_choose(sfit_mask mask, sfit_value yes, sfit_value no) {
    return _mm512_mask_blend_ps(mask, no, yes);
}

#else

typedef int32_t sfit_mask __attribute__((vector_size(4 * LANES)));

LANEWISE sfit_mask sfit_every(bool truth) {
    return (sfit_mask){0} - (int32_t)truth;
}

LANEWISE sfit_mask first_lanes(int count) {
#if LANES == 8
    return (sfit_mask){0, 1, 2, 3, 4, 5, 6, 7} < count;
#else
    return (sfit_mask){0, 1, 2, 3} < count;
#endif
}

LANEWISE sfit_mask sfit_at_least(sfit_value a, sfit_value b) {
    return a >= b;
}

LANEWISE sfit_mask sfit_both(sfit_mask a, sfit_mask b) {
    return a & b;
}

LANEWISE sfit_mask either(sfit_mask a, sfit_mask b) {
    return a | b;
}

LANEWISE sfit_mask but_not(sfit_mask a, sfit_mask b) {
    return a & ~b;
}

LANEWISE sfit_value sfit_choose(sfit_mask mask, sfit_value yes, sfit_value no) {
    return (sfit_value)((mask & (sfit_mask)yes) | (~mask & (sfit_mask)no));
}

#endif

/* Lane i becomes bit i. */
LANEWISE uint32_t bits_of(sfit_mask mask) {
#if LANES == 16
    return mask;
#elif LANES == 8
    return (uint32_t)_mm256_movemask_ps((sfit_value)mask);
#else
    const lane_words bits = (lane_words)mask & (lane_words){1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

LANEWISE sfit_value sfit_magnitude(sfit_value x) {
    return (sfit_value)((lane_words)x & 0x7FFFFFFFU);
}

/* exp(-x) for an x of at least 0, to a few units in the last place: 2^n times Taylor's series of
 * what is left. Beyond 40 it is 0, which keeps slow subnormal numbers out of the gradients. */
LANEWISE sfit_value sfit_exp_minus(sfit_value x) {
    const float rounder =
        12582912.0F; /* a sum with 1.5 * 2^23 has a whole number in its low bits */
    const sfit_value shifted = rounder - 1.44269504F * x;
    const sfit_value n = shifted - rounder;
    const sfit_value r = -x - n * 0.693359375F + n * 2.12194440e-4F; /* ln 2, in two parts */
    const sfit_value tail = 1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720)));
    const sfit_value series = 1.0F + r * (1.0F + r * (0.5F + r * tail));
    const sfit_value power = (sfit_value)(((lane_words)shifted + 127U) << 23U);
    return sfit_choose(sfit_at_least(x, sfit_all(40.0F)), sfit_all(0.0F), series * power);
}

LANEWISE double sum_of_lanes(sfit_value value) {
    double sum = 0.0;
    for (int i = 0; i < LANES; i++) {
        sum += (double)value[i];
    }
    return sum;
}

LANEWISE void add_lanes_to(double *sums, int count, sfit_value value) {
    if (count == LANES) {
#pragma omp simd
        for (int i = 0; i < LANES; i++) {
            sums[i] += (double)value[i];
        }
        return;
    }
    for (int i = 0; i < count; i++) {
        sums[i] += (double)value[i];
    }
}

/* Each is multiplied by `factor` before it is rounded. */
LANEWISE sfit_value load_double_lanes(const double *from, int count, double factor) {
    sfit_value value = {0};
    if (count == LANES) {
#pragma omp simd
        for (int i = 0; i < LANES; i++) {
            value[i] = (float)(from[i] * factor);
        }
        return value;
    }
    for (int i = 0; i < count; i++) {
        value[i] = (float)(from[i] * factor);
    }
    return value;
}

/* ---- Memory -------------------------------------------------------------------------------- */

/* Whether to take the plain access. AVX-512's masked ones cost no more, and save the branch. */
LANEWISE bool is_whole(int count) {
    return LANES < 16 && __builtin_expect(count == LANES, 1);
}

LANEWISE sfit_value load_lanes(const float *from, int count) {
    if (is_whole(count)) {
        return *(const unaligned_value *)from;
    }
#if LANES == 16
    return _mm512_maskz_loadu_ps(first_lanes(count), from);
#elif LANES == 8
    return _mm256_maskload_ps(from, (__m256i)first_lanes(count));
#else
    return (sfit_value){from[0], count > 1 ? from[1] : 0.0F, count > 2 ? from[2] : 0.0F, 0.0F};
#endif
}

LANEWISE void store_lanes(float *to, int count, sfit_value value) {
    if (is_whole(count)) {
        *(unaligned_value *)to = value;
        return;
    }
#if LANES == 16
    _mm512_mask_storeu_ps(to, first_lanes(count), value);
#elif LANES == 8
    __m128 rest = _mm256_castps256_ps128(value); /* AMD's masked store is slower than all this */
    if (count & 4) {
        _mm_storeu_ps(to, rest);
        rest = _mm256_extractf128_ps(value, 1);
    }
    if (count & 2) {
        _mm_storeu_si64(to + (count & 4), _mm_castps_si128(rest));
        rest = _mm_movehl_ps(rest, rest);
    }
    if (count & 1) {
        _mm_store_ss(to + (count & 6), rest);
    }
#else
    for (int i = 0; i < count; i++) {
        to[i] = value[i];
    }
#endif
}

LANEWISE sfit_value load_bf16_lanes(const uint16_t *from, int count) {
    lane_halves halves = {0};
    if (is_whole(count)) {
        halves = *(const lane_halves *)from;
    } else {
#if LANES == 16
        halves = (lane_halves)_mm256_maskz_loadu_epi16(first_lanes(count), from);
#else
        for (int i = 0; i < count; i++) {
            halves[i] = from[i];
        }
#endif
    }
#if LANES == 16
    const lane_words words = (lane_words)_mm512_cvtepu16_epi32((__m256i)halves);
#elif LANES == 8
    const lane_words words = (lane_words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
    const lane_words words = __builtin_convertvector(halves, lane_words);
#endif
    return (sfit_value)(words << 16U);
}

/* To the nearest, and ties to even. Rounding must not carry a NaN into an infinity or a zero. */
LANEWISE void store_bf16_lanes(uint16_t *to, int count, sfit_value value) {
    const lane_words bits = (lane_words)value;
    const sfit_value rounded =
        sfit_choose(sfit_at_least(value, value), (sfit_value)(bits + 0x7FFFU + (bits >> 16U & 1U)),
                    (sfit_value)(bits | 0x400000U));
    const lane_words words = (lane_words)rounded >> 16U;
#if LANES == 16
    const lane_halves halves = (lane_halves)_mm512_cvtepi32_epi16((__m512i)words);
#else
    const lane_halves halves = __builtin_convertvector(words, lane_halves);
#endif
    if (is_whole(count)) {
        *(lane_halves *)to = halves;
        return;
    }
#if LANES == 16
    _mm256_mask_storeu_epi16(to, first_lanes(count), (__m256i)halves);
#else
    for (int i = 0; i < count; i++) {
        to[i] = halves[i];
    }
#endif
}

/* Of whole numbers from 0 to 255. */
LANEWISE void store_byte_lanes(uint8_t *to, int count, sfit_value value) {
#if LANES == 16
    _mm512_mask_cvtepi32_storeu_epi8(to, first_lanes(count), _mm512_cvttps_epi32(value));
#else
    typedef uint8_t lane_bytes __attribute__((vector_size(LANES), aligned(1)));
    const sfit_mask whole = __builtin_convertvector(value, sfit_mask);
#if LANES == 8 /* GCC would narrow the lanes one by one */
    const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)whole),
                                            _mm256_extracti128_si256((__m256i)whole, 1));
    const lane_bytes bytes = (lane_bytes)_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves));
#else
    const lane_bytes bytes = __builtin_convertvector(whole, lane_bytes);
#endif
    if (is_whole(count)) {
        *(lane_bytes *)to = bytes;
        return;
    }
    for (int i = 0; i < count; i++) {
        to[i] = bytes[i];
    }
#endif
}

/* From element `at` of fp32 or bf16 data. */
LANEWISE sfit_value load_real_lanes(const void *data, sfit_storage real, int64_t at, int count) {
    return real == SFIT_F32 ? load_lanes((const float *)data + at, count)
                            : load_bf16_lanes((const uint16_t *)data + at, count);
}

LANEWISE void store_real_lanes(void *data, sfit_storage real, int64_t at, int count,
                               sfit_value value) {
    if (real == SFIT_F32) {
        store_lanes((float *)data + at, count, value);
    } else {
        store_bf16_lanes((uint16_t *)data + at, count, value);
    }
}

/* The element need not exist. */
LANEWISE void prefetch_real(const void *data, sfit_storage real, int64_t at) {
    const uintptr_t address = (uintptr_t)data + (uintptr_t)at * (real == SFIT_F32 ? 4U : 2U);
    __builtin_prefetch((const void *)address); // NOLINT(performance-no-int-to-ptr)
}

#endif
