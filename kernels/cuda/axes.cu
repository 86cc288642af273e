/* Ops along a frame's axes: placing, permuting and reducing. */
#include "kernels/cuda/rows.cuh"
#include "kernels/equations/bit_rows.h"
#include "kernels/equations/reduction.h"

namespace {

struct placed {
    sfit_tensor x;
    int channel, row, column; /* its origin */

    /* Zeros outside x. Only whole vectors need the origin's channel to be aligned. */
    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> load(const pixel &output, int output_channel) const {
        const int64_t r = static_cast<int64_t>(output.row) - row;
        const int64_t c = static_cast<int64_t>(output.column) - column;
        const int first = output_channel - channel;
        values<A> result = {};
        if (r < 0 || r >= x.height || c < 0 || c >= x.width) {
            return result;
        }
        const int64_t from = row_of(x, {output.frame, static_cast<int>(r), static_cast<int>(c)});
        if constexpr (A::whole) {
            if (first >= 0) {
                result = load_any<A>(x, from, first);
            }
        } else {
            SFIT_FOR_CHANNELS(i) {
                if (first + i >= 0 && first + i < x.channels) {
                    result.at[i] = load_one(x, from, first + i);
                }
            }
        }
        return result;
    }

    /* Stands for the channels before the origin, which vectors must fit too. */
    [[nodiscard]] sfit_tensor skipped() const {
        sfit_tensor before = x;
        before.channels = channel;
        return before;
    }
};

struct place_rule {
    placed first, second;
    sfit_tensor y;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        const pixel output = locate(y, row);
        values<A> result = first.load<A>(output, channel);
        add_to(result, second.load<A>(output, channel));
        return result;
    }
};

struct permute_rule {
    sfit_permute_args args;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        const int x_pixels = static_cast<int>(sfit_pixels(&args.x));
        const int y_pixels = static_cast<int>(sfit_pixels(&args.y));
        const int64_t frame = row / y_pixels;
        const int at = static_cast<int>(row - frame * y_pixels);
        values<A> result = {};
        SFIT_FOR_CHANNELS(i) {
            if (channel + i < args.y.channels) {
                const int source = sfit_permuted_index(&args.walk, (channel + i) * y_pixels + at);
                result.at[i] =
                    load_one(args.x, frame * x_pixels + source % x_pixels, source / x_pixels);
            }
        }
        return result;
    }
};

/* The sum of a run of one row's channels. */
SFIT_DEVICE_FUNCTION float sum_of_channels(const sfit_tensor &x, int64_t row, int first,
                                           int count) {
    if (x.storage == SFIT_BITS) {
        int spikes = 0;
        for (int done = 0; done < count; done += 32) {
            spikes += __popc(sfit_bits_at(&x, row, first + done, count - done));
        }
        return static_cast<float>(spikes) * x.scale;
    }
    float sum = 0;
    for (int done = 0; done < count; done++) {
        sum += load_one(x, row, first + done);
    }
    return sum;
}

struct sum_rule {
    sfit_tensor x, y;
    sfit_reduced_block block;
    float divisor;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> term(int64_t row, int channel) const {
        if (block.channels == 1) {
            return load_any<A>(x, row, channel);
        }
        values<A> result = {};
        SFIT_FOR_CHANNELS(i) {
            if (channel + i < y.channels) {
                result.at[i] =
                    sum_of_channels(x, row, (channel + i) * block.channels, block.channels);
            }
        }
        return result;
    }

    /* Each row is summed by itself first, which keeps a large map's rounding small. */
    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        const int64_t corner = row_of(x, locate(y, row));
        values<A> sum = {};
        for (int64_t r = 0; r < block.rows; r++) {
            values<A> of_row = {};
            for (int c = 0; c < block.columns; c++) {
                add_to(of_row, term<A>(corner + r * x.width + c, channel));
            }
            add_to(sum, of_row);
        }
        SFIT_FOR_CHANNELS(i) {
            sum.at[i] /= divisor;
        }
        return sum;
    }
};

struct maximum_rule {
    sfit_reduce_args args;
    sfit_reduced_block block;

