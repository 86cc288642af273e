#include "device/cuda/cards.h"

#include "base/error.h"
#include "base/versioned.h"

#include <stdio.h>
#include <strings.h>

#define DEFAULT_CARD "v100-32gb"

// clang-format off
static const sfit_cuda_card CARDS[] = {
    {"m60",         7.43,  160,  4.8,   0,   0}, /* each of the board's two GPUs */
    {"gtx-1070",    7.92,  256,  6.5,   0,   0},
    {"gtx-1080",    7.92,  320,  8.9,   0,   0},
    {"gtx-1080ti", 10.91,  484, 11.3,   0,   0},
    {"p100",       15.89,  732,  9.3,   0,   0},
    {"v100-16gb",  15.77,  900, 15.7,   0, 125},
    {"v100-32gb",  31.74,  900, 15.7,   0, 125},
    {"t4",         14.56,  320,  8.1,   0,  65},
    {"rtx-2070",    7.60,  448,  7.5,   0,  30},
    {"rtx-2080ti", 10.57,  616, 13.4,   0,  54},
    {"rtx-3060",   11.63,  360, 12.7,  13,  25}, /* with 12 GB */
    {"rtx-3070",    7.66,  448, 20.3,  20,  41},
    {"rtx-3080",    9.64,  760, 29.8,  30,  60}, /* with 10 GB */
    {"rtx-3090",   23.56,  936, 35.6,  36,  71},
    {"rtx-4060",    7.62,  272, 15.1,  15,  30},
    {"rtx-4070",   11.60,  504, 29.1,  29,  58},
    {"rtx-4090",   23.52, 1008, 82.6,  83, 165},
    {"a100-40gb",  39.38, 1555, 19.5, 156, 312},
    {"a100-80gb",  79.14, 2039, 19.5, 156, 312},
    {"l4",         21.95,  300, 30.3,  60, 121},
    {"l40s",       44.31,  864, 91.6, 183, 362},
    {"h100",       79.10, 3350, 67.0, 494, 989},
    {"h200",      139.71, 4800, 67.0, 494, 989},
};
// clang-format on

#define CARD_COUNT (sizeof CARDS / sizeof CARDS[0])

sfit_status sfit_cuda_find_card(const char *name, const sfit_cuda_card **card, sfit_error *error) {
    const char *wanted = name ? name : DEFAULT_CARD;
    char known[CARD_COUNT * 16] = "";
    for (size_t i = 0; i < CARD_COUNT; i++) {
        if (strcasecmp(wanted, CARDS[i].name) == 0) {
            *card = &CARDS[i];
            return SFIT_OK;
        }
        const size_t used = strlen(known);
        (void)snprintf(known + used, sizeof known - used, "%s%s", i ? ", " : "", CARDS[i].name);
    }
    return SFIT_FAIL(error, SFIT_INVALID, "unknown card '%s'; the known ones are %s", wanted,
                     known);
}

bool sfit_card(size_t index, sfit_card_info *info) {
    if (index >= CARD_COUNT) {
        return false;
    }
    const sfit_card_info ours = {
        .struct_size = sizeof ours,
        .name = CARDS[index].name,
        .bytes = (uint64_t)(CARDS[index].gib * 1024 * 1024 * 1024),
        .has_bf16 = sfit_cuda_card_has_bf16(&CARDS[index]),
    };
    sfit_versioned_write(info, &ours, sizeof ours);
    return true;
}
