/* What the fast cell kernels share. They serve the common neurons in 16 bits, where the general
 * kernels spend more time on instructions than the memory needs to deliver z.
 *
 * A thread holds a *quad*: two neighbouring channels at four places, which are a pool window, four
 * pixels in a row, or one pixel of four samples. So pooling needs no shuffle, a channel's constants
 * are fetched once for four neurons, and its sums are added up four at a time before they leave the
 * thread. A warp's 32 pairs of channels still make whole cache lines.
 *
 * Time is cut into segments, whose loops are unrolled. Their arrays then live in registers, and
 * all of a segment's z is on its way from memory at once. The short segment comes first in time,
 * and leaves its last ticks empty. Blocks stay to take many quads, which pays for their setup. */
#ifndef SFIT_KERNELS_CUDA_QUAD_CUH
#define SFIT_KERNELS_CUDA_QUAD_CUH

#include "kernels/cuda/access.cuh"
#include "kernels/cuda/fused_neuron.cuh"

constexpr int PLACES = SFIT_CUDA_QUAD_PLACES;
constexpr int PAIR = 2;

// NOLINTBEGIN(bugprone-macro-parentheses): they declare the names
#define SFIT_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define SFIT_FOR_NEURONS(p, c) SFIT_UNROLLED(p, PLACES) SFIT_UNROLLED(c, PAIR)
// NOLINTEND(bugprone-macro-parentheses)

/* All that the kernels are specialised by. Whatever else differs is a constant in a multiply-add,
 * or one branch for all eight neurons of a step. */
template <sfit_storage STORAGE, bool POOLS>
struct quad_form {
    static constexpr sfit_storage storage = STORAGE;
    static constexpr bool pools = POOLS;
    static constexpr int outputs = POOLS ? 1 : PLACES;
};

template <typename Launch>
static cudaError_t with_quad_form(const sfit_cell_args &cell, const Launch &launch) {
    const bool f16 = cell.z.storage == SFIT_F16;
    if (cell.pooling == SFIT_POOL_MAX) {
        return f16 ? launch(quad_form<SFIT_F16, true>()) : launch(quad_form<SFIT_BF16, true>());
    }
    return f16 ? launch(quad_form<SFIT_F16, false>()) : launch(quad_form<SFIT_BF16, false>());
}

/* ---- Where a quad lies --------------------------------------------------------------------- */

/* Quads are counted like pixels. An idle thread has no quad, or no channels. It goes through the
 * motions on values that exist, since a test at each load would cost all the others, but it stores
 * nothing. */
struct quad {
    unsigned sample, row, column;
    int channel;
    bool has_row, is_busy;
};

/* The bytes from a quad's first value in a tensor to its others. */
struct quad_reach {
    unsigned step, across, down;

    [[nodiscard]] SFIT_DEVICE_FUNCTION char *beside(char *first, int p) const {
        char *row = p < 2 ? first : first + down;
        return p % 2 == 0 ? row : row + across;
    }
};

struct quad_layout {
    unsigned sample, row, column; /* bytes between neighbouring quads */
    quad_reach reach;

    [[nodiscard]] SFIT_DEVICE_FUNCTION char *first(void *data, const quad &q,
                                                   unsigned in_row) const {
        return static_cast<char *>(data) + uint64_t{q.sample} * sample +
               (q.row * row + q.column * column + in_row);
    }
};

static inline quad_layout layout_of(const sfit_tensor &t, sfit_cuda_quads quads, bool is_pooled) {
    const auto pixel = static_cast<unsigned>(sfit_row_bytes(&t));
    const auto line = pixel * static_cast<unsigned>(t.width);
    const auto frame = static_cast<unsigned>(sfit_frame_bytes(&t));
    const auto sample = frame * static_cast<unsigned>(t.steps);
    const unsigned step = t.steps == 1 ? 0 : frame;
    if (quads == SFIT_CUDA_FOUR_PIXELS) {
        return {sample, 0, 4 * pixel, {step, pixel, 2 * pixel}};
    }
    if (quads == SFIT_CUDA_FOUR_SAMPLES) {
        return {4 * sample, 0, pixel, {step, sample, 2 * sample}};
    }
    if (is_pooled) {
        return {sample, line, pixel, {step, 0, 0}};
    }
    return {sample, 2 * line, 2 * pixel, {step, pixel, line}};
}

