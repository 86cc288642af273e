/* The small ops around a recurrent map. */
#include "kernels/cpu/patch.h"

/* Fills the part of the patch that `t` covers if its first channel is the patch's `offset`. */
static void load_part(const sfit_tensor *t, int64_t frame, int64_t offset, const sfit_patch *patch,
                      float *values) {
    const int64_t begin = sfit_max(patch->channel, offset);
    const int64_t end = sfit_min(patch->channel + patch->width, offset + t->channels);
    if (t->data && begin < end) {
        const sfit_patch part = {patch->pixel, patch->pixels, (int32_t)(begin - offset),
                                 (int32_t)(end - begin)};
        VARIANT(load_rows)(t, frame, &part, values + (begin - patch->channel), patch->width);
    }
}

void VARIANT(recall)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_recall_args *a = &op->recall;
    const sfit_tensor *x = &a->map.x;
    const sfit_tensor *x2 = &a->map.x2;
    float values[PATCH_FLOATS];
    for (sfit_patch_walk w = walk_begin(&a->map.y, a->map.y.samples, part); walk_next(&w);) {
        const int64_t frame = frame_at(x, w.frame, a->step);
        const float *within =
            x->data && x2->channels == 0 ? patch_within(x, frame, &w.patch) : NULL;
        if (within) {
            VARIANT(store)(&a->map.y, w.frame, &w.patch, within, false);
            continue;
        }
        if (!x->data) {
            fill_floats(values, a->start, (int64_t)w.patch.pixels * w.patch.width);
        }
        load_part(x2, frame_at(x2, w.frame, a->x2_step), 0, &w.patch, values);
        load_part(x, frame, x2->channels, &w.patch, values);
        VARIANT(store)(&a->map.y, w.frame, &w.patch, values, false);
    }
}

void VARIANT(restore)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_recall_args *a = &op->recall;
    const sfit_tensor *y = &a->map.y;
    float values[PATCH_FLOATS];
    for (sfit_patch_walk w = walk_begin(y, y->samples, part); walk_next(&w);) {
        load_part(&a->map.x, w.frame, -(int64_t)a->first_channel, &w.patch, values);
        VARIANT(store)(y, frame_at(y, w.frame, a->step), &w.patch, values, true);
    }
}

void VARIANT(clear_diagonal)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_tensor *y = &op->map.y;
    const sfit_range rows = sfit_share(y->samples, 1, part);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        ((float *)y->data)[sfit_diagonal_index(y, row)] = 0;
    }
}
