/* Lets the AVX-512 kernels run on a processor that has only AVX2. It is included before each of
 * their sources, and replaces the intrinsics that they use with loops over the lanes. A masked
 * access touches only its own lanes, as the instruction does. An intrinsic that is missing here
 * fails to compile. */
#ifndef SFIT_TESTS_OPS_EMULATED_AVX512_H
#define SFIT_TESTS_OPS_EMULATED_AVX512_H

#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

/* Any register, as lanes of any type. */
typedef union lanes512 {
    __m512 ps;
    __m512i si;
    __m512bh bh;
    __m256i si256;
    __m128i si128;
    float f32[16];
    int32_t i32[16];
    uint32_t u32[16];
    uint16_t u16[32];
    uint8_t u8[64];
} lanes512;

#define EMULATED static __attribute__((noinline, unused))
#define FOR_LANES(count) for (unsigned i = 0; i < (count); i++)
#define AS_LANES(member, value) ((lanes512){.member = (value)})

/* Defines a function whose result has `value` in lane i of its member `lane`. */
#define EACH_LANE(name, parameters, count, lane, value)                                            \
    EMULATED lanes512 name parameters {                                                            \
        lanes512 result = {0};                                                                     \
        FOR_LANES(count) {                                                                         \
            result.lane[i] = (value);                                                              \
        }                                                                                          \
        return result;                                                                             \
    }

/* Likewise, for a mask. */
#define EACH_BIT(name, count, truth)                                                               \
    EMULATED uint64_t name(lanes512 a, lanes512 b) {                                               \
        uint64_t mask = 0;                                                                         \
        FOR_LANES(count) {                                                                         \
            mask |= (uint64_t)(truth) << i;                                                        \
        }                                                                                          \
        return mask;                                                                               \
    }

EMULATED void copy_masked(void *to, const void *from, uint64_t mask, size_t size) {
    for (; mask; mask &= mask - 1) {
        const size_t at = (size_t)__builtin_ctzll(mask) * size;
        memcpy((char *)to + at, (const char *)from + at, size);
    }
}

EMULATED lanes512 load_masked(const void *from, uint64_t mask, size_t size) {
    lanes512 result = {0};
    copy_masked(&result, from, mask, size);
    return result;
}

EMULATED void store_masked(void *to, lanes512 from, uint64_t mask, size_t size) {
    copy_masked(to, &from, mask, size);
}

EMULATED float from_bf16(uint16_t half) {
    return ((lanes512){.u32 = {(uint32_t)half << 16U}}).f32[0];
}

EMULATED uint16_t to_bf16(uint32_t bits) {
    const uint32_t rounded = bits + 0x7FFFU + (bits >> 16U & 1U);
    return (uint16_t)(((bits & 0x7FFFFFFFU) > 0x7F800000U ? bits | 0x400000U : rounded) >> 16U);
}

// clang-format off
EACH_BIT(floats_at_least, 16, a.f32[i] >= b.f32[i])
EACH_BIT(bytes_are_equal, 16, a.u8[i] == b.u8[i])
EACH_BIT(bytes_overlap, 64, (a.u8[i] & b.u8[i]) != 0)
EACH_LANE(blend_floats, (unsigned mask, lanes512 a, lanes512 b), 16, u32, (mask >> i & 1U ? b : a).u32[i])
EACH_LANE(pick_floats, (lanes512 a, lanes512 at, lanes512 b), 16, u32, (at.u32[i] & 16U ? b : a).u32[at.u32[i] & 15U])
EACH_LANE(fuse_floats, (lanes512 a, lanes512 b, lanes512 c), 16, f32, fmaf(a.f32[i], b.f32[i], c.f32[i]))
EACH_LANE(repeat_word, (lanes512 a), 16, u32, a.u32[0])
EACH_LANE(repeat_byte, (char byte), 64, u8, (uint8_t)byte)
EACH_LANE(words_of_bytes, (lanes512 a), 16, u32, a.u8[i])
EACH_LANE(words_of_halves, (lanes512 a), 16, u32, a.u16[i])
EACH_LANE(words_of_floats, (lanes512 a), 16, i32, (int32_t)a.f32[i])
EACH_LANE(floats_of_words, (lanes512 a), 16, f32, (float)a.i32[i])
EACH_LANE(halves_of_words, (lanes512 a), 16, u16, (uint16_t)a.u32[i])
EACH_LANE(bytes_of_words, (lanes512 a), 16, u8, (uint8_t)a.u32[i])
EACH_LANE(bf16_of_floats, (lanes512 high, lanes512 low), 32, u16, to_bf16((i < 16 ? low : high).u32[i % 16]))
EACH_LANE(dot_bf16, (lanes512 sum, lanes512 a, lanes512 b), 16, f32,
          fmaf(from_bf16(a.u16[2 * i]), from_bf16(b.u16[2 * i]),
               fmaf(from_bf16(a.u16[2 * i + 1]), from_bf16(b.u16[2 * i + 1]), sum.f32[i])))

