/* Puts a stored array's values where the model wants them: channels first, and resized as
 * F.interpolate does. Each value is added to the result as it comes, so no frame is ever held, and
 * the zeros that fill most event frames cost next to nothing. */
#ifndef SFIT_DATA_TRANSFORMS_PLACER_H
#define SFIT_DATA_TRANSFORMS_PLACER_H

#include "data/workspace.h"
#include "graph/graph.h"

#define SFIT_MAX_RESIZED_SIDE 4096
#define SFIT_PLACER_PIECE 2048 /* values that it is worth reading at a time */

typedef enum sfit_placed_axis {
    SFIT_AXIS_ROW,
    SFIT_AXIS_STEP,
    SFIT_AXIS_CHANNEL,
    SFIT_AXIS_DOWN,
    SFIT_AXIS_ACROSS,
    SFIT_AXES
} sfit_placed_axis;

/* How one axis is resized; both NULL if it is not. */
typedef struct sfit_scaling {
    struct sfit_blend *blends; /* for each pixel of the result */
    struct sfit_users *users;  /* for each stored pixel */
} sfit_scaling;

typedef struct sfit_placer {
    int64_t sizes[SFIT_AXES]; /* of the stored array */
    bool is_channels_last;
    bool is_column_major; /* it is then given whole, and otherwise from the start of `row` */
    int64_t row, length;  /* the sample, and how many of its steps are wanted */
    sfit_frame frame;
    sfit_resize_mode resampling;
    float *values; /* [length][channels][height][width] */
    /* Set by sfit_placer_begin. */
    sfit_placed_axis order[SFIT_AXES]; /* the fastest first */
    int64_t at[SFIT_AXES];
    sfit_scaling down, across;
} sfit_placer;

/* What resizing to this frame takes of a workspace. */
uint64_t sfit_placer_workspace(sfit_frame frame);

sfit_status sfit_placer_begin(sfit_placer *placer, sfit_workspace *workspace, sfit_error *error);
/* The next values, in the order in which they are stored. */
void sfit_placer_add(sfit_placer *placer, const float *stored, size_t count);

#endif
