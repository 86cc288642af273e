/* Products of two activations. A block makes a tile of one head of y, and each of its threads four
 * channels of four pixels, from stretches of both factors that pass through shared memory.
 *
 * Spikes are not widened for cuBLAS: a head's matrices are so small that writing them out as reals
 * would cost more than the arithmetic. Where both factors are spikes, a word in shared memory holds
 * 32 terms of a line, and one population count adds their products. */
#include "kernels/cuda/rows.cuh"
#include "kernels/equations/bit_rows.h"

namespace {

constexpr int WARP = SFIT_CUDA_WARP;
constexpr int SIDE = 4;
constexpr int TILE_CHANNELS = 32;
constexpr int TILE_PIXELS = THREADS * SIDE * SIDE / TILE_CHANNELS;

struct matmul_args {
    sfit_factor first, second;
    sfit_tensor y;
    int heads, channel_tiles, pixel_tiles;
    float gain;
    bool accumulate;
};

/* Where a block stands in one factor. */
struct corner {
    int64_t first_row;
    int first_channel, line, deep;
};

/* The odd word keeps the lines' words for one depth in different banks. */
template <int LINES>
using stretch = unsigned[LINES + 1];

struct float_terms {
    static constexpr int WORDS = 32;
    static constexpr int DEPTH = WORDS;

    /* Neighbouring threads read neighbouring channels, whichever way those run. */
    template <int LINES>
    static SFIT_DEVICE_FUNCTION void load(const sfit_factor &f, const corner &at,
                                          stretch<LINES> *to) {
        for (int i = thread_in_block(); i < LINES * DEPTH; i += THREADS) {
            const int own_line = f.lines_are_pixels ? i / DEPTH : i % LINES;
            const int own_deep = f.lines_are_pixels ? i % DEPTH : i / LINES;
            float value = 0;
            if (own_line < f.lines - at.line && own_deep < f.depth - at.deep) {
                const int line = at.line + own_line;
                const int deep = at.deep + own_deep;
                value = load_one(f.tensor, at.first_row + (f.lines_are_pixels ? line : deep),
                                 at.first_channel + (f.lines_are_pixels ? deep : line));
            }
            to[own_deep][own_line] = __float_as_uint(value);
        }
    }

    using sum = float;

    static SFIT_DEVICE_FUNCTION sum add(sum so_far, unsigned a, unsigned b) {
        return fmaf(__uint_as_float(a), __uint_as_float(b), so_far);
    }
};

/* Exchanges bit j of lane i's word with bit i of lane j's, by swapping ever smaller corners. */
SFIT_DEVICE_FUNCTION unsigned transpose_in_warp(unsigned word) {
    unsigned low = 0xFFFFU;
#pragma unroll
    for (int size = WARP / 2; size > 0; size /= 2) {
        const unsigned other = exchange(word, size);
        word = (thread_in_block() & size) != 0 ? (word & ~low) | (other & ~low) >> size
                                               : (word & low) | (other & low) << size;
        low ^= low << (size / 2);
    }
    return word;
}

struct bit_terms {
    static constexpr int WORDS = THREADS / WARP;
    static constexpr int DEPTH = WORDS * 32;

    /* Each warp makes one word of every line. A lane reads 32 channels of one pixel. */
    template <int LINES>
    static SFIT_DEVICE_FUNCTION void load(const sfit_factor &f, const corner &at,
                                          stretch<LINES> *to) {
        const int lane = thread_in_block() % WARP;
        const int word = thread_in_block() / WARP;
        for (int square = 0; square < LINES; square += WARP) {
            const int64_t line = static_cast<int64_t>(at.line) + square;
            const int64_t deep = static_cast<int64_t>(at.deep) + word * 32;
            const int64_t own_pixel = (f.lines_are_pixels ? line : deep) + lane;
            const int64_t channel = f.lines_are_pixels ? deep : line;
            const int64_t count =
                own_pixel < sfit_pixels(&f.tensor) ? f.head_channels - channel : 0;
            const unsigned bits = sfit_bits_at(&f.tensor, at.first_row + own_pixel,
                                               at.first_channel + channel, count);
            to[word][square + lane] = f.lines_are_pixels ? bits : transpose_in_warp(bits);
        }
    }

    using sum = int;

