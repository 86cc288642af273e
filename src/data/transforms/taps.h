/* Resizing along one axis, as Pillow's bilinear filter and torchvision's antialiased one do. */
#ifndef SFIT_DATA_TRANSFORMS_TAPS_H
#define SFIT_DATA_TRANSFORMS_TAPS_H

#include "data/workspace.h"

/* The run of an image's pixels that one pixel of the result is made of. */
typedef struct sfit_resize_taps {
    int32_t first, count;
    float *weights;
} sfit_resize_taps;

typedef struct sfit_pixel_span {
    int32_t first, size;
} sfit_pixel_span;

/* For the pixels in `span`, resized to `resized`, of which the middle `kept` are wanted. NULL if
 * the workspace is exhausted. Enlarging takes under SFIT_TAP_BYTES for each pixel that is kept. */
sfit_resize_taps *sfit_taps_make(sfit_workspace *workspace, sfit_pixel_span span, int64_t resized,
                                 int32_t kept);

/* The first of the middle `kept` pixels. */
int64_t sfit_crop_start(int64_t resized, int64_t kept);

#define SFIT_TAP_BYTES 32

#endif
