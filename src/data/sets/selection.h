/* The samples that a split holds out, in little more than a bit for each sample. */
#ifndef SFIT_DATA_SETS_SELECTION_H
#define SFIT_DATA_SETS_SELECTION_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SFIT_SELECTION_BLOCK 512                         /* samples */
#define SFIT_SELECTION_WORDS (SFIT_SELECTION_BLOCK / 64) /* in a block */

typedef struct sfit_selection {
    uint64_t *words;  /* a set bit is held out; NULL if there is no split */
    uint32_t *before; /* for each block: how many are held out before it */
    size_t blocks;
} sfit_selection;

static inline size_t sfit_selection_blocks(int64_t samples) {
    return (size_t)samples / SFIT_SELECTION_BLOCK + 1;
}

static inline uint64_t sfit_selection_bytes(int64_t samples) {
    return sfit_selection_blocks(samples) * (SFIT_SELECTION_BLOCK / 8 + sizeof(uint32_t));
}

static inline bool sfit_is_selected(const sfit_selection *selection, int64_t sample) {
    return (selection->words[sample / 64] >> (uint64_t)(sample % 64)) & 1U;
}

/* Fills `before` from `words`, and returns how many are held out in all. */
int64_t sfit_selection_index(sfit_selection *selection);

/* The sample that has `rank` others before it among those that are held out, or are not. */
int64_t sfit_selection_find(const sfit_selection *selection, bool is_held, int64_t rank);

#endif
