/* Random crops, flips and shifts. What is done to a sample is a function of the seed, the epoch and
 * its index, so no batch size, thread or rank changes it. */
#ifndef SFIT_DATA_TRANSFORMS_AUGMENT_H
#define SFIT_DATA_TRANSFORMS_AUGMENT_H

#include "data/transforms/taps.h"
#include "graph/graph.h"

/* One sample's draws in one epoch. */
typedef struct sfit_variation {
    const sfit_augmentation *augmentation; /* NULL: the sample stays as it is */
    uint64_t key;
    int64_t index;
} sfit_variation;

static inline bool sfit_crops(const sfit_augmentation *augmentation) {
    return augmentation && augmentation->crop_scale[1] > 0;
}

static inline bool sfit_augments(const sfit_augmentation *augmentation) {
    return sfit_crops(augmentation) || augmentation->flip > 0 || augmentation->shift > 0;
}

typedef struct sfit_box {
    sfit_pixel_span across, down;
} sfit_box;

/* The part of a picture to keep, distributed as by torchvision's RandomResizedCrop. */
sfit_box sfit_draw_box(const sfit_variation *variation, int32_t width, int32_t height);

/* `count` planes, one after another. */
typedef struct sfit_planes {
    float *values;
    int64_t count;
    int32_t height, width;
} sfit_planes;

/* The workspace that sfit_crop_planes needs for planes of this frame's size. */
uint64_t sfit_crop_workspace(sfit_frame frame);

/* Enlarges the same box of every plane to fill it. Clears the workspace. */
sfit_status sfit_crop_planes(sfit_planes planes, sfit_box box, sfit_workspace *workspace,
                             sfit_error *error);

/* Flips and then shifts every plane alike. The pixels that enter are `fill`. */
void sfit_move_planes(sfit_planes planes, const sfit_variation *variation, float fill);

#endif
