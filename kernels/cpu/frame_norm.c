/* Group norm and layer norm. A region is the pixels that share their sets: a frame, or one pixel.
 * It is summed channel by channel, which vectorises however narrow the groups are, and is still in
 * the cache when it is read again to be normalised. */
#include "kernels/cpu/frame_sizes.h"
#include "kernels/cpu/patch.h"

typedef struct region {
    const sfit_op *op;
    const sfit_frame_norm_args *a;
    int64_t frame, first_pixel, pixels;
    double *affine_sums; /* gamma's, then beta's */
    double *sums;        /* [SFIT_SET_SUMS][channels] */
    float *moments;      /* [the fields of sfit_set_moments][channels] */
} region;

static double *room_of(const sfit_op *op, int32_t part) {
    return (double *)((char *)op->scratch.data +
                      part * sfit_frame_norm_room_bytes(&op->frame_norm));
}

static bool goes_backward(const region *r) {
    return r->op->kind == SFIT_OP_FRAME_NORM_BACKWARD;
}

/* The patch's elements of gamma or beta. */
static void load_affine(const region *r, const sfit_tensor *parameter, float absent,
                        const sfit_patch *patch, float *values) {
    const int64_t stride = r->a->sets.channel_stride;
    if (!parameter->data) {
        fill_floats(values, absent, (int64_t)patch->pixels * patch->width);
        return;
    }
    for (int64_t p = 0; p < patch->pixels; p++, values += patch->width) {
        const float *from = (const float *)parameter->data +
                            sfit_affine_index(&r->a->sets, patch->pixel + p, patch->channel);
        if (stride == 1) {
            put_floats(values, from, patch->width, false);
            continue;
        }
        for (int64_t c = 0; c < patch->width; c++) {
            values[c] = from[c * stride];
        }
    }
}

/* Adds up `values` in one of the sums, and their products with x in the next. */
static void add_sums(const region *r, int first, const sfit_patch *patch, const float *values,
                     const float *x) {
    const int64_t width = patch->width;
    double *plain = r->sums + (int64_t)first * r->a->x.channels + patch->channel;
    double *products = plain + r->a->x.channels;
    for (int64_t p = 0; p < patch->pixels; p++, values += width, x += width) {
        SIMD for (int64_t c = 0; c < width; c++) {
            plain[c] += (double)values[c];
            products[c] += (double)values[c] * (double)x[c];
        }
    }
}

static void sum_patch(const region *r, const sfit_patch *patch) {
    float x[PATCH_FLOATS];
    float g[PATCH_FLOATS];
    float gamma[PATCH_FLOATS] = {0};
    const int64_t count = (int64_t)patch->pixels * patch->width;
    VARIANT(load)(&r->a->x, r->frame, patch, x);
    add_sums(r, SFIT_SUM_X, patch, x, x);
    if (goes_backward(r)) {
        VARIANT(load)(&r->a->y, r->frame, patch, g);
        load_affine(r, &r->a->gamma, 1, patch, gamma);
        SIMD for (int64_t i = 0; i < count; i++) {
            g[i] *= gamma[i];
        }
        add_sums(r, SFIT_SUM_G, patch, g, x);
    }
}

/* By halves, which vectorises and is the same order on every instruction set. */
static double fold(double *terms, int64_t count) {
    for (; count > 1; count -= count / 2) {
        const int64_t half = count / 2;
        SIMD for (int64_t i = 0; i < half; i++) {
            terms[i] += terms[count - half + i];
        }
    }
    return terms[0];
}

static void find_moments(const region *r) {
    const int64_t channels = r->a->x.channels;
    const int64_t width = channels / r->a->sets.groups;
    for (int64_t first = 0; first < channels; first += width) {
        double sums[SFIT_SET_SUMS] = {0};
        for (int64_t kind = 0; kind < (goes_backward(r) ? SFIT_SET_SUMS : SFIT_SUM_G); kind++) {
            sums[kind] = fold(r->sums + kind * channels + first, width);
        }
        const sfit_set_moments m = sfit_set_moments_of(r->a, sums);
        const float fields[] = {m.mean, m.inverse_deviation, m.mean_g, m.mean_g_xhat};
        for (int64_t field = 0; field < 4; field++) {
            fill_floats(r->moments + field * channels + first, fields[field], width);
        }
    }
}

static inline sfit_set_moments moments_at(const float *moments, int64_t channels) {
    return (sfit_set_moments){moments[0], moments[channels], moments[2 * channels],
                              moments[3 * channels]};
}

static void load_xhat(const region *r, const sfit_patch *patch, float *xhat) {
    const float *moments = r->moments + patch->channel;
    const int64_t channels = r->a->x.channels;
    const int64_t width = patch->width;
    VARIANT(load)(&r->a->x, r->frame, patch, xhat);
    for (int64_t p = 0; p < patch->pixels; p++, xhat += width) {
        SIMD for (int64_t c = 0; c < width; c++) {
            xhat[c] = (xhat[c] - moments[c]) * moments[channels + c];
        }
    }
}

