/* Ops that move, convert or mask elements. */
#include "kernels/cuda/rows.cuh"
#include "kernels/equations/draws.h"
#include "kernels/equations/exchange.h"
#include "kernels/equations/lengths.h"

namespace {

struct convert_rule {
    sfit_tensor x;
    int64_t rows;
    sfit_cuda_bias bias;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        const int count = row < rows ? channels_from<A>(channel, x.channels) : 0;
        values<A> result = load_any<A>(x, row, channel, count);
        if (bias.values) {
            SFIT_FOR_CHANNELS(i) {
                const int at = channel + i - bias.first;
                result.at[i] += at >= 0 && at < bias.count ? bias.values[at] : 0.0F;
            }
        }
        return result;
    }
};

struct combine_rule {
    sfit_op_kind kind;
    time_window x;
    sfit_tensor x2;
    int64_t y_steps;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        if (kind == SFIT_OP_COPY || kind == SFIT_OP_ADD) {
            values<A> result = load_any<A>(x.tensor, x.tensor_row(row), channel);
            if (kind == SFIT_OP_ADD) {
                add_to(result, load_any<A>(x2, row, channel));
            }
            return result;
        }
        /* Each step of y is the sum of all of x's, and one of the two has a single step. */
        const int64_t pixels = sfit_pixels(&x.tensor);
        const int64_t first = row / (y_steps * pixels) * x.tensor.steps * pixels + row % pixels;
        values<A> sum = load_any<A>(x.tensor, first, channel);
        for (int step = 1; step < x.tensor.steps; step++) {
            add_to(sum, load_any<A>(x.tensor, first + step * pixels, channel));
        }
        return sum;
    }
};

struct read_rule {
    sfit_tensor x;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        return load_any<A>(x, row, channel);
    }
};

/* Which steps of a window each sample reaches. */
struct living_steps {
    const void *lengths;
    int64_t first_step, steps;

    SFIT_DEVICE_FUNCTION bool include(int64_t frame) const {
        return frame % steps < sfit_steps_alive(lengths, frame / steps, first_step, steps);
    }
};

/* An x of one step stands for all. */
struct import_rule {
    sfit_tensor x;
    int64_t x_step, first_fed;
    living_steps alive;
    float gain;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        const int64_t pixels = sfit_pixels(&x);
        const int64_t frame = row / pixels;
        const int64_t step = x.steps == 1 ? 0 : x_step + frame % alive.steps;
        const int64_t plane = (frame / alive.steps * x.steps + step) * x.channels + channel;
        const int64_t first = plane * pixels + (row - frame * pixels);
        const bool fed = frame % alive.steps >= first_fed && alive.include(frame);
        const int count = fed ? channels_from<A>(channel, x.channels) : 0;
        values<A> result;
        SFIT_FOR_CHANNELS(i) {
            result.at[i] =
                i < count ? gain * static_cast<const float *>(x.data)[first + i * pixels] : 0.0F;
        }
        return result;
    }
};

template <typename A>
struct mask_task {
    sfit_tensor y;
    living_steps alive;
    int64_t frame_threads;

    SFIT_DEVICE_FUNCTION void operator()(int64_t index) const {
        const int64_t frame = index / frame_threads;
        const int64_t elements = sfit_pixels(&y) * y.channels;
        const int64_t first = (index - frame * frame_threads) * A::width;
        if (!alive.include(frame)) {
            store_real<A>(y, frame * elements + first, channels_from<A>(first, elements), {});
        }
    }
};

/* DROPOUT and ENCODE, of the values that another rule gives. */
template <typename Source>
struct draws_rule {
    Source source;
    sfit_tensor y;
    sfit_position at;
    uint64_t key;
    float p, keep_scale;
    sfit_dropped over;
    bool encode, each_step;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        const int64_t frame = row / sfit_pixels(&y);
        const bool one_draw = over == SFIT_DROPS_SAMPLES;
        const int64_t pixel = over == SFIT_DROPS_ELEMENTS ? row % sfit_pixels(&y) : 0;
        const int64_t first = one_draw ? 0 : pixel * y.channels + channel;
        const int64_t sample = at.first_sample + frame / y.steps;
        const int64_t step = each_step ? at.first_step + frame % y.steps : 0;
        values<A> result = source.template compute<A>(row, channel);
        sfit_draw draw = {};
        SFIT_FOR_CHANNELS(i) {
            const int own = A::whole ? i % 4 : static_cast<int>((first + i) % 4);
            const int place = one_draw ? 0 : own;
            if (i == 0 || (own == 0 && !one_draw)) {
                draw = sfit_dropout_draw(key, first + i, step, sample, at.training_step);
            }
            /* Chosen, not indexed, so that the draw stays in registers. */
            const uint32_t even = place < 2 ? draw.word[0] : draw.word[2];
            const uint32_t odd = place < 2 ? draw.word[1] : draw.word[3];
            const float uniform = sfit_uniform(place % 2 == 0 ? even : odd);
            result.at[i] = sfit_apply_draw(encode, uniform, result.at[i], p, keep_scale);
        }
        return result;
    }
};

template <typename Source>
draws_rule<Source> with_draws(const sfit_op *op, const Source &source) {
    const bool encode = op->kind == SFIT_OP_ENCODE;
    const sfit_dropout_args how = encode ? sfit_dropout_args{} : op->dropout;
    return {source,         op->map.y, op->at, sfit_draw_key(op),       how.p,
            how.keep_scale, how.over,  encode, sfit_draws_each_step(op)};
}

