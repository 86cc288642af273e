/* A net's state before its first step. */
#include "base/error.h"
#include "base/hooks.h"
#include "kernels/equations/random.h"
#include "train/net.h"

typedef struct distribution {
    uint64_t key;
    const sfit_model_tensor_spec *tensor;
} distribution;

/* Each element is a function of its index, so any part of a tensor can be drawn alone. */
static sfit_status draw(void *context, int64_t first, size_t count, float *values,
                        sfit_error *error) {
    (void)error;
    const distribution *d = context;
    const sfit_model_tensor_spec *tensor = d->tensor;
    sfit_draw words = {{0}};
    for (size_t at = 0; at < count; at++) {
        const uint64_t element = (uint64_t)first + at;
        if (tensor->spread != 0 && (at == 0 || element % 4 == 0)) {
            words =
                sfit_philox(d->key, (uint32_t)(element / 4), (uint32_t)(element / 4 >> 32U), 0, 0);
        }
        const float centre = tensor->values ? tensor->values[element] : tensor->centre;
        values[at] = centre + tensor->spread * (2 * sfit_uniform(words.word[element % 4]) - 1);
    }
    return SFIT_OK;
}

static sfit_status clear(sfit_net *net, int32_t buffer, const void *zeros, sfit_error *error) {
    const int64_t bytes =
        buffer == SFIT_NONE ? 0 : sfit_tensor_bytes(&net->plan->step.notes.at[buffer].shape);
    for (int64_t done = 0; done < bytes; done += SFIT_PIECE_BYTES) {
        SFIT_TRY(sfit_net_put(net, buffer, done, zeros,
                              (size_t)sfit_min(SFIT_PIECE_BYTES, bytes - done), error));
    }
    return SFIT_OK;
}

/* The moments start as zeros, and so does the padding between weights. */
static sfit_status clear_state(sfit_net *net, const void *zeros, sfit_error *error) {
    const sfit_executable *step = &net->plan->step;
    for (int32_t parcel = 0; parcel < step->parcels.count; parcel++) {
        SFIT_TRY(clear(net, step->parcels.at[parcel].values, zeros, error));
        for (int at = 0; at < SFIT_MOST_MOMENTS; at++) {
            SFIT_TRY(clear(net, step->parcels.at[parcel].moments[at], zeros, error));
        }
    }
    const sfit_control control = {
        .loss_scale = net->plan->target.real == SFIT_F16 ? SFIT_INITIAL_LOSS_SCALE : 1};
    return sfit_net_put(net, step->control, 0, &control, sizeof control, error);
}

sfit_status sfit_net_initialise(sfit_net *net, sfit_error *error) {
    const sfit_model *model = net->plan->target.model;
    void *zeros = sfit_allocate(sfit_net_hooks(net), 1, SFIT_PIECE_BYTES);
    const sfit_status status = zeros ? clear_state(net, zeros, error) : SFIT_FAIL_MEMORY(error);
    sfit_release(zeros);
    SFIT_TRY(sfit_world_settle(net->world, status, "clearing the optimizer", error));
    for (int32_t tensor = 0; tensor < (int32_t)model->tensor_count; tensor++) {
        distribution weights = {sfit_random_key(net->seed, SFIT_RANDOM_WEIGHTS, (uint32_t)tensor),
                                &model->tensors[tensor]};
        SFIT_TRY(sfit_net_fill(net, (sfit_tensor_part){tensor, SFIT_NONE}, draw, &weights, error));
    }
    return SFIT_OK;
}