// NOLINTBEGIN(bugprone-reserved-identifier): the names are the compiler's
#define PS(value) AS_LANES(ps, value)
#define SI(value) AS_LANES(si, value)
#define ONLY_GE(how) (sizeof(char[(how) == _CMP_GE_OQ ? 1 : -1]))

/* The compiler's own may be macros. */
#undef _kand_mask16
#undef _kandn_mask16
#undef _kor_mask16
#undef _mm512_cmp_ps_mask
#undef _mm512_mask_blend_ps

#define _kand_mask16(a, b) ((__mmask16)((a) & (b)))
#define _kandn_mask16(a, b) ((__mmask16)(~(a) & (b)))
#define _kor_mask16(a, b) ((__mmask16)((a) | (b)))
#define _mm_cmpeq_epi8_mask(a, b) ((__mmask16)bytes_are_equal(AS_LANES(si128, a), AS_LANES(si128, b)))
#define _mm_maskz_loadu_epi8(mask, from) (load_masked(from, mask, 1).si128)
#define _mm256_maskz_loadu_epi16(mask, from) (load_masked(from, mask, 2).si256)
#define _mm256_mask_storeu_epi16(to, mask, a) store_masked(to, AS_LANES(si256, a), mask, 2)
#define _mm512_maskz_loadu_epi8(mask, from) (load_masked(from, mask, 1).si)
#define _mm512_maskz_loadu_ps(mask, from) (load_masked(from, mask, 4).ps)
#define _mm512_mask_storeu_ps(to, mask, a) store_masked(to, PS(a), mask, 4)
#define _mm512_mask_cvtepi32_storeu_epi8(to, mask, a) store_masked(to, bytes_of_words(SI(a)), mask, 1)
#define _mm512_cmp_ps_mask(a, b, how) ((__mmask16)(ONLY_GE(how) * floats_at_least(PS(a), PS(b))))
#define _mm512_test_epi8_mask(a, b) bytes_overlap(SI(a), SI(b))
#define _mm512_mask_blend_ps(mask, a, b) (blend_floats(mask, PS(a), PS(b)).ps)
#define _mm512_permutex2var_ps(a, at, b) (pick_floats(PS(a), SI(at), PS(b)).ps)
#define _mm512_permutexvar_ps(at, a) (pick_floats(PS(a), SI(at), PS(a)).ps)
#define _mm512_fmadd_ps(a, b, c) (fuse_floats(PS(a), PS(b), PS(c)).ps)
#define _mm512_broadcastss_ps(a) (repeat_word(AS_LANES(si128, (__m128i)(a))).ps)
#define _mm512_set1_epi8(byte) (repeat_byte(byte).si)
#define _mm512_cvtepu8_epi32(a) (words_of_bytes(AS_LANES(si128, a)).si)
#define _mm512_cvtepu16_epi32(a) (words_of_halves(AS_LANES(si256, a)).si)
#define _mm512_cvttps_epi32(a) (words_of_floats(PS(a)).si)
#define _mm512_cvtepi32_ps(a) (floats_of_words(SI(a)).ps)
#define _mm512_cvtepi32_epi16(a) (halves_of_words(SI(a)).si256)
#define _mm512_cvtne2ps_pbh(high, low) (bf16_of_floats(PS(high), PS(low)).bh)
#define _mm512_cvtneps_pbh(a) (bf16_of_floats(PS(a), PS(a)).si256)
#define _mm512_dpbf16_ps(sum, a, b) (dot_bf16(PS(sum), AS_LANES(bh, a), AS_LANES(bh, b)).ps)

/* What the sources ask of the compiler and of the processor. */
#define __AVX512BW__ 1
#define __AVX512VL__ 1
#define __builtin_cpu_supports(feature) 1
#define WITH_BF16
#define always_inline unused /* without optimisation, inlining only slows the compiler */
// NOLINTEND(bugprone-reserved-identifier)
// clang-format on

#endif
