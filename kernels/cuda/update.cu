/* The optimizers, and the gradient's norm that clipping and loss scaling need. Tensors are taken
 * as flat runs of four elements, by vector or one by one, with the same result either way. */
#include "kernels/cuda/access.cuh"
#include "kernels/cuda/totals.cuh"

namespace {

using fp32_vectors = whole_vectors<SFIT_F32>;

bool is_whole_vectors(const sfit_tensor &t) {
    return is_aligned(t) && sfit_elements(&t) % fp32_vectors::width == 0;
}

struct squares_args {
    const void *gradient;
    int64_t elements, blocks;
    double *partials;
};

template <typename A>
SFIT_KERNEL squares_kernel(const squares_args args) {
    double sum = 0.0;
#pragma unroll 4
    for (int64_t first = thread_in_grid() * A::width; first < args.elements;
         first += args.blocks * THREADS * A::width) {
        const values<A> g =
            load_floats<A>(args.gradient, first, channels_from<A>(first, args.elements));
        SFIT_FOR_CHANNELS(i) {
            sum += static_cast<double>(g.at[i]) * g.at[i];
        }
    }
    sum = sum_in_block(sum, 1);
    if (thread_in_block() == 0) {
        args.partials[blockIdx.x] = sum;
    }
}

struct control_task {
    sfit_update_args update;

    SFIT_DEVICE_FUNCTION void operator()(int64_t /*index*/) const {
        sfit_control_advance(static_cast<sfit_control *>(update.control.data), &update.optimizer,
                             update.dynamic_scale, update.correction);
    }
};

template <typename A>
struct update_task {
    sfit_update_args update;
    int64_t elements;

    SFIT_DEVICE_FUNCTION void operator()(int64_t index) const {
        auto *control = static_cast<sfit_control *>(update.control.data);
        if (control->skip) {
            return;
        }
        const sfit_update_rule rule =
            update.grouped ? sfit_group_rule(control, &update.optimizer, update.lr_factor)
                           : control->rule;
        const int moments = sfit_optimizer_moments(&update.optimizer);
        const int64_t first = index * A::width;
        const int count = channels_from<A>(first, elements);
        const values<A> gradient = load_floats<A>(update.gradient.data, first, count);
        values<A> weight = load_floats<A>(update.weight.data, first, count);
        values<A> moment[3] = {};
#pragma unroll
        for (int m = 0; m < 3; m++) {
            if (m < moments) {
                moment[m] = load_floats<A>(update.moment[m].data, first, count);
            }
        }
        bool finite = true;
        SFIT_FOR_CHANNELS(i) {
            weight.at[i] = step(rule, moments, weight.at[i], gradient.at[i], moment[0].at[i],
                                moment[1].at[i], moment[2].at[i]);
            finite = finite && (i >= count || sfit_is_finite(weight.at[i]));
        }
        if (!finite) {
            control->not_finite = 1; /* whoever stores, stores the same */
        }
        store_floats<A>(update.weight.data, first, count, weight);
#pragma unroll
        for (int m = 0; m < 3; m++) {
            if (m < moments) {
                store_floats<A>(update.moment[m].data, first, count, moment[m]);
            }
        }
    }

    /* A call for each case: a pointer chosen at run time would push the moments out of registers.
     */
    static SFIT_DEVICE_FUNCTION float step(const sfit_update_rule &rule, int moments, float weight,
                                           float gradient, float &first, float &second,
                                           float &largest) {
        switch (moments) {
        case 0:
            return sfit_sgd_update(&rule, weight, gradient, nullptr);
        case 1:
            return sfit_sgd_update(&rule, weight, gradient, &first);
        case 2:
            return sfit_adam_update(&rule, weight, gradient, &first, &second, nullptr);
        default:
            return sfit_adam_update(&rule, weight, gradient, &first, &second, &largest);
        }
    }
};

} // namespace

cudaError_t sfit_cuda_squares(const sfit_op *op, cudaStream_t stream) {
    const sfit_tensor &gradient = op->update.gradient;
    const int64_t elements = sfit_elements(&gradient);
    const int64_t blocks =
        sfit_min(sfit_ceil_div(elements, THREADS * fp32_vectors::width), SFIT_CUDA_SUMMING_BLOCKS);
    const squares_args args = {gradient.data, elements, blocks,
                               static_cast<double *>(op->scratch.data)};
    SFIT_LAUNCH_TRY(launch_blocks(is_whole_vectors(gradient) ? squares_kernel<fp32_vectors>
                                                             : squares_kernel<odd_rows>,
                                  blocks, stream, args));
    auto *control = static_cast<sfit_control *>(op->update.control.data);
    return add_stripes(args.partials, blocks, 1, &control->squares, stream);
}

cudaError_t sfit_cuda_control(const sfit_op *op, cudaStream_t stream) {
    return launch_each(1, stream, control_task{op->update});
}

cudaError_t sfit_cuda_update(const sfit_op *op, cudaStream_t stream) {
    const sfit_update_args &update = op->update;
    const int64_t elements = sfit_elements(&update.gradient);
    const int64_t runs = sfit_ceil_div(elements, fp32_vectors::width);
    bool whole = is_whole_vectors(update.weight) && is_whole_vectors(update.gradient);
    for (int m = 0; m < sfit_optimizer_moments(&update.optimizer); m++) {
        whole = whole && is_whole_vectors(update.moment[m]);
    }
    return whole ? launch_each(runs, stream, update_task<fp32_vectors>{update, elements})
                 : launch_each(runs, stream, update_task<odd_rows>{update, elements});
}
