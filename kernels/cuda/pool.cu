/* Pooling with any window. Backward, each input pixel gathers from the windows that cover it, so
 * overlapping windows need no atomics. */
#include "kernels/cuda/rows.cuh"
#include "kernels/equations/norm.h"
#include "kernels/equations/pool.h"

namespace {

using range = sfit_pool_span;

template <typename A>
struct pooled {
    values<A> value;  /* the maximum or the sum */
    unsigned winners; /* a bit for each channel whose first maximum is in the watched row */
};

template <typename A>
SFIT_DEVICE_FUNCTION pooled<A> scan_window(const sfit_pool_args &pool, const pixel &output,
                                           int channel, int64_t watched_row) {
    const range rows = sfit_pool_inputs(&pool, &pool.x, 0, output.row);
    const range columns = sfit_pool_inputs(&pool, &pool.x, 1, output.column);
    const bool average = pool.pooling == SFIT_POOL_AVERAGE;
    pooled<A> result = {};
    for (int r = rows.begin; r < rows.end; r++) {
        for (int c = columns.begin; c < columns.end; c++) {
            const int64_t row = row_of(pool.x, {output.frame, r, c});
            const values<A> x = load_any<A>(pool.x, row, channel);
            const bool first = r == rows.begin && c == columns.begin;
            unsigned leaders = 0;
            SFIT_FOR_CHANNELS(i) {
                float &held = result.value.at[i];
                const bool leads = first || x.at[i] > held || isnan(x.at[i]);
                const float largest = leads ? x.at[i] : held;
                held = average ? held + x.at[i] : largest;
                leaders |= leads ? 1U << i : 0U;
            }
            result.winners = row == watched_row ? leaders : result.winners & ~leaders;
        }
    }
    return result;
}

template <typename A>
SFIT_DEVICE_FUNCTION values<A> divide_if_average(const sfit_pool_args &pool, const sfit_tensor &x,
                                                 const pixel &output, values<A> v) {
    if (pool.pooling == SFIT_POOL_AVERAGE) {
        const range rows = sfit_pool_inputs(&pool, &x, 0, output.row);
        const range columns = sfit_pool_inputs(&pool, &x, 1, output.column);
        const float area =
            sfit_pool_area(&pool, rows.end - rows.begin, columns.end - columns.begin);
        SFIT_FOR_CHANNELS(i) {
            v.at[i] /= area;
        }
    }
    return v;
}

struct pool_rule {
    sfit_pool_args pool;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        const pixel output = locate(pool.y, row);
        return divide_if_average(pool, pool.x, output,
                                 scan_window<A>(pool, output, channel, -1).value);
    }
};

struct pool_backward_rule {
    sfit_pool_args pool;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        const pixel input = locate(pool.dx, row);
        const range rows = sfit_pool_outputs(&pool, 0, input.row, 1);
        const range columns = sfit_pool_outputs(&pool, 1, input.column, 1);
        values<A> sum = {};
        for (int r = rows.begin; r < rows.end; r++) {
            for (int c = columns.begin; c < columns.end; c++) {
                const pixel output = {input.frame, r, c};
                values<A> dy = load_any<A>(pool.y, row_of(pool.y, output), channel);
                dy = pool.adaptive ? divide_if_average(pool, pool.dx, output, dy) : dy;
                const unsigned routed = pool.pooling == SFIT_POOL_MAX
                                            ? scan_window<A>(pool, output, channel, row).winners
                                            : ~0U;
                SFIT_FOR_CHANNELS(i) {
                    sum.at[i] += (routed >> i & 1U) != 0 ? dy.at[i] : 0.0F;
                }
            }
        }
        return pool.adaptive ? sum : divide_if_average(pool, pool.dx, {}, sum);
    }
};

/* Where a pixel lies in an output's window. */
SFIT_DEVICE_FUNCTION unsigned place_in(const sfit_window &w, const pixel &output, int row,
                                       int column) {
    return static_cast<unsigned>((row - output.row * w.stride[0] + w.padding[0]) * w.size[1] +
                                 column - output.column * w.stride[1] + w.padding[1]);
}

/* A maximum of reals that leaves its winners, or that stands in for one after a norm. */
struct peaks_rule {
    sfit_pool_args pool;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        const int count = channels_from<A>(channel, pool.x.channels);
        const pixel output = locate(pool.y, row);
        const range rows = sfit_pool_inputs(&pool, &pool.x, 0, output.row);
        const range columns = sfit_pool_inputs(&pool, &pool.x, 1, output.column);
        const values<A> gamma =
            pool.gamma.data ? load_each<A>(pool.gamma.data, channel, count) : all_equal<A>(1.0F);
        values<A> peak = {};
        unsigned places[A::width] = {};
        for (int r = rows.begin; r < rows.end; r++) {
            for (int c = columns.begin; c < columns.end; c++) {
                const int64_t input = row_of(pool.x, {output.frame, r, c});
                const values<A> x = load_real<A>(pool.x, input * pool.x.channels + channel, count);
                const bool first = r == rows.begin && c == columns.begin;
                SFIT_FOR_CHANNELS(i) {
                    const bool leads = first || isnan(x.at[i]) ||
                                       (gamma.at[i] > 0.0F && x.at[i] > peak.at[i]) ||
                                       (gamma.at[i] < 0.0F && x.at[i] < peak.at[i]);
                    peak.at[i] = leads ? x.at[i] : peak.at[i];
                    places[i] = leads ? place_in(pool.window, output, r, c) : places[i];
                }
            }
        }
        if (pool.winners.data) {
            counts<A> bytes = {};
            SFIT_FOR_CHANNELS(i) {
                bytes.at[i / 4] |= places[i] << (i % 4 * 8);
            }
            store_counts<A>(pool.winners, row * pool.y.channels + channel, count, bytes);
        }
        return peak;
    }
};

