#include "data/transforms/placer.h"

#include <math.h>
#include <string.h>

#include "base/error.h"

/* The stored pixels that one pixel of the result is made of. In every mode, all but the first
 * weigh the same. */
typedef struct sfit_blend {
    int32_t first, end;
    float first_weight, weight;
} blend;

/* The pixels of the result that one stored pixel has a part in. */
typedef struct sfit_users {
    int32_t first, end;
} users;

uint64_t sfit_placer_workspace(sfit_frame frame) {
    return ((uint64_t)frame.height + (uint64_t)frame.width) * sizeof(blend) +
           2 * sizeof(users) * SFIT_MAX_RESIZED_SIDE + 4 * SFIT_WORKSPACE_ALIGNMENT;
}

/* PyTorch finds positions in single precision, which decides ties. */
static blend blend_for(sfit_resize_mode mode, int64_t pixel, int64_t stored, int64_t wanted) {
    const float scale = (float)stored / (float)wanted;
    if (mode == SFIT_RESAMPLE_AREA) {
        const int64_t first = pixel * stored / wanted;
        const int64_t end = ((pixel + 1) * stored + wanted - 1) / wanted;
        const float weight = 1 / (float)(end - first);
        return (blend){(int32_t)first, (int32_t)end, weight, weight};
    }
    const bool is_nearest = mode == SFIT_RESAMPLE_NEAREST;
    const float position =
        is_nearest ? (float)pixel * scale : fmaxf(scale * ((float)pixel + 0.5F) - 0.5F, 0);
    const int32_t first = (int32_t)sfit_min((int64_t)position, stored - 1);
    if (is_nearest || first == stored - 1) {
        return (blend){first, first + 1, 1, 0};
    }
    const float beyond = position - (float)first;
    return (blend){first, first + 2, 1 - beyond, beyond};
}

static sfit_scaling scaling_for(sfit_resize_mode mode, int64_t stored, int32_t wanted,
                                sfit_workspace *workspace) {
    if (stored == wanted) {
        return (sfit_scaling){0};
    }
    const sfit_scaling scaling = {sfit_workspace_take(workspace, (uint64_t)wanted, sizeof(blend)),
                                  sfit_workspace_take(workspace, (uint64_t)stored, sizeof(users))};
    if (!scaling.blends || !scaling.users) {
        return (sfit_scaling){0};
    }
    memset(scaling.users, 0, (size_t)stored * sizeof(users));
    for (int32_t pixel = 0; pixel < wanted; pixel++) {
        scaling.blends[pixel] = blend_for(mode, pixel, stored, wanted);
        for (int32_t i = scaling.blends[pixel].first; i < scaling.blends[pixel].end; i++) {
            users *of = &scaling.users[i];
            *of = (users){of->end ? of->first : pixel, pixel + 1};
        }
    }
    return scaling;
}

static size_t frame_size(const sfit_placer *placer) {
    return (size_t)sfit_frame_elements(placer->frame);
}

sfit_status sfit_placer_begin(sfit_placer *placer, sfit_workspace *workspace, sfit_error *error) {
    static const sfit_placed_axis orders[2][SFIT_AXES] = {
        {SFIT_AXIS_ROW, SFIT_AXIS_STEP, SFIT_AXIS_CHANNEL, SFIT_AXIS_DOWN, SFIT_AXIS_ACROSS},
        {SFIT_AXIS_ROW, SFIT_AXIS_STEP, SFIT_AXIS_DOWN, SFIT_AXIS_ACROSS, SFIT_AXIS_CHANNEL},
    };
    for (size_t i = 0; i < SFIT_AXES; i++) {
        placer->order[i] =
            orders[placer->is_channels_last][placer->is_column_major ? i : SFIT_AXES - 1 - i];
        placer->at[i] = 0;
    }
    placer->at[SFIT_AXIS_ROW] = placer->is_column_major ? 0 : placer->row;
    placer->down = scaling_for(placer->resampling, placer->sizes[SFIT_AXIS_DOWN],
                               placer->frame.height, workspace);
    placer->across = scaling_for(placer->resampling, placer->sizes[SFIT_AXIS_ACROSS],
                                 placer->frame.width, workspace);
    memset(placer->values, 0, (size_t)placer->length * frame_size(placer) * sizeof(float));
    return workspace->exhausted ? SFIT_FAIL_MEMORY(error) : SFIT_OK;
}

static users users_of(const sfit_scaling *scaling, int64_t stored) {
    return scaling->users ? scaling->users[stored] : (users){(int32_t)stored, (int32_t)stored + 1};
}

static float weight_of(const sfit_scaling *scaling, int64_t stored, int32_t pixel) {
    if (!scaling->blends) {
        return 1;
    }
    const blend *made_of = &scaling->blends[pixel];
    return stored == made_of->first ? made_of->first_weight : made_of->weight;
}

static void place(const sfit_placer *placer, float value) {
    const int64_t *at = placer->at;
    const int64_t width = placer->frame.width;
    float *plane = placer->values + (size_t)at[SFIT_AXIS_STEP] * frame_size(placer) +
                   at[SFIT_AXIS_CHANNEL] * placer->frame.height * width;
    const users lines = users_of(&placer->down, at[SFIT_AXIS_DOWN]);
    const users columns = users_of(&placer->across, at[SFIT_AXIS_ACROSS]);
    for (int32_t y = lines.first; y < lines.end; y++) {
        const float share = value * weight_of(&placer->down, at[SFIT_AXIS_DOWN], y);
        for (int32_t x = columns.first; x < columns.end; x++) {
            plane[y * width + x] += share * weight_of(&placer->across, at[SFIT_AXIS_ACROSS], x);
        }
    }
}

void sfit_placer_add(sfit_placer *placer, const float *stored, size_t count) {
    int64_t *at = placer->at;
    for (size_t i = 0; i < count; i++) {
        if (stored[i] != 0 && at[SFIT_AXIS_ROW] == placer->row &&
            at[SFIT_AXIS_STEP] < placer->length) {
            place(placer, stored[i]);
        }
        for (const sfit_placed_axis *axis = placer->order;
             axis < placer->order + SFIT_AXES && ++at[*axis] == placer->sizes[*axis]; axis++) {
            at[*axis] = 0;
        }
    }
}