/* A card has no integer division, so numbers below 2^31 are multiplied by a reciprocal instead. */
struct divisor {
    unsigned value, magic, shift;

    [[nodiscard]] SFIT_DEVICE_FUNCTION unsigned into(unsigned number) const {
        return (static_cast<unsigned>(uint64_t{number} * magic >> 32U) + number) >> shift;
    }
};

static inline divisor divisor_of(int64_t value) {
    unsigned shift = 0;
    while (INT64_C(1) << shift < value) {
        shift++;
    }
    const int64_t magic = (((INT64_C(1) << shift) - value) << 32U) / value + 1;
    return {static_cast<unsigned>(value), static_cast<unsigned>(magic), shift};
}

struct quad_args {
    sfit_cell_args cell;
    sfit_position at;
    fused_neuron neuron;
    quad_layout z, y, state;
    divisor rows, columns, tiles;
    unsigned quads, stripes;
    int lanes, lane_bits;
    int segments;
    int per_step; /* 1 if each step has statistics of its own, and otherwise 0 */
};

static inline quad_args quad_args_for(const sfit_op *op) {
    const sfit_cell_args &cell = op->cell;
    const sfit_cuda_quads quads = sfit_cuda_quads_for(op);
    const sfit_cuda_tiling tiling = sfit_cuda_quad_tiling(op);
    const int64_t pixels = sfit_pixels(&cell.z);
    const int64_t columns = quads == SFIT_CUDA_FOUR_PIXELS ? pixels / PLACES : pixels;
    const bool pools = quads == SFIT_CUDA_WINDOWS;
    const bool per_step = cell.has_norm && cell.per_step;
    sfit_tensor state = cell.z;
    state.storage = SFIT_F32;
    state.steps = 1;
    return {cell,
            op->at,
            fuse(cell.neuron),
            layout_of(cell.z, quads, false),
            layout_of(cell.y, quads, true),
            layout_of(state, quads, false),
            divisor_of(pools ? cell.y.height : 1),
            divisor_of(pools ? cell.y.width : columns),
            divisor_of(tiling.tiles),
            static_cast<unsigned>(cell.z.samples * pixels / PLACES),
            static_cast<unsigned>(tiling.stripes),
            tiling.lanes,
            __builtin_ctz(static_cast<unsigned>(tiling.lanes)),
            static_cast<int>(sfit_ceil_div(cell.y.steps, SEGMENT)),
            per_step ? 1 : 0};
}

static inline int64_t quad_blocks(const quad_args &args) {
    return int64_t{args.tiles.value} * args.stripes;
}

/* A block is `depth` quads deep, and one tile of channels wide. A thread keeps its own copy of the
 * arguments that every step needs. */
struct quad_thread {
    int lane, level, depth, channel;
    unsigned stripe;
    bool has_channels;
    fused_neuron neuron;
    quad_reach z, y;
};

static SFIT_DEVICE_FUNCTION affine in_register(const affine &line) {
    return {in_register(line.scale), in_register(line.shift)};
}

static SFIT_DEVICE_FUNCTION quad_reach in_register(const quad_reach &reach) {
    return {in_register(reach.step), in_register(reach.across), in_register(reach.down)};
}

static SFIT_DEVICE_FUNCTION quad_thread this_quad_thread(const quad_args &args) {
    const fused_neuron &n = args.neuron;
    const unsigned stripe = args.tiles.into(blockIdx.x);
    const auto tile = static_cast<int>(blockIdx.x - stripe * args.tiles.value);
    const int lane = thread_in_block() & (args.lanes - 1);
    const int channel = (tile * args.lanes + lane) * PAIR;
    return {lane,
            thread_in_block() >> args.lane_bits,
            THREADS >> args.lane_bits,
            channel,
            stripe,
            channel < args.cell.z.channels,
            {in_register(n.fire_at), in_register(n.if_silent), in_register(n.if_fired)},
            in_register(args.z.reach),
            in_register(args.y.reach)};
}