static void forward_patch(const region *r, const sfit_patch *patch) {
    float y[PATCH_FLOATS];
    float gamma[PATCH_FLOATS] = {0};
    float beta[PATCH_FLOATS];
    const int64_t count = (int64_t)patch->pixels * patch->width;
    load_xhat(r, patch, y);
    load_affine(r, &r->a->gamma, 1, patch, gamma);
    load_affine(r, &r->a->beta, 0, patch, beta);
    SIMD for (int64_t i = 0; i < count; i++) {
        y[i] = y[i] * gamma[i] + beta[i];
    }
    VARIANT(store)(&r->a->y, r->frame, patch, y, false);
}

SPECIALIZED void add_affine_row(double *gamma, double *beta, int64_t stride, const float *xhat,
                                const float *dy, int64_t width) {
    for (int64_t c = 0; c < width; c++) {
        gamma[c * stride] += (double)(dy[c] * xhat[c]);
        beta[c * stride] += (double)dy[c];
    }
}

static void add_affine_sums(const region *r, const sfit_patch *patch, const float *xhat,
                            const float *dy) {
    const int64_t stride = r->a->sets.channel_stride;
    for (int64_t p = 0; p < patch->pixels; p++, xhat += patch->width, dy += patch->width) {
        double *gamma =
            r->affine_sums + sfit_affine_index(&r->a->sets, patch->pixel + p, patch->channel);
        double *beta = gamma + sfit_frame_norm_parameters(r->a);
        if (stride == 1) {
            add_affine_row(gamma, beta, 1, xhat, dy, patch->width);
        } else {
            add_affine_row(gamma, beta, stride, xhat, dy, patch->width);
        }
    }
}

static void backward_patch(const region *r, const sfit_patch *patch) {
    float xhat[PATCH_FLOATS];
    float d[PATCH_FLOATS];
    float gamma[PATCH_FLOATS] = {0};
    const float *moments = r->moments + patch->channel;
    const int64_t channels = r->a->x.channels;
    const int64_t width = patch->width;
    load_xhat(r, patch, xhat);
    VARIANT(load)(&r->a->y, r->frame, patch, d);
    if (sfit_frame_norm_learns(r->a)) {
        add_affine_sums(r, patch, xhat, d);
    }
    if (!r->a->dx.data) {
        return;
    }
    load_affine(r, &r->a->gamma, 1, patch, gamma);
    for (int64_t row = 0; row < patch->pixels * width; row += width) {
        SIMD for (int64_t c = 0; c < width; c++) {
            d[row + c] = sfit_set_dx(moments_at(moments + c, channels), xhat[row + c],
                                     d[row + c] * gamma[row + c]);
        }
    }
    VARIANT(store)(&r->a->dx, r->frame, patch, d, r->op->accumulate);
}

static void for_patches(const region *r, void (*visit)(const region *r, const sfit_patch *patch)) {
    const int32_t channels = r->a->x.channels;
    const int64_t rows = PATCH_FLOATS / sfit_min(channels, PATCH_WIDTH);
    for (int64_t pixel = 0; pixel < r->pixels; pixel += rows) {
        for (int64_t channel = 0; channel < channels; channel += PATCH_WIDTH) {
            visit(r, &(sfit_patch){r->first_pixel + pixel,
                                   (int32_t)sfit_min(rows, r->pixels - pixel), (int32_t)channel,
                                   (int32_t)sfit_min(PATCH_WIDTH, channels - channel)});
        }
    }
}

void VARIANT(frame_norm)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_frame_norm_args *a = &op->frame_norm;
    const int64_t in_frame = a->sets.each_position ? sfit_pixels(&a->x) : 1;
    const int64_t affine = sfit_frame_norm_learns(a) ? 2 * sfit_frame_norm_parameters(a) : 0;
    const int64_t sums = (int64_t)SFIT_SET_SUMS * a->x.channels;
    double *room = room_of(op, part.index);
    region r = {.op = op,
                .a = a,
                .pixels = sfit_pixels(&a->x) / in_frame,
                .affine_sums = room,
                .sums = room + affine,
                .moments = (float *)(room + affine + sums)};
    memset(room, 0, (size_t)affine * sizeof *room);
    const sfit_range mine = sfit_share(sfit_frames(&a->x) * in_frame, 1, part);
    for (int64_t index = mine.begin; index < mine.end; index++) {
        r.frame = index / in_frame;
        r.first_pixel = index % in_frame;
        memset(r.sums, 0, (size_t)(goes_backward(&r) ? sums : sums / 2) * sizeof *room);
        for_patches(&r, sum_patch);
        find_moments(&r);
        for_patches(&r, goes_backward(&r) ? backward_patch : forward_patch);
    }
}

void VARIANT(join_frame_norm)(const sfit_op *op, int32_t parts) {
    const int64_t count = sfit_frame_norm_parameters(&op->frame_norm);
    float *gradients[] = {op->frame_norm.gamma_gradient.data, op->frame_norm.beta_gradient.data};
    for (int64_t which = 0; which < 2; which++) {
        for (int64_t i = 0; gradients[which] && i < count; i++) {
            double total = (double)gradients[which][i];
            for (int32_t part = 0; part < parts; part++) {
                total += room_of(op, part)[which * count + i];
            }
            gradients[which][i] = (float)total;
        }
    }
}
