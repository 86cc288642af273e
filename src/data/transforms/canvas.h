/* Turns an image's rows into a model's input: converted, resized, cropped and normalised as by
 * torchvision. Resizing is linear, so each row is added to the result as it comes, in any order,
 * and no image is ever held. Pixels that never come are black. */
#ifndef SFIT_DATA_TRANSFORMS_CANVAS_H
#define SFIT_DATA_TRANSFORMS_CANVAS_H

#include "data/pool.h"
#include "data/transforms/mask.h"

#define SFIT_IMAGE_MAX_SIDE 32768
#define SFIT_IMAGE_MAX_PIXELS (INT64_C(1) << 28)

/* SFIT_INVALID, with the reason alone, for an image that is empty or past the limits. */
sfit_status sfit_image_check_size(int64_t width, int64_t height, sfit_error *error);

typedef struct sfit_image_target {
    int32_t channels, height, width; /* 1 or 3 channels */
    float mean[3], std[3];
} sfit_image_target;

typedef struct sfit_canvas {
    const sfit_image_target *target;
    sfit_workspace *workspace;
    sfit_pool *pool;          /* for the codecs that cannot use the workspace */
    float *values;            /* [channels][height][width] */
    sfit_variation variation; /* its crop takes the place of the one in the centre */
    sfit_mask_canvas *mask;   /* NULL, or where the rows go in place of `target` and `values` */
    /* Set by sfit_canvas_begin. */
    sfit_view view;
    int32_t width, height;           /* the image's */
    uint8_t *row;                    /* for the codec to fill: room for 4 bytes a pixel */
    sfit_resize_taps *across, *down; /* NULL if the image is taken as it is */
    float *narrowed;                 /* one row, resized across */
    int64_t rows_added;
} sfit_canvas;

sfit_status sfit_canvas_begin(sfit_canvas *canvas, int64_t width, int64_t height,
                              sfit_error *error);

/* Adds `canvas->row`, of grey (1 channel) or RGB (3) pixels, as row `y`. May overwrite it. */
void sfit_canvas_add_row(sfit_canvas *canvas, int32_t y, int32_t channels);

/* The same for a row of indices. */
void sfit_canvas_add_indexed_row(sfit_canvas *canvas, int32_t y, const sfit_palette *palette);

void sfit_canvas_finish(sfit_canvas *canvas);

#endif
