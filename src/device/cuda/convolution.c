/* `prepare` makes a choice for each distinct op at its largest extents. A launch covers its frames
 * with calls of the chosen size, and a shorter one for the rest. */
#include "device/cuda/convolution.h"

#include "device/cuda/choice.h"
#include "device/cuda/results.h"

#include <stdio.h>
#include <string.h>

/* All but the number of frames that decides which algorithms can serve. It has no padding. */
typedef struct problem {
    int64_t scratch_bytes;
    int32_t kind, x_storage, weight_storage;
    int32_t height, width, inputs, outputs, groups;
    sfit_window window;
    int32_t gaps[2];
} problem;

typedef struct sfit_cuda_prepared {
    problem problem;
    int64_t frames;
    sfit_cuda_product slab; /* a whole one, without data */
    sfit_cuda_choice choice;
    uint64_t refused;
    cudnnStatus_t last_refusal;
} prepared;

static problem problem_of(const sfit_op *op) {
    const sfit_conv_args *conv = &op->conv;
    return (problem){
        .scratch_bytes = op->scratch_bytes,
        .kind = op->kind,
        .x_storage = conv->x.storage,
        .weight_storage = conv->weight.storage,
        .height = conv->x.height,
        .width = conv->x.width,
        .inputs = conv->x.channels,
        .outputs = conv->y.channels,
        .groups = sfit_conv_groups(conv),
        .window = conv->window,
        .gaps = {conv->gaps[0], conv->gaps[1]},
    };
}

/* The one for the fewest frames that are enough; NULL if there is none. */
static prepared *look_up(const sfit_cuda_convolution *self, const sfit_op *op) {
    const problem wanted = problem_of(op);
    prepared *best = NULL;
    for (size_t i = 0; i < self->count; i++) {
        prepared *p = &self->prepared[i];
        if (p->frames >= sfit_frames(&op->conv.y) && (!best || p->frames < best->frames) &&
            memcmp(&p->problem, &wanted, sizeof wanted) == 0) {
            best = p;
        }
    }
    return best;
}

/* ---- Reporting ----------------------------------------------------------------------------- */

static void describe(const sfit_cuda_convolution *self, const prepared *p,
                     sfit_algorithm_info *info) {
    static const char *const passes[] = {"forward", "input gradient", "weight gradient"};
    const problem *q = &p->problem;
    const sfit_cuda_choice *choice = &p->choice;
    info->pass = passes[sfit_cuda_pass(q->kind)];
    snprintf(info->shape, sizeof info->shape,
             "%dx%dx%d to %d, kernel %dx%d, stride %dx%d, dilation %dx%d, groups %d", q->inputs,
             q->height, q->width, q->outputs, q->window.size[0], q->window.size[1],
             q->window.stride[0], q->window.stride[1], q->gaps[0] + 1, q->gaps[1] + 1, q->groups);
    info->name = choice->plain ? "plain" : sfit_cudnn_name(q->kind, choice->method.algorithm);
    info->tensor_cores = choice->method.tensor_cores;
    info->frames = p->frames;
    info->frames_per_call = choice->frames;
    info->workspace_bytes = choice->method.workspace_bytes;
    if (p->refused) {
        snprintf(info->note, sizeof info->note, "cuDNN refused an earlier choice with %s",
                 self->context->api->cudnnGetErrorString(p->last_refusal));
    } else if (choice->drawback) {
        snprintf(info->note, sizeof info->note, "%s", choice->drawback);
    }
}

bool sfit_cuda_convolution_describe(const sfit_cuda_convolution *self, size_t index,
                                    sfit_algorithm_info *info) {
    if (index < self->count) {
        describe(self, &self->prepared[index], info);
    }
    return index < self->count;
}

static void choose(const sfit_cuda_convolution *self, prepared *p) {
    sfit_algorithm_info info = SFIT_INIT(sfit_algorithm_info);
    p->choice = sfit_cuda_choose(&self->cudnn, &p->slab, p->refused);
    describe(self, p, &info);
    sfit_log(self->context->hooks, info.note[0] ? SFIT_LOG_WARNING : SFIT_LOG_INFO,
             "the %s pass of the convolution %s uses the algorithm %s%s%s", info.pass, info.shape,
             info.name, info.note[0] ? ", because " : "", info.note);
}

/* ---- Preparing ----------------------------------------------------------------------------- */

static sfit_cuda_product slab_of(const sfit_op *op, const sfit_cuda_copies *copies) {
    sfit_cuda_product slab = {
        .kind = op->kind,
        .conv = op->conv,
        .workspace_bytes = op->scratch_bytes - copies->workspace_offset,
    };
    slab.conv.x = copies->x.tensor;
    slab.conv.y = copies->y.tensor;
    slab.conv.weight = copies->weight.tensor;
    return slab;
}

sfit_status sfit_cuda_convolution_prepare(sfit_cuda_convolution *self, const sfit_op *op,
                                          sfit_error *error) {
    sfit_cuda_copies copies;
    SFIT_TRY(sfit_cuda_place_copies(self->context, op, &copies, error));
    const prepared *known = look_up(self, op);
    if (known && known->frames == sfit_frames(&op->conv.y)) {
        return SFIT_OK;
    }
    prepared *grown =
        sfit_resize(self->context->hooks, self->prepared, self->count + 1, sizeof *grown);
    if (!grown) {
        return SFIT_FAIL_MEMORY(error);
    }
    self->prepared = grown;
    grown[self->count] = (prepared){.problem = problem_of(op),
                                    .frames = sfit_frames(&op->conv.y),
                                    .slab = slab_of(op, &copies)};
    choose(self, &grown[self->count++]);
    return SFIT_OK;
}

