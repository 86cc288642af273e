/* The kernel behind every op that computes each output on its own. A rule gives the values:
 *
 *     template <typename A> values<A> compute(int64_t row, int channel) const;
 *
 * and the kernel stores or accumulates them in the output's storage, packing spikes by warps. */
#ifndef SFIT_KERNELS_CUDA_ROWS_CUH
#define SFIT_KERNELS_CUDA_ROWS_CUH

#include "kernels/cuda/access.cuh"

#include <initializer_list>

/* Some consecutive steps of every sample of a tensor. */
struct time_window {
    sfit_tensor tensor;
    int64_t first_step, steps;

    /* The tensor's row for one that is counted within the window. */
    SFIT_DEVICE_FUNCTION int64_t tensor_row(int64_t row) const {
        if (steps == tensor.steps) {
            return row;
        }
        const int64_t pixels = sfit_pixels(&tensor);
        const int64_t sample = row / (steps * pixels);
        return row + (sample * (tensor.steps - steps) + first_step) * pixels;
    }
};

static inline time_window all_steps(const sfit_tensor &tensor) {
    return {tensor, 0, tensor.steps};
}

struct pixel {
    int64_t frame;
    int row, column;
};

static SFIT_DEVICE_FUNCTION pixel locate(const sfit_tensor &t, int64_t row) {
    const int64_t line = row / t.width;
    return {line / t.height, static_cast<int>(line % t.height), static_cast<int>(row % t.width)};
}

static SFIT_DEVICE_FUNCTION int64_t row_of(const sfit_tensor &t, const pixel &p) {
    return (p.frame * t.height + p.row) * t.width + p.column;
}

template <typename Rule>
struct rows_args {
    Rule rule;
    time_window y;
    int64_t rows, row_threads;
    bool accumulate;
};

template <typename A>
SFIT_DEVICE_FUNCTION void store_any(const sfit_tensor &y, int64_t row, int channel, bool row_exists,
                                    const values<A> &v) {
    const int count = row_exists ? channels_from<A>(channel, y.channels) : 0;
    const int64_t element = row * y.channels + channel;
    if (y.storage == SFIT_BITS) {
        unsigned bits = 0;
        SFIT_FOR_CHANNELS(i) {
            bits |= i < count && v.at[i] != 0.0F ? 1U << i : 0U;
        }
        store_bits<A>(y, row, channel, bits, 32 / A::width, row_exists);
    } else if (y.storage == SFIT_COUNTS) {
        const float per_unit = 1.0F / y.scale;
        counts<A> bytes = {};
        SFIT_FOR_CHANNELS(i) {
            bytes.at[i / 4] |= static_cast<unsigned>(rintf(v.at[i] * per_unit)) << (i % 4 * 8);
        }
        store_counts<A>(y, element, count, bytes);
    } else if (y.storage == SFIT_F32) {
        store_floats<A>(y.data, element, count, v);
    } else {
        store_real<A>(y, element, count, v);
    }
}

template <typename A, typename Rule>
static SFIT_KERNEL rows_kernel(const rows_args<Rule> args) {
    const int64_t row = thread_in_grid() / args.row_threads;
    const int channel = static_cast<int>(thread_in_grid() - row * args.row_threads) * A::width;
    const bool row_exists = row < args.rows;
    const int64_t y_row = args.y.tensor_row(row);
    values<A> result = {};
    if (row_exists && channel < args.y.tensor.channels) {
        result = args.rule.template compute<A>(row, channel);
        if (args.accumulate) {
            add_to(result, load_any<A>(args.y.tensor, y_row, channel));
        }
    }
    store_any<A>(args.y.tensor, y_row, channel, row_exists, result);
}

template <typename A, typename Rule>
static cudaError_t launch_rows_as(const Rule &rule, const time_window &y, bool accumulate,
                                  cudaStream_t stream) {
    const int64_t rows = y.tensor.samples * y.steps * sfit_pixels(&y.tensor);
    const int64_t row_threads = sfit_ceil_div(sfit_cuda_stored_channels(&y.tensor), A::width);
    return launch_blocks(rows_kernel<A, Rule>, sfit_ceil_div(rows * row_threads, THREADS), stream,
                         rows_args<Rule>{rule, y, rows, row_threads, accumulate});
}

/* Moves whole vectors if the output's rows and all the inputs' allow it. */
template <typename Rule>
static cudaError_t launch_rows(const Rule &rule, std::initializer_list<sfit_tensor> inputs,
                               const time_window &y, bool accumulate, cudaStream_t stream) {
    sfit_storage real = sfit_is_packed(y.tensor.storage) ? SFIT_F32 : y.tensor.storage;
    for (const sfit_tensor &input : inputs) {
        real = input.storage == SFIT_F16 || input.storage == SFIT_BF16 ? input.storage : real;
    }
    const auto allows = [&](const sfit_tensor &t) {
        return has_whole_vectors(t, real) && (t.storage != SFIT_F32 || is_aligned(t));
    };
    bool whole = allows(y.tensor);
    for (const sfit_tensor &input : inputs) {
        whole = whole && allows(input);
    }
    return with_access(real, whole, [&](auto access) {
        return launch_rows_as<decltype(access)>(rule, y, accumulate, stream);
    });
}

#endif
