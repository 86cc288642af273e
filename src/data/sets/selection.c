#include "data/sets/selection.h"

static int64_t count_before(const sfit_selection *selection, bool is_held, size_t block) {
    const int64_t held = selection->before[block];
    return is_held ? held : (int64_t)block * SFIT_SELECTION_BLOCK - held;
}

int64_t sfit_selection_find(const sfit_selection *selection, bool is_held, int64_t rank) {
    size_t block = 0;
    for (size_t count = selection->blocks; count > 1; count -= count / 2) {
        block += count_before(selection, is_held, block + count / 2) <= rank ? count / 2 : 0;
    }
    rank -= count_before(selection, is_held, block);
    for (size_t at = block * SFIT_SELECTION_WORDS;; at++) {
        uint64_t word = is_held ? selection->words[at] : ~selection->words[at];
        if (rank < __builtin_popcountll(word)) {
            for (; rank > 0; rank--) {
                word &= word - 1;
            }
            return (int64_t)at * 64 + __builtin_ctzll(word);
        }
        rank -= __builtin_popcountll(word);
    }
}

int64_t sfit_selection_index(sfit_selection *selection) {
    uint32_t held = 0;
    for (size_t block = 0; block < selection->blocks; block++) {
        selection->before[block] = held;
        for (size_t i = 0; i < SFIT_SELECTION_WORDS; i++) {
            held +=
                (uint32_t)__builtin_popcountll(selection->words[block * SFIT_SELECTION_WORDS + i]);
        }
    }
    return held;
}
