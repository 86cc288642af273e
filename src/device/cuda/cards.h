/* The GPUs that the planner has figures for. */
#ifndef SFIT_DEVICE_CUDA_CARDS_H
#define SFIT_DEVICE_CUDA_CARDS_H

#include "spikefit.h"

/* Speeds are the maker's nominal peaks, not measurements. */
typedef struct sfit_cuda_card {
    const char *name;
    double gib;                  /* usable */
    double gigabytes_per_second; /* of its memory */
    double fp32_teraflops;
    double tf32_teraflops;   /* 0 before Ampere, which also brought bf16 */
    double tensor_teraflops; /* dense 16-bit products summed in fp32; 0 before Volta */
} sfit_cuda_card;

/* NULL names the default card. */
sfit_status sfit_cuda_find_card(const char *name, const sfit_cuda_card **card, sfit_error *error);

static inline bool sfit_cuda_card_has_bf16(const sfit_cuda_card *card) {
    return card->tf32_teraflops > 0;
}

#endif
