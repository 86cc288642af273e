/* Masks: a class for each pixel of the output. Until a sample is finished they are held as floats,
 * like any other targets. */
#ifndef SFIT_DATA_TRANSFORMS_MASK_H
#define SFIT_DATA_TRANSFORMS_MASK_H

#include "data/transforms/augment.h"

/* How stored values stand for classes. A value is a number or, with SFIT_MASK_COLOUR, a colour. */
typedef struct sfit_mask_code {
    int32_t classes;
    const int32_t *values; /* NULL, or each class's */
    bool ignores;
    int32_t ignore_index;
} sfit_mask_code;

/* Finds the class, or `ignore_index`. Returns false if the value stands for neither. */
bool sfit_mask_label(const sfit_mask_code *code, int32_t value, int32_t *label);
/* SFIT_INVALID, with what is wrong with such a value in `what`, and the fix. */
sfit_status sfit_mask_refuse(const sfit_mask_code *code, const char *what, int32_t value,
                             sfit_error *error);

/* Makes labels of an array's values, where they lie. */
sfit_status sfit_mask_translate(const sfit_mask_code *code, const char *what, float *values,
                                uint64_t count, sfit_error *error);
/* Enlarges the box to fill the mask, by the nearest pixel. Clears the workspace. */
sfit_status sfit_mask_crop(sfit_planes mask, sfit_box box, sfit_workspace *workspace,
                           sfit_error *error);
/* Flips and shifts the mask as its input, if the sample is varied, and makes int32 of it. */
void sfit_mask_finish(const sfit_mask_code *code, sfit_planes mask,
                      const sfit_variation *variation);

/* ---- Masks that are images ----------------------------------------------------------------- */

typedef struct sfit_palette {
    uint8_t colours[256][3];
} sfit_palette;

/* The part of an image that became a model's input: its start and size on each axis, across and
 * then down, as shares of the image's. */
typedef struct sfit_view {
    double start[2], size[2];
} sfit_view;

/* Takes the pixels of a mask's file that are nearest to those of the output, as its rows come. */
typedef struct sfit_mask_canvas {
    const sfit_mask_code *code;
    sfit_planes mask;
    sfit_view view;
    /* The codec's to set. */
    bool is_lossy;       /* its values are only near to what was saved */
    bool has_numbers;    /* a pixel's bytes are one number, the highest first, and not a colour */
    int32_t first, step; /* the pixels of a row that are there, if `step` is not 0 */
    /* What was found. */
    bool has_stray, has_one, has_white;
    int32_t stray; /* a value that stands for nothing */
} sfit_mask_canvas;

typedef struct sfit_mask_row {
    const uint8_t *pixels;
    int32_t bytes; /* of each pixel */
    int32_t y, width, height;
    const sfit_palette *palette; /* NULL unless the pixels are indices */
} sfit_mask_row;

void sfit_mask_add_row(sfit_mask_canvas *canvas, sfit_mask_row row);
/* After the last row. `what` names the file. */
sfit_status sfit_mask_check(const sfit_mask_canvas *canvas, const char *what, sfit_error *error);

#endif
