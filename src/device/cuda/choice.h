/* Choosing how a convolution is done, and in calls of how many frames.
 *
 * In order of preference: the algorithm that the user has named; cuDNN's best, or any on tensor
 * cores, with the call halved until its workspace fits; any other that fits; our plain kernel. */
#ifndef SFIT_DEVICE_CUDA_CHOICE_H
#define SFIT_DEVICE_CUDA_CHOICE_H

#include "device/cuda/dnn.h"

typedef struct sfit_cuda_choice {
    int32_t frames; /* in one call */
    bool plain;     /* our own kernel, and not `method` */
    sfit_cudnn_method method;
    const char *drawback; /* NULL, or why it is likely to be slow */
} sfit_cuda_choice;

/* A set of methods. */
static inline uint64_t sfit_cuda_method_bit(const sfit_cudnn_method *method) {
    return UINT64_C(1) << (((unsigned)method->algorithm * 4U + (unsigned)method->math) % 64U);
}

/* For at most the product's frames, and never a method in `refused`. It cannot fail. `cudnn` has no
 * handle if it is switched off. */
sfit_cuda_choice sfit_cuda_choose(const sfit_cudnn *cudnn, const sfit_cuda_product *product,
                                  uint64_t refused);

/* The choice for a product that has fewer frames than `usual` was made for. */
sfit_cuda_choice sfit_cuda_choose_shorter(const sfit_cudnn *cudnn, const sfit_cuda_product *product,
                                          const sfit_cuda_choice *usual, uint64_t refused);

#endif
