/* Resizing along one axis, as Pillow's bilinear filter and torchvision's antialiased one do. */
#ifndef SFIT_DATA_TRANSFORMS_TAPS_H
#define SFIT_DATA_TRANSFORMS_TAPS_H

#include "data/workspace.h"

/* The run of an image's pixels that one pixel of the result is made of. */
typedef struct sfit_taps {
    int32_t first, count;
    float *weights;
} sfit_taps;

typedef struct sfit_span {
    int32_t first, size;
} sfit_span;

/* For the pixels in `span`, resized to `resized`, of which the middle `kept` are wanted. NULL if
 * the workspace is exhausted. Enlarging takes under SFIT_TAP_BYTES for each pixel that is kept. */
sfit_taps *sfit_taps_make(sfit_workspace *workspace, sfit_span span, int64_t resized, int32_t kept);

/* The first of the middle `kept` pixels. */
int64_t sfit_crop_start(int64_t resized, int64_t kept);

#define SFIT_TAP_BYTES 32

#endif
