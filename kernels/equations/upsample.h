/* Which inputs an upsampled pixel comes from, one axis at a time, for every back end. Coordinates
 * are floats and round as PyTorch's do: that decides which neighbour is the nearest. */
#ifndef SFIT_EQUATIONS_UPSAMPLE_H
#define SFIT_EQUATIONS_UPSAMPLE_H

#include "kernels/op.h"

typedef struct sfit_resampled_axis {
    int32_t inputs, outputs;
    float ratio, offset; /* output o lies at ratio * (o + offset) - offset */
    bool bilinear;
} sfit_resampled_axis;

/* Axis 0 is the height. Like PyTorch, this disregards a scale that leaves the size as it was or,
 * for nearest, just doubles it. (There PyTorch's CPU forward pass departs, on large frames, from
 * its own backward pass.) */
SFIT_INLINE sfit_resampled_axis sfit_resample_axis(const sfit_upsample_args *a, int axis) {
    const int32_t inputs = axis == 0 ? a->x.height : a->x.width;
    const int32_t outputs = axis == 0 ? a->y.height : a->y.width;
    const bool bilinear = a->how.bilinear;
    const bool corners = bilinear && a->how.align_corners;
    sfit_resampled_axis result = {inputs, outputs, (float)(1.0 / a->how.scale[axis]),
                                  bilinear && !corners ? 0.5F : 0.0F, bilinear};
    if (outputs == inputs) {
        result.ratio = 1.0F;
    } else if (corners) {
        result.ratio = outputs > 1 ? (float)(inputs - 1) / (float)(outputs - 1) : 0.0F;
    } else if (!bilinear && outputs - inputs == inputs) {
        result.ratio = 0.5F;
    }
    return result;
}

/* An output is (1 - weight) * input[first] + weight * input[second]. Neither index ever falls as
 * the output's rises. */
typedef struct sfit_taps {
    int32_t first, second;
    float weight;
} sfit_taps;

SFIT_INLINE sfit_taps sfit_taps_of(const sfit_resampled_axis *axis, int32_t output) {
    const float exact = axis->ratio * ((float)output + axis->offset) - axis->offset;
    const float place = exact > 0.0F ? exact : 0.0F;
    const int32_t last = axis->inputs - 1;
    const int32_t first = place < (float)last ? (int32_t)place : last;
    const bool between = axis->bilinear && first < last;
    const sfit_taps taps = {first, between ? first + 1 : first,
                            between ? place - (float)first : 0.0F};
    return taps;
}

SFIT_INLINE float sfit_blend(float first, float second, float weight) {
    return (1.0F - weight) * first + weight * second;
}

/* The outputs that read an input. They are found by asking sfit_taps_of from a close guess on, so
 * the gradient's gather agrees with the forward pass however the coordinates round. */
typedef struct sfit_readers {
    int32_t begin, end;
} sfit_readers;

SFIT_INLINE sfit_readers sfit_readers_of(const sfit_resampled_axis *axis, int32_t input) {
    const float guess = (float)input * (float)axis->outputs / (float)axis->inputs;
    sfit_readers r = {guess < (float)axis->outputs ? (int32_t)guess : axis->outputs, 0};
    while (r.begin > 0 && sfit_taps_of(axis, r.begin - 1).second >= input) {
        r.begin--;
    }
    while (r.begin < axis->outputs && sfit_taps_of(axis, r.begin).second < input) {
        r.begin++;
    }
    r.end = r.begin;
    while (r.end < axis->outputs && sfit_taps_of(axis, r.end).first <= input) {
        r.end++;
    }
    return r;
}

/* The share of an input that is one of the taps. */
SFIT_INLINE float sfit_share_of(sfit_taps taps, int32_t input) {
    return taps.first == input ? 1.0F - taps.weight : taps.weight;
}

/* An input's share in one of its readers. */
SFIT_INLINE float sfit_share_in(const sfit_resampled_axis *axis, int32_t input, int32_t output) {
    return sfit_share_of(sfit_taps_of(axis, output), input);
}

#endif
