#include "kernels/cpu/products/masks.h"

/* Exchanges the off-diagonal quarters of ever smaller squares. */
void VARIANT(transpose_masks)(mask masks[CHUNK]) {
    uint64_t low = UINT32_MAX;
    UNROLLED for (unsigned half = CHUNK / 2; half > 0; half /= 2) {
        UNROLLED for (unsigned first = 0; first < CHUNK; first += 2 * half) {
            for (unsigned i = first; i < first + half; i++) {
                const uint64_t differences = ((masks[i] >> half) ^ masks[i + half]) & low;
                masks[i] ^= differences << half;
                masks[i + half] ^= differences;
            }
        }
        low ^= low << (half / 2);
    }
}

int64_t VARIANT(count_set_bits)(const void *data, int64_t bytes) {
    const uint8_t *from = data;
    int64_t count = 0;
    int64_t i = 0;
    for (uint64_t word = 0; i + 8 <= bytes; i += 8) {
        memcpy(&word, from + i, sizeof word);
        count += __builtin_popcountll(word);
    }
    for (; i < bytes; i++) {
        count += __builtin_popcount(from[i]);
    }
    return count;
}