/* Most cards are slow in double, so the norm's sums become means once, for every pixel. */
struct means_task {
    sfit_pool_args pool;
    sfit_position at;
    float *means;

    SFIT_DEVICE_FUNCTION void operator()(int64_t index) const {
        const int64_t group = index / (2 * pool.x.channels);
        const double count = sfit_norm_count(&pool.x, pool.per_step, &pool.alive, &at, group);
        const double sum = static_cast<const double *>(pool.sums.data)[index];
        means[index] = count > 0.0 ? static_cast<float>(sum / count) : 0.0F;
    }
};

struct spread_rule {
    sfit_pool_args pool;
    const float *means;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> through_statistics(int64_t frame, int64_t row, int channel,
                                                      int count) const {
        const int64_t channels = pool.x.channels;
        const int64_t first = (pool.per_step ? frame % pool.x.steps : 0) * 2 * channels + channel;
        const values<A> mean = load_each<A>(pool.statistics.data, first, count);
        const values<A> inverse = load_each<A>(pool.statistics.data, first + channels, count);
        const values<A> of_d = load_floats<A>(means, first, count);
        const values<A> of_d_xhat = load_floats<A>(means, first + channels, count);
        const values<A> gamma = load_each<A>(pool.gamma.data, channel, count);
        values<A> v = load_real<A>(pool.x, row * channels + channel, count);
        SFIT_FOR_CHANNELS(i) {
            const float xhat = sfit_norm_standardize(v.at[i], mean.at[i], inverse.at[i]);
            v.at[i] = sfit_norm_backward(0.0F, xhat, of_d.at[i], of_d_xhat.at[i],
                                         gamma.at[i] * inverse.at[i]);
        }
        return v;
    }

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        const int count = channels_from<A>(channel, pool.dx.channels);
        const pixel input = locate(pool.dx, row);
        const range rows = sfit_pool_outputs(&pool, 0, input.row, 1);
        const range columns = sfit_pool_outputs(&pool, 1, input.column, 1);
        values<A> sum = {};
        if (pool.sums.data) {
            sum = through_statistics<A>(input.frame, row, channel, count);
        }
        for (int r = rows.begin; r < rows.end; r++) {
            for (int c = columns.begin; c < columns.end; c++) {
                const pixel output = {input.frame, r, c};
                const int64_t element = row_of(pool.y, output) * pool.y.channels + channel;
                const values<A> dy = load_real<A>(pool.y, element, count);
                const counts<A> winners = load_counts<A>(pool.winners, element, count);
                const unsigned place = place_in(pool.window, output, input.row, input.column);
                SFIT_FOR_CHANNELS(i) {
                    const bool won = (winners.at[i / 4] >> (i % 4 * 8) & 0xFFU) == place;
                    sum.at[i] += won ? dy.at[i] : 0.0F;
                }
            }
        }
        return sum;
    }
};

cudaError_t spread_peaks(const sfit_op *op, cudaStream_t stream) {
    const sfit_pool_args &pool = op->pool;
    auto *means = static_cast<float *>(op->scratch.data);
    if (pool.sums.data) {
        const int64_t count = sfit_norm_groups(&pool.x, pool.per_step) * 2 * pool.x.channels;
        SFIT_LAUNCH_TRY(launch_each(count, stream, means_task{pool, op->at, means}));
    }
    return launch_rows(spread_rule{pool, means}, {pool.y}, all_steps(pool.dx), op->accumulate,
                       stream);
}

} // namespace

cudaError_t sfit_cuda_pool(const sfit_op *op, cudaStream_t stream) {
    if (op->pool.winners.data || op->pool.gamma.data) {
        return launch_rows(peaks_rule{op->pool}, {op->pool.x}, all_steps(op->pool.y), false,
                           stream);
    }
    return launch_rows(pool_rule{op->pool}, {op->pool.x}, all_steps(op->pool.y), op->accumulate,
                       stream);
}

cudaError_t sfit_cuda_pool_backward(const sfit_op *op, cudaStream_t stream) {
    if (op->pool.winners.data) {
        return spread_peaks(op, stream);
    }
    return launch_rows(pool_backward_rule{op->pool}, {op->pool.y}, all_steps(op->pool.dx),
                       op->accumulate, stream);
}