/* Matches elements by their place in C, H, W order. A planar tensor is stored in that order. */
struct reorder_rule {
    time_window x;
    bool y_planar;
    int64_t y_pixels;
    int y_channels;
    int64_t terms; /* steps of x to sum */
    float gain;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        const int64_t x_pixels = sfit_pixels(&x.tensor);
        const int64_t pixel = row % y_pixels;
        const int64_t first_row = x.tensor_row(row / y_pixels * x_pixels);
        values<A> result = {};
        SFIT_FOR_CHANNELS(i) {
            const int c = channel + i;
            const int64_t place = y_planar ? pixel * y_channels + c : c * y_pixels + pixel;
            const int64_t x_channel = place / x_pixels;
            if (c < y_channels) {
                const int64_t x_row = first_row + place - x_channel * x_pixels;
                result.at[i] = gain * sum_of_steps(x_row, static_cast<int>(x_channel));
            }
        }
        return result;
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION float sum_of_steps(int64_t row, int channel) const {
        float sum = -0.0F; /* which leaves a single term's bits alone */
#pragma unroll 1
        for (int64_t term = 0; term < terms; term++) {
            sum += load_one(x.tensor, row + term * sfit_pixels(&x.tensor), channel);
        }
        return sum;
    }
};

struct rate_task {
    sfit_op op;

    SFIT_DEVICE_FUNCTION void operator()(int64_t /*index*/) const {
        sfit_rate(&op);
    }
};

struct nothing {
    SFIT_DEVICE_FUNCTION void operator()(int64_t /*index*/) const {}
};

int64_t shared_steps(const sfit_op *op) {
    return sfit_min(op->map.x.steps - sfit_x_step(op), op->map.y.steps - sfit_y_step(op));
}

time_window x_window(const sfit_op *op) {
    return {op->map.x, sfit_x_step(op), shared_steps(op)};
}

time_window y_window(const sfit_op *op) {
    return {op->map.y, sfit_y_step(op), shared_steps(op)};
}

living_steps living_steps_of(const sfit_op *op) {
    return {op->port.lengths.data, op->at.first_step, op->map.y.steps};
}

import_rule import_of(const sfit_op *op) {
    return {op->map.x, sfit_x_step(op), sfit_import_first_step(op), living_steps_of(op),
            sfit_port_gain(op)};
}

/* Describes C, H, W storage as rows of W elements. */
void view_as_planes(sfit_tensor &t) {
    t = {t.data, t.storage, t.scale, t.samples, t.steps, t.channels, t.height, t.width};
}

} // namespace

cudaError_t sfit_cuda_convert(const sfit_tensor *from, const sfit_tensor *to,
                              const sfit_cuda_bias *bias, bool accumulate, cudaStream_t stream) {
    return launch_rows(convert_rule{*from, sfit_rows(from), bias ? *bias : sfit_cuda_bias{}},
                       {*from}, all_steps(*to), accumulate, stream);
}

cudaError_t sfit_cuda_combine(const sfit_op *op, cudaStream_t stream) {
    const sfit_map_args &map = op->map;
    const bool over_time = op->kind == SFIT_OP_REPEAT || op->kind == SFIT_OP_SUM_TIME;
    const combine_rule rule = {op->kind, x_window(op), map.x2, map.y.steps};
    return launch_rows(rule, {map.x, op->kind == SFIT_OP_ADD ? map.x2 : map.x},
                       over_time ? all_steps(map.y) : y_window(op), op->accumulate, stream);
}

cudaError_t sfit_cuda_dropout(const sfit_op *op, cudaStream_t stream) {
    const sfit_map_args &map = op->map;
    return launch_rows(with_draws(op, read_rule{map.x}), {map.x}, all_steps(map.y), op->accumulate,
                       stream);
}

cudaError_t sfit_cuda_import(const sfit_op *op, cudaStream_t stream) {
    return launch_rows(import_of(op), {}, all_steps(op->map.y), op->accumulate, stream);
}

cudaError_t sfit_cuda_encode(const sfit_op *op, cudaStream_t stream) {
    return launch_rows_as<odd_rows>(with_draws(op, import_of(op)), all_steps(op->map.y), false,
                                    stream);
}

cudaError_t sfit_cuda_mask(const sfit_op *op, cudaStream_t stream) {
    const sfit_tensor &y = op->map.y;
    return with_access(y, [&](auto access) {
        using A = decltype(access);
        const int64_t frame_threads = sfit_ceil_div(sfit_pixels(&y) * y.channels, A::width);
        return launch_each(sfit_frames(&y) * frame_threads, stream,
                           mask_task<A>{y, living_steps_of(op), frame_threads});
    });
}

cudaError_t sfit_cuda_reorder(const sfit_op *op, cudaStream_t stream) {
    const bool y_planar = op->kind == SFIT_OP_EXPORT;
    const sfit_export_steps time =
        y_planar ? sfit_export_steps_of(op)
                 : sfit_export_steps{op->map.x.steps, 1, 0, 0, op->accumulate};
    const time_window x = {op->map.x, time.x_first, time.steps};
    time_window y = {op->map.y, time.y_first, time.steps};
    if (y_planar) {
        view_as_planes(y.tensor);
    }
    const reorder_rule rule = {x,
                               y_planar,
                               sfit_pixels(&y.tensor),
                               y.tensor.channels,
                               time.terms,
                               y_planar ? sfit_port_gain(op) : 1.0F};
    return launch_rows_as<odd_rows>(rule, y, time.adds, stream);
}

cudaError_t sfit_cuda_rate(const sfit_op *op, cudaStream_t stream) {
    return launch_each(1, stream, rate_task{*op});
}

cudaError_t sfit_cuda_probe(cudaStream_t stream) {
    return launch_each(1, stream, nothing());
}
