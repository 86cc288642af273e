/* Every estimate is a fixed part plus a part in proportion to the frames, so a smaller tile never
 * costs less for each sample than a larger one. */
#include "device/cuda/costs.h"

#include "base/error.h"
#include "base/hooks.h"
#include "device/cuda/cards.h"
#include "device/cuda/copies.h"
#include "device/op_traits.h"
#include "device/scan.h"
#include "kernels/cuda/geometry.h"

#include <stdlib.h>

#define GIB (UINT64_C(1) << 30U)

/* Assumed, not measured: the time to start a kernel and fill the card, and the shares of the
 * nominal peaks that kernels reach. */
#define KERNEL_SECONDS 6e-6
#define LIBRARY_CALL_SECONDS 25e-6
#define BANDWIDTH_SHARE 0.75
#define FP32_SHARE 0.7
#define TENSOR_SHARE 0.5
#define MATMUL_SHARE 0.3 /* of what the libraries reach in fp32 */

#define BIAS_GRADIENT_LAUNCHES 2 /* the stripes' sums, and their total */

typedef struct speeds {
    sfit_storage real;
    double byte_seconds, multiply_add_seconds;
    double plain_multiply_add_seconds; /* off the tensor cores */
} speeds;

static double teraflops(const sfit_cuda_card *card, const sfit_device_config *config) {
    const double tf32 = config->allow_tf32 ? card->tf32_teraflops : 0;
    const double tensor = config->precision == SFIT_PRECISION_FP32 ? tf32 : card->tensor_teraflops;
    return fmax(FP32_SHARE * card->fp32_teraflops, TENSOR_SHARE * tensor);
}

static sfit_status open_model(const sfit_device_config *config, void **model, sfit_error *error) {
    const sfit_cuda_card *card = NULL;
    SFIT_TRY(sfit_cuda_find_card(config->card, &card, error));
    /* With no card named, the default one only lends its speeds. */
    if (config->card && config->precision == SFIT_PRECISION_BF16 &&
        !sfit_cuda_card_has_bf16(card)) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED, "the %s has no bf16: use --precision fp16",
                         card->name);
    }
    speeds *made = sfit_allocate(config->hooks, 1, sizeof *made);
    if (!made) {
        return SFIT_FAIL_MEMORY(error);
    }
    made->real = sfit_cuda_real_storage(config->precision);
    made->byte_seconds = 1 / (BANDWIDTH_SHARE * card->gigabytes_per_second * 1e9);
    made->multiply_add_seconds = 2 / (teraflops(card, config) * 1e12);
    made->plain_multiply_add_seconds = 2 / (FP32_SHARE * card->fp32_teraflops * 1e12);
    *model = made;
    return SFIT_OK;
}

static void close_model(void *model) {
    sfit_release(model);
}

/* Tensor cores need whole vectors in each group, which padding gives only to a single one. */
static double multiply_add_seconds(const speeds *card, const sfit_conv_args *conv) {
    const int32_t groups = sfit_conv_groups(conv);
    const int32_t vector = sfit_cuda_vector_channels(card->real);
    const bool whole =
        conv->weight.channels % vector == 0 && conv->y.channels / groups % vector == 0;
    return groups == 1 || whole ? card->multiply_add_seconds : card->plain_multiply_add_seconds;
}

/* The passes around a library's calls. */
typedef struct passes {
    double launches, bytes;
} passes;

static double seen_bytes(const sfit_cuda_copy *copy, int64_t frames) {
    return (double)frames * (double)sfit_frame_bytes(&copy->tensor);
}

/* A conversion reads the operand or its copy, and writes the other. */
static void add_conversion(passes *sum, const sfit_tensor *operand, const sfit_cuda_copy *copy,
                           double launches, double repeats) {
    if (copy->needed) {
        sum->launches += launches;
        sum->bytes +=
            repeats * ((double)sfit_tensor_bytes(operand) + seen_bytes(copy, sfit_frames(operand)));
    }
}

static double weight_slabs(const sfit_op *op, const sfit_cuda_copies *copies) {
    return (double)sfit_ceil_div(op->conv.weight.samples, copies->weight.tensor.samples);
}

