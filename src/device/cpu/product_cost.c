/* What each method takes, which picks the method when a product runs and prices it for plans.
 * The constants are in multiply-adds of a matrix product, fitted to tests/ops/products_benchmark.
 */
#include "device/cpu/products.h"
#include "device/op_traits.h"

#include <math.h>

static const double SPIKE_ADD = 1.15;     /* one weight */
static const double SPIKE_VISIT = 3.0;    /* one weight's addend, for each mask */
static const double COUNT_ADD = 1.4;      /* one weight, times a count from a list */
static const double LIST_VISIT = 12.0;    /* one column, for each list */
static const double LANE_PRODUCT = 1.5;   /* one lane, which loads both of its factors */
static const double LANE_COPY = 6.0;      /* one lane, into the ring */
static const double TILE_TRANSFORM = 300; /* one channel of one tile, in or out */
static const double ELEMENT_COPY = SFIT_ELEMENT_COPY;
static const double WEIGHT_COPY = 25; /* to the scratch, with a transposition */
static const double BF16_GAIN = 1.8;

/* Plans are made before any data is seen, so they assume these many set bits for each element. */
static const double USUAL_SPIKES = 0.18;
static const double USUAL_COUNT_BITS = 0.45;

/* The choice of a method may not depend on the frames at hand, so it assumes this many. */
static const double USUAL_FRAMES = 32;
/* Winograd's method takes megabytes of scratch, which a smaller gain is not worth. */
static const double WINOGRAD_MARGIN = 1.2;

static const double CALL_SECONDS = 5e-6;

static sfit_product_time winograd_work(const sfit_product *p) {
    const double sources = (double)sfit_whole_lines(sfit_source_channels(p));
    const double results = (double)sfit_whole_lines(sfit_result_channels(p));
    const double pieces = (double)sfit_pieces_of(p, 0).count * sfit_pieces_of(p, 1).count;
    const double phases = (double)sfit_phases(p, 0) * sfit_phases(p, 1);
    const double products = (double)sfit_winograd_products(p) * sources * results;
    const double transforms = TILE_TRANSFORM * (pieces * sources + phases * results);
    return (sfit_product_time){WEIGHT_COPY * SFIT_WINOGRAD_POINTS * pieces * phases * sources *
                                   results,
                               (double)sfit_winograd_tiles(p) * (1.1 * products + transforms), 0};
}

static sfit_product_time patches_work(const sfit_product *p) {
    const sfit_patch_shape shape = sfit_patch_shape_of(p, sfit_folds_phases(p));
    const double depth = (double)shape.depth;
    const double columns = (double)sfit_whole_lines(shape.columns);
    const double products = depth * columns / (p->bf16_pairs ? BF16_GAIN : 1.0);
    return (sfit_product_time){WEIGHT_COPY * depth * columns,
                               (double)shape.cells * (products + ELEMENT_COPY * (depth + columns)),
                               0};
}

/* For one group. A set bit reaches that group's outputs alone. */
static sfit_product_time work_of(sfit_method method, const sfit_product *p) {
    const double out = (double)sfit_whole_lines(p->out);
    const double pixels = (double)sfit_pixels(&p->y);
    const double depth = (double)p->taps * p->in;
    const double reach = p->taps * pixels / (double)sfit_pixels(&p->x);
    const bool counts = p->x.storage == SFIT_COUNTS;
    switch (method) {
    case SFIT_BY_SPIKES: {
        const double masks =
            (double)sfit_ceil_div(p->in, SFIT_SPIKE_CHUNK) * p->taps * (counts ? 2.0 : 1.0);
        return (sfit_product_time){WEIGHT_COPY * depth * out,
                                   pixels * out * (SPIKE_VISIT * masks + ELEMENT_COPY),
                                   SPIKE_ADD * reach * out};
    }
    case SFIT_BY_LISTS: {
        const double lists = (double)sfit_ceil_div(p->in, SFIT_LIST_DEPTH);
        const double columns = (double)sfit_ceil_to(p->out, SFIT_LIST_COLUMNS);
        return (sfit_product_time){WEIGHT_COPY * depth * columns,
                                   pixels * columns * (LIST_VISIT * lists + ELEMENT_COPY),
                                   (counts ? COUNT_ADD : SPIKE_ADD) * reach * columns};
    }
    case SFIT_BY_LANES: {
        const double lanes = (double)p->lanes / sfit_ring_of(p).groups;
        const double copied = (double)sfit_pixels(&p->x) * sfit_ring_of(p).stored * lanes;
        return (sfit_product_time){WEIGHT_COPY * depth * lanes,
                                   pixels * lanes * LANE_PRODUCT * depth + LANE_COPY * copied, 0};
    }
    case SFIT_BY_WINOGRAD:
        return winograd_work(p);
    default:
        return patches_work(p);
    }
}

sfit_product_time sfit_method_time(const sfit_cpu *cpu, sfit_method method, const sfit_product *p) {
    const sfit_product_time work = work_of(method, p);
    const double each = 1 / cpu->isa->multiply_adds;
    return (sfit_product_time){work.call * p->groups * each, work.frame * p->groups * each,
                               work.set_bit * each};
}

sfit_method_choice sfit_choose_method(const sfit_cpu *cpu, const sfit_product *p) {
    sfit_method_choice choice = {SFIT_BY_PATCHES, SFIT_BY_SPIKES, 0};
    double least = INFINITY;
    double dense = INFINITY;
    for (sfit_method method = SFIT_BY_LANES; method < SFIT_METHODS; method++) {
        if (!sfit_method_serves(method, p)) {
            continue;
        }
        const sfit_product_time time = sfit_method_time(cpu, method, p);
        const double price = (time.call + USUAL_FRAMES * time.frame) *
                             (method == SFIT_BY_WINOGRAD ? WINOGRAD_MARGIN : 1.0);
        if (price < least) {
            least = price;
            dense = time.frame;
            choice.dense = method;
        }
    }
    choice.sparse = sfit_method_serves(SFIT_BY_LISTS, p) ? SFIT_BY_LISTS : SFIT_BY_SPIKES;
    if (sfit_method_serves(choice.sparse, p)) {
        const sfit_product_time sparse = sfit_method_time(cpu, choice.sparse, p);
        choice.break_even = fmax((dense - sparse.frame) / sparse.set_bit, 0);
    }
    return choice;
}

sfit_op_cost sfit_product_cost(const sfit_cpu *cpu, const sfit_op *op) {
    const sfit_product p = sfit_cpu_product(cpu, op);
    const sfit_method_choice choice = sfit_choose_method(cpu, &p);
    int64_t scratch = sfit_method_scratch_bytes(cpu, choice.dense, &p);
    if (choice.break_even > 0) {
        scratch = sfit_frame_list_bytes(&p) +
                  sfit_max(scratch, sfit_method_scratch_bytes(cpu, choice.sparse, &p));
    }
    const double set_bits = (p.x.storage == SFIT_BITS ? USUAL_SPIKES : USUAL_COUNT_BITS) *
                            (double)sfit_pixels(&p.x) * p.x.channels;
    const sfit_product_time time =
        sfit_method_time(cpu, set_bits < choice.break_even ? choice.sparse : choice.dense, &p);
    const double arithmetic = time.call + (double)p.frames * (time.frame + set_bits * time.set_bit);
    const double traffic = sfit_op_bytes_moved(op) / sfit_cpu_bandwidth(cpu->threads);
    return (sfit_op_cost){.scratch_bytes = scratch,
                          .seconds = CALL_SECONDS + arithmetic / cpu->threads + traffic};
}
