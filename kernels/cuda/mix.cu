/* Weighted sums over timesteps. Every output gathers its own terms, so nothing needs atomics. */
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/totals.cuh"

namespace {

/* A few channels of one pixel of one sample, at any step. */
template <typename A>
struct column {
    const sfit_op &op;
    int64_t sample, pixel;
    int channel;

    [[nodiscard]] SFIT_DEVICE_FUNCTION int64_t row(const sfit_tensor &t, int64_t step) const {
        return (sample * t.steps + step) * sfit_pixels(&t) + pixel;
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION values<A> load(const sfit_tensor &t, int64_t step) const {
        return t.data ? load_any<A>(t, row(t, step), channel) : values<A>{};
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION bool lives(int64_t u) const {
        return u < sfit_steps_alive(op.mix.lengths.data, sample, op.at.first_step, op.mix.x.steps);
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION values<A> input(int64_t u) const {
        if (u < 0) {
            return load(op.mix.state_in, sfit_mix_past(&op.mix) + u);
        }
        return lives(u) ? load(op.mix.x, u) : values<A>{};
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION values<A> output(int64_t t) const {
        const sfit_steps sources = sfit_mix_sources(&op, t);
        values<A> sum = all_equal<A>(sfit_mix_bias(&op, t));
        for (int64_t u = sources.begin; u < sources.end; u++) {
            add_multiple(sum, sfit_mix_weight(&op, t, u), input(u));
        }
        return sum;
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION values<A> gradient(int64_t u) const {
        if (!lives(u)) {
            return {};
        }
        const int64_t carried = u - (op.mix.x.steps - sfit_mix_past(&op.mix));
        const sfit_steps readers = sfit_mix_readers(&op, u);
        values<A> sum = carried >= 0 ? load(op.mix.carry, carried) : values<A>{};
        for (int64_t t = readers.begin; t < readers.end; t++) {
            add_multiple(sum, sfit_mix_weight(&op, t, u), load(op.mix.y, t));
        }
        return sum;
    }

    static SFIT_DEVICE_FUNCTION void add_multiple(values<A> &sum, float weight,
                                                  const values<A> &v) {
        SFIT_FOR_CHANNELS(i) {
            sum.at[i] += weight * v.at[i];
        }
    }
};

struct mix_rule {
    sfit_op op;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        const int64_t frame = row / sfit_pixels(&op.mix.x);
        const int64_t step = frame % op.mix.x.steps;
        const column<A> c = {op, frame / op.mix.x.steps, row % sfit_pixels(&op.mix.x), channel};
        return op.kind == SFIT_OP_MIX ? c.output(step) : c.gradient(step);
    }
};

int64_t column_count(const sfit_tensor &x) {
    return x.samples * sfit_pixels(&x) * sfit_ceil_div(x.channels, odd_rows::width);
}

SFIT_DEVICE_FUNCTION column<odd_rows> column_at(const sfit_op &op, int64_t index) {
    const int64_t across = sfit_ceil_div(op.mix.x.channels, odd_rows::width);
    const int64_t site = index / across;
    return {op, site / sfit_pixels(&op.mix.x), site % sfit_pixels(&op.mix.x),
            static_cast<int>(index % across) * odd_rows::width};
}

/* Moves the state on, or the carry back, in the order that lets either be its own source. */
struct handover_task {
    sfit_op op;

    SFIT_DEVICE_FUNCTION void operator()(int64_t index) const {
        const column<odd_rows> c = column_at(op, index);
        const bool forward = op.kind == SFIT_OP_MIX;
        const sfit_tensor &to = forward ? op.mix.state_out : op.mix.carry;
        const int64_t past = sfit_mix_past(&op.mix);
        for (int64_t done = 0; done < past; done++) {
            const int64_t at = forward ? done : past - 1 - done;
            store_floats<odd_rows>(to.data, c.row(to, at) * to.channels + c.channel,
                                   channels_from<odd_rows>(c.channel, to.channels),
                                   forward ? c.input(op.mix.x.steps - past + at)
                                           : c.gradient(at - past));
        }
    }
};

struct sums_args {
    sfit_op op;
    int64_t columns, stripes;
};

/* A block makes one of the sums, over one stripe of the columns. */
SFIT_KERNEL sums_kernel(const sums_args args) {
    const sfit_op &op = args.op;
    const int64_t index = blockIdx.x % sfit_mix_sums(&op.mix);
    const int64_t stripe = blockIdx.x / sfit_mix_sums(&op.mix);
    const int64_t t = index / sfit_mix_columns(&op.mix);
    const int64_t which = index % sfit_mix_columns(&op.mix);
    const int64_t u = sfit_mix_column_step(&op, t, which);
    double sum = 0;
    for (int64_t at = stripe * THREADS + thread_in_block(); at < args.columns;
         at += args.stripes * THREADS) {
        using A = odd_rows;
        const column<A> c = column_at(op, at);
        const values<A> dy = c.load(op.mix.y, t);
        const values<A> x = which == sfit_mix_reach(&op.mix) ? all_equal<A>(1.0F) : c.input(u);
        float products = 0;
        SFIT_FOR_CHANNELS(i) {
            products += dy.at[i] * x.at[i];
        }
        sum += static_cast<double>(products);
    }
    sum = sum_in_block(sum, 1);
    if (thread_in_block() == 0) {
        static_cast<double *>(op.scratch.data)[blockIdx.x] = sum;
    }
}

struct total_task {
    sfit_op op;
    int64_t stripes;

    SFIT_DEVICE_FUNCTION void operator()(int64_t index) const {
        sfit_mix_add_total(&op, static_cast<const double *>(op.scratch.data), stripes, index);
    }
};

cudaError_t add_gradients(const sfit_op &op, cudaStream_t stream) {
    const int64_t sums = sfit_mix_sums(&op.mix);
    const int64_t columns = column_count(op.mix.x);
    const int64_t worthwhile = sfit_ceil_div(columns, int64_t{THREADS} * SFIT_CUDA_RUN_ROWS);
    const int64_t stripes = sfit_max(sfit_min(SFIT_CUDA_MIX_BLOCKS / sums, worthwhile), 1);
    SFIT_LAUNCH_TRY(
        launch_blocks(sums_kernel, sums * stripes, stream, sums_args{op, columns, stripes}));
    return launch_each(sfit_mix_totals(&op.mix), stream, total_task{op, stripes});
}

} // namespace

cudaError_t sfit_cuda_mix(const sfit_op *op, cudaStream_t stream) {
    const sfit_mix_args &a = op->mix;
    const sfit_tensor &result = op->kind == SFIT_OP_MIX ? a.y : a.dx;
    if (a.weight_gradient.data) {
        SFIT_LAUNCH_TRY(add_gradients(*op, stream));
    }
    if (!result.data) {
        return cudaSuccess;
    }
    SFIT_LAUNCH_TRY(
        launch_rows(mix_rule{*op}, {a.x, a.y}, all_steps(result), op->accumulate, stream));
    const bool hands_over = a.state_out.data || a.carry.data;
    return launch_each(hands_over ? column_count(a.x) : 0, stream, handover_task{*op});
}