    [[nodiscard]] SFIT_DEVICE_FUNCTION sfit_maximum maximum(int64_t corner, int channel) const {
        sfit_maximum m = sfit_maximum_start(args.how);
        for (int r = 0; r < block.rows; r++) {
            for (int c = 0; c < block.columns; c++) {
                const int64_t row = corner + static_cast<int64_t>(r) * args.x.width + c;
                for (int k = 0; k < block.channels; k++) {
                    const float value = load_one(args.x, row, channel * block.channels + k);
                    sfit_maximum_take(&m, args.how, value, sfit_member_at(block, k, r, c));
                }
            }
        }
        return m;
    }

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        const int64_t corner = row_of(args.x, locate(args.y, row));
        auto *marks = static_cast<int32_t *>(args.marks.data);
        values<A> result = {};
        SFIT_FOR_CHANNELS(i) {
            if (channel + i < args.y.channels) {
                const sfit_maximum m = maximum(corner, channel + i);
                result.at[i] = m.value;
                if (marks) {
                    marks[row * args.y.channels + channel + i] = m.mark;
                }
            }
        }
        return result;
    }
};

struct spread_rule {
    sfit_reduce_args args;
    sfit_reduced_block block;
    float share;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        const pixel at = locate(args.dx, row);
        const int64_t from =
            row_of(args.dy, {at.frame, at.row / block.rows, at.column / block.columns});
        const auto *marks = static_cast<const int32_t *>(args.marks.data);
        values<A> result = {};
        SFIT_FOR_CHANNELS(i) {
            const int output = (channel + i) / block.channels;
            if (output < args.dy.channels) {
                result.at[i] = share * load_one(args.dy, from, output);
            }
            if (output < args.dy.channels && marks) {
                const sfit_maximum m = {load_one(args.y, from, output),
                                        marks[from * args.dy.channels + output]};
                const int member = sfit_member_at(block, (channel + i) % block.channels,
                                                  at.row % block.rows, at.column % block.columns);
                result.at[i] = sfit_maximum_gradient(
                    m, args.how, load_one(args.x, row, channel + i), member, result.at[i]);
            }
        }
        return result;
    }
};

placed placed_at(const sfit_tensor &x, const int32_t origin[3]) {
    return {x, origin[0], origin[1], origin[2]};
}

} // namespace

cudaError_t sfit_cuda_place(const sfit_op *op, cudaStream_t stream) {
    const sfit_place_args &a = op->place;
    const place_rule rule = {placed_at(a.x, a.origin[0]), placed_at(a.x2, a.origin[1]), a.y};
    return launch_rows(rule, {a.x, a.x2, rule.first.skipped(), rule.second.skipped()},
                       all_steps(a.y), op->accumulate, stream);
}

cudaError_t sfit_cuda_permute(const sfit_op *op, cudaStream_t stream) {
    return launch_rows_as<odd_rows>(permute_rule{op->permute}, all_steps(op->permute.y),
                                    op->accumulate, stream);
}

/* Narrow threads, since there are few outputs to share the work among. */
cudaError_t sfit_cuda_reduce(const sfit_op *op, cudaStream_t stream) {
    const sfit_reduce_args &a = op->reduce;
    const sfit_reduced_block block = sfit_reduced_block_of(&a.x, &a.y);
    if (sfit_is_maximum(a.how)) {
        return launch_rows_as<odd_rows>(maximum_rule{a, block}, all_steps(a.y), op->accumulate,
                                        stream);
    }
    const sum_rule rule = {a.x, a.y, block, sfit_reduction_divisor(a.how, block)};
    return launch_rows_as<odd_rows>(rule, all_steps(a.y), op->accumulate, stream);
}

cudaError_t sfit_cuda_reduce_backward(const sfit_op *op, cudaStream_t stream) {
    const sfit_reduce_args &a = op->reduce;
    const sfit_reduced_block block = sfit_reduced_block_of(&a.dx, &a.dy);
    const spread_rule rule = {a, block, 1 / sfit_reduction_divisor(a.how, block)};
    return launch_rows_as<odd_rows>(rule, all_steps(a.dx), op->accumulate, stream);
}