/* ---- Launching ----------------------------------------------------------------------------- */

typedef struct launch {
    sfit_cuda_convolution *self;
    const sfit_op *op;
    prepared *prepared;
    sfit_cuda_copies copies;
    sfit_cuda_slab operands[3]; /* y, x and the weights: each at the pass that computes it */
    bool capturing;
} launch;

static sfit_cuda_product frame_product(launch *l, int64_t first, int64_t frames) {
    const sfit_op *op = l->op;
    l->operands[0] = sfit_cuda_slab_of(op, &op->conv.y, &l->copies.y, first, frames);
    l->operands[1] = sfit_cuda_slab_of(op, &op->conv.x, &l->copies.x, first, frames);
    sfit_cuda_product product = l->prepared->slab;
    product.conv.y = l->operands[0].seen;
    product.conv.x = l->operands[1].seen;
    product.conv.weight = l->operands[2].seen;
    product.workspace = sfit_cuda_workspace(op, &l->copies);
    return product;
}

/* Whether a failed call has certainly left its result as it was, or need not have. */
static bool can_be_repeated(const sfit_cuda_product *product, cudnnStatus_t status) {
    const int category = CUDNN_STATUS_CATEGORY(status);
    return !product->accumulate || category == CUDNN_STATUS_NOT_SUPPORTED ||
           category == CUDNN_STATUS_BAD_PARAM;
}

/* `*done` is false after a refusal, which has changed the choice. */
static sfit_status compute(const launch *l, const sfit_cuda_product *product,
                           const sfit_cuda_choice *choice, bool *done, sfit_error *error) {
    const sfit_cuda_context *context = l->self->context;
    *done = true;
    if (choice->plain) {
        return sfit_cuda_check(context->api, sfit_cuda_convolve(product, context->stream),
                               "launching the plain convolution", error);
    }
    const cudnnStatus_t status = sfit_cudnn_run(&l->self->cudnn, product, &choice->method);
    if (status == CUDNN_STATUS_SUCCESS || l->capturing || !can_be_repeated(product, status)) {
        return sfit_cudnn_check(context->api, status, "cuDNN's convolution", error);
    }
    *done = false;
    l->self->refusals++;
    l->prepared->refused |= sfit_cuda_method_bit(&choice->method);
    l->prepared->last_refusal = status;
    choose(l->self, l->prepared);
    return SFIT_OK;
}

/* Makes one call from frame `*first` on, and moves that past the frames that are then done. */
static sfit_status advance(launch *l, int64_t *first, sfit_error *error) {
    const sfit_op *op = l->op;
    const sfit_cuda_context *context = l->self->context;
    const int pass = sfit_cuda_pass(op->kind);
    const int64_t left = sfit_frames(&op->conv.y) - *first;
    sfit_cuda_choice choice = l->prepared->choice;
    if (left < choice.frames) {
        const sfit_cuda_product rest = frame_product(l, *first, left);
        choice = sfit_cuda_choose_shorter(&l->self->cudnn, &rest, &l->prepared->choice,
                                          l->prepared->refused);
    }
    sfit_cuda_product product = frame_product(l, *first, choice.frames);
    for (int input = 0; input < 2; input++) {
        if (input != pass) {
            SFIT_TRY(sfit_cuda_slab_fetch(context, &l->operands[input], error));
        }
    }
    const sfit_cuda_slab *result = &l->operands[pass];
    const bool accumulate =
        op->accumulate || (sfit_cuda_is_weight_gradient(op->kind) && *first > 0);
    bool done = false;
    product.accumulate = accumulate && !result->copied;
    SFIT_TRY(compute(l, &product, &choice, &done, error));
    if (!done) {
        return SFIT_OK;
    }
    *first += choice.frames;
    return sfit_cuda_slab_deliver(context, result, op->kind == SFIT_OP_CONV ? op : NULL, accumulate,
                                  error);
}

sfit_status sfit_cuda_convolution_launch(sfit_cuda_convolution *self, const sfit_op *op,
                                         bool capturing, sfit_error *error) {
    const sfit_tensor *weight = &op->conv.weight;
    const bool for_weights = sfit_cuda_is_weight_gradient(op->kind);
    launch l = {.self = self, .op = op, .prepared = look_up(self, op), .capturing = capturing};
    if (!l.prepared) {
        return SFIT_FAIL(error, SFIT_INTERNAL, "it was not prepared");
    }
    SFIT_TRY(sfit_cuda_place_copies(self->context, op, &l.copies, error));
    l.operands[2] = sfit_cuda_slab_of(op, weight, &l.copies.weight, 0, weight->samples);
    l.operands[2].seen.samples = l.copies.weight.tensor.samples;
    if (!for_weights) {
        SFIT_TRY(sfit_cuda_slab_fetch(self->context, &l.operands[2], error));
    }
    for (int64_t first = 0; first < sfit_frames(&op->conv.y);) {
        SFIT_TRY(advance(&l, &first, error));
    }
    return for_weights ? sfit_cuda_sum_bias(self->context, op, &l.copies, error) : SFIT_OK;
}