    static SFIT_DEVICE_FUNCTION sum add(sum so_far, unsigned a, unsigned b) {
        return so_far + __popc(a & b);
    }
};

template <typename Terms>
SFIT_DEVICE_FUNCTION void add_stretch(const stretch<TILE_CHANNELS> *first,
                                      const stretch<TILE_PIXELS> *second, int channel,
                                      int own_pixel, typename Terms::sum (&sums)[SIDE][SIDE]) {
#pragma unroll 4
    for (int k = 0; k < Terms::WORDS; k++) {
#pragma unroll
        for (int i = 0; i < SIDE * SIDE; i++) {
            sums[i / SIDE][i % SIDE] =
                Terms::add(sums[i / SIDE][i % SIDE], first[k][channel + i % SIDE],
                           second[k][own_pixel + i / SIDE]);
        }
    }
}

SFIT_DEVICE_FUNCTION corner corner_of(const sfit_factor &f, int64_t frame, int head, int line) {
    return {frame * sfit_pixels(&f.tensor), head * f.head_channels, line, 0};
}

/* One by one, since a head's channels need not be aligned. */
SFIT_DEVICE_FUNCTION void store_channels(const matmul_args &args, int64_t row, int channel,
                                         int count, values<odd_rows> results) {
    const sfit_tensor &y = args.y;
    const int64_t element = row * y.channels + channel;
    if (y.storage == SFIT_COUNTS) {
        counts<odd_rows> bytes = {};
#pragma unroll
        for (int i = 0; i < SIDE; i++) {
            bytes.at[0] |= static_cast<unsigned>(rintf(results.at[i] / y.scale)) << (i * 8);
        }
        store_counts<odd_rows>(y, element, count, bytes);
        return;
    }
    if (args.accumulate) {
        add_to(results, load_real<odd_rows>(y, element, count));
    }
    store_real<odd_rows>(y, element, count, results);
}

template <typename Terms>
SFIT_KERNEL matmul_kernel(const matmul_args args) {
    __shared__ stretch<TILE_CHANNELS> first[Terms::WORDS];
    __shared__ stretch<TILE_PIXELS> second[Terms::WORDS];
    const int tile = static_cast<int>(blockIdx.x);
    const int head = tile / args.channel_tiles % args.heads;
    const int band = tile / args.channel_tiles / args.heads;
    const int frame = band / args.pixel_tiles;
    corner a = corner_of(args.first, frame, head, tile % args.channel_tiles * TILE_CHANNELS);
    corner b = corner_of(args.second, frame, head, band % args.pixel_tiles * TILE_PIXELS);
    const int channel = thread_in_block() % (TILE_CHANNELS / SIDE) * SIDE;
    const int own_pixel = thread_in_block() / (TILE_CHANNELS / SIDE) * SIDE;

    typename Terms::sum sums[SIDE][SIDE] = {};
    for (int64_t deep = 0; deep < args.first.depth; deep += Terms::DEPTH) {
        a.deep = b.deep = static_cast<int>(deep);
        __syncthreads();
        Terms::template load<TILE_CHANNELS>(args.first, a, first);
        Terms::template load<TILE_PIXELS>(args.second, b, second);
        __syncthreads();
        add_stretch<Terms>(first, second, channel, own_pixel, sums);
    }

    const int count = channels_from<odd_rows>(channel, args.first.lines - a.line);
    const int64_t first_row = static_cast<int64_t>(frame) * args.second.lines + b.line + own_pixel;
#pragma unroll
    for (int p = 0; p < SIDE; p++) {
        values<odd_rows> results;
#pragma unroll
        for (int i = 0; i < SIDE; i++) {
            results.at[i] = args.gain * static_cast<float>(sums[p][i]);
        }
        if (count > 0 && own_pixel + p < args.second.lines - b.line) {
            store_channels(args, first_row + p, head * args.first.lines + a.line + channel, count,
                           results);
        }
    }
}

} // namespace

cudaError_t sfit_cuda_matmul(const sfit_op *op, cudaStream_t stream) {
    const sfit_matmul_args *a = &op->matmul;
    const sfit_factor first = sfit_factor_of(a, 0);
    const sfit_factor second = sfit_factor_of(a, 1);
    const matmul_args args = {first,
                              second,
                              a->y,
                              a->how.heads,
                              static_cast<int>(sfit_ceil_div(first.lines, TILE_CHANNELS)),
                              static_cast<int>(sfit_ceil_div(second.lines, TILE_PIXELS)),
                              sfit_matmul_gain(a),
                              op->accumulate};
    const int64_t blocks = sfit_frames(&a->y) * args.heads * args.channel_tiles * args.pixel_tiles;
    return launch_blocks(sfit_matmul_counts_bits(a) ? matmul_kernel<bit_terms>
                                                    : matmul_kernel<float_terms>,
                         blocks, stream, args);
}