/* Calls take(quad) for each of the thread's quads, equally often in every thread of the block. */
template <typename Take>
SFIT_DEVICE_FUNCTION void for_quads(const quad_args &args, const quad_thread &me,
                                    const Take &take) {
#pragma unroll 1
    for (unsigned first = me.stripe * me.depth; first < args.quads;
         first += args.stripes * me.depth) {
        const bool has_row = first + me.level < args.quads;
        const unsigned index = has_row ? first + me.level : first;
        const unsigned line = args.columns.into(index);
        const unsigned sample = args.rows.into(line);
        take(quad{sample, line - sample * args.rows.value, index - line * args.columns.value,
                  me.has_channels ? me.channel : 0, has_row, has_row && me.has_channels});
    }
}

/* A segment's steps. A tick is a step's place in the segment; they fill the first ones. */
struct time_span {
    int begin, count;
};

static SFIT_DEVICE_FUNCTION time_span span_of(const quad_args &args, int segments_after) {
    const int end = args.cell.y.steps - segments_after * SEGMENT;
    const int count = end < SEGMENT ? end : SEGMENT;
    return {end - count, count};
}

/* These call take(tick) for each tick that is filled. One jump passes all the empty ones. */
template <typename Take>
SFIT_DEVICE_FUNCTION void for_ticks(const time_span &span, const Take &take) {
    SFIT_UNROLLED(tick, SEGMENT) {
        if (tick > 0 && tick >= span.count) {
            break;
        }
        take(tick);
    }
}

template <int TICK = 0, typename Take>
SFIT_DEVICE_FUNCTION void for_ticks_backward(const time_span &span, const Take &take) {
    if constexpr (TICK + 1 < SEGMENT) {
        if (TICK + 1 < span.count) {
            for_ticks_backward<TICK + 1>(span, take);
        }
    }
    take(TICK);
}

/* ---- A quad's values ----------------------------------------------------------------------- */

struct quad_values {
    float at[PLACES][PAIR];
};

/* Pairs of 16-bit values, as they were loaded. */
template <int COUNT>
struct raw_pairs {
    unsigned at[COUNT];
};

template <int COUNT>
SFIT_DEVICE_FUNCTION raw_pairs<COUNT> load_pairs(const quad_reach &reach, char *first) {
    raw_pairs<COUNT> raw;
    SFIT_UNROLLED(p, COUNT) {
        raw.at[p] = load_aligned<unsigned>(reach.beside(first, p));
    }
    return raw;
}

template <typename F>
SFIT_DEVICE_FUNCTION float half_of(unsigned pair, int c) {
    return F::storage == SFIT_F16 ? f16_of_pair(pair, c)
                                  : __uint_as_float(c == 0 ? pair << 16U : pair & 0xFFFF0000U);
}

static SFIT_DEVICE_FUNCTION quad_values load_quad_state(const quad_args &args, const quad &q,
                                                        const sfit_tensor &state, float absent,
                                                        float factor = 1.0F) {
    quad_values result;
    SFIT_FOR_NEURONS(p, c) {
        result.at[p][c] = absent;
    }
    if (state.data) {
        char *first = args.state.first(state.data, q, q.channel * sizeof(float));
        SFIT_UNROLLED(p, PLACES) {
            const auto pair = load_aligned<words<PAIR>>(args.state.reach.beside(first, p));
            SFIT_UNROLLED(c, PAIR) {
                result.at[p][c] = factor * __uint_as_float(pair.at[c]);
            }
        }
    }
    return result;
}

static SFIT_DEVICE_FUNCTION void store_quad_state(const quad_args &args, const quad &q,
                                                  const sfit_tensor &state, const quad_values &v,
                                                  float factor = 1.0F) {
    if (state.data && q.is_busy) {
        char *first = args.state.first(state.data, q, q.channel * sizeof(float));
        SFIT_UNROLLED(p, PLACES) {
            store_aligned(args.state.reach.beside(first, p),
                          words<PAIR>{{__float_as_uint(factor * v.at[p][0]),
                                       __float_as_uint(factor * v.at[p][1])}});
        }
    }
}

/* Those of a segment's steps that exist. `first` is the quad's address at step 0. */
template <int COUNT>
struct segment_pairs {
    raw_pairs<COUNT> of[SEGMENT];

    SFIT_DEVICE_FUNCTION void load(const quad_reach &reach, char *first, const time_span &span) {
        char *at = first + uint64_t{reach.step} * static_cast<unsigned>(span.begin);
        for_ticks(span, [&](int tick) {
            of[tick] = load_pairs<COUNT>(reach, at);
            at += reach.step;
        });
    }
};

#endif