/* As convolution.c and linear.c make them, for an op that takes so many slabs of frames. */
static passes passes_of(const sfit_op *op, const sfit_cuda_copies *copies, double slabs) {
    const sfit_conv_args *conv = &op->conv;
    const bool forward = op->kind == SFIT_OP_CONV || op->kind == SFIT_OP_LINEAR;
    const bool once = op->kind == SFIT_OP_CONV || op->kind == SFIT_OP_CONV_INPUT_GRADIENT;
    const bool row_tile = op->kind == SFIT_OP_LINEAR && conv->weight.samples < conv->y.channels;
    const double weight_repeats = once ? 1 : slabs;
    const double y_repeats = row_tile ? 2 : 1;
    passes sum = {0};
    add_conversion(&sum, &conv->x, &copies->x, slabs, 1);
    add_conversion(&sum, &conv->y, &copies->y, y_repeats * slabs, y_repeats);
    add_conversion(&sum, &conv->weight, &copies->weight, weight_repeats * weight_slabs(op, copies),
                   weight_repeats);
    if (conv->bias.channels && forward && !copies->y.needed) {
        sum.launches += slabs;
        sum.bytes += 2 * (double)sfit_tensor_bytes(&conv->y);
    } else if (conv->bias.channels && sfit_cuda_is_weight_gradient(op->kind)) {
        sum.launches += BIAS_GRADIENT_LAUNCHES;
        sum.bytes += (double)sfit_tensor_bytes(&conv->y);
    }
    return sum;
}

static sfit_op_cost product_cost(const speeds *card, const sfit_op *op) {
    const sfit_conv_args *conv = &op->conv;
    const sfit_cuda_copies copies = sfit_cuda_copies_for(op, card->real);
    const int64_t frames = sfit_frames(&conv->y);
    const double operands = seen_bytes(&copies.x, frames) + seen_bytes(&copies.y, frames);
    const double weights = copies.weight.needed ? seen_bytes(&copies.weight, conv->weight.samples)
                                                : (double)sfit_tensor_bytes(&conv->weight);
    const double slabs = (double)sfit_ceil_div(frames, copies.most_frames);
    const passes exact = passes_of(op, &copies, slabs);

    /* The time takes a count of slabs that has no steps in it. */
    const double smooth_slabs = 1 + (double)frames / (double)copies.most_frames;
    const passes smooth = passes_of(op, &copies, smooth_slabs);
    const double library = fmax(sfit_op_multiply_adds(op) * multiply_add_seconds(card, conv),
                                (operands + weights) * card->byte_seconds);
    return (sfit_op_cost){
        .scratch_bytes = copies.bytes,
        .seconds = smooth_slabs * LIBRARY_CALL_SECONDS + library +
                   smooth.launches * KERNEL_SECONDS + smooth.bytes * card->byte_seconds,
        .launches = slabs * weight_slabs(op, &copies) + exact.launches,
        .moved_bytes = operands + slabs * weights + exact.bytes,
        .extra_bytes = exact.bytes,
    };
}

static double arithmetic_seconds(const speeds *card, const sfit_op *op) {
    const double work = op->kind == SFIT_OP_MATMUL ? sfit_matmul_work(&op->matmul) : 0;
    return work * card->plain_multiply_add_seconds / MATMUL_SHARE;
}

static sfit_op_cost kernel_cost(const speeds *card, const sfit_op *op) {
    const double launches = (double)sfit_cuda_kernel_launches(op);
    const double bytes = sfit_op_bytes_moved(op);
    const bool for_bias = op->kind == SFIT_OP_BIAS || op->kind == SFIT_OP_BIAS_GRADIENT;
    return (sfit_op_cost){
        .scratch_bytes = sfit_cuda_kernel_scratch(op),
        .seconds =
            launches * KERNEL_SECONDS + bytes * card->byte_seconds + arithmetic_seconds(card, op),
        .launches = launches,
        .moved_bytes = bytes,
        .extra_bytes = for_bias ? bytes : 0,
    };
}

static sfit_status cost_op(void *model, const sfit_op *op, sfit_op_cost *cost, sfit_error *error) {
    if (sfit_is_scan(op->kind)) {
        return sfit_scan_cost(op, cost_op, model, cost, error);
    }
    const bool product = sfit_cuda_is_convolution(op->kind) || sfit_cuda_is_linear(op->kind);
    *cost = product ? product_cost(model, op) : kernel_cost(model, op);
    return SFIT_OK;
}

const sfit_cost_model sfit_cuda_costs = {
    .open = open_model,
    .close = close_model,
    .cost = cost_op,
    .on_host = false,
    .dense_products = true,
    .context_bytes = GIB,
    .host_bytes = 2 * GIB,
    .queue_depth = SFIT_MAX_QUEUE_DEPTH,
    /* Estimates: NCCL's communicator, and PCIe 3 for the links and for pinned memory. */
    .link_context_bytes = 3 * GIB / 2,
    .link_host_bytes = GIB / 2,
    .link_bytes_per_second = 10e9,
    .link_latency_seconds = 20e-6,
    .pinned_bytes_per_second = 12e9,
};
