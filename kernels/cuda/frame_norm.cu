/* Group norm and layer norm: one kernel leaves every set's moments in scratch, for the others. */
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/totals.cuh"

namespace {

struct normed {
    sfit_frame_norm_args a;
    sfit_set_moments *moments;
    bool backward;

    [[nodiscard]] SFIT_DEVICE_FUNCTION float affine(const sfit_tensor &parameter, float absent,
                                                    int64_t row, int channel) const {
        const auto *floats = static_cast<const float *>(parameter.data);
        return floats ? floats[sfit_affine_index(&a.sets, row % sfit_pixels(&a.x), channel)]
                      : absent;
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION sfit_set_moments moments_at(int64_t row, int channel) const {
        const int64_t region = a.sets.each_position ? row : row / sfit_pixels(&a.x);
        return moments[region * a.sets.groups + channel / (a.x.channels / a.sets.groups)];
    }

    /* The output, or the input's gradient. */
    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        values<A> result = load_any<A>(a.x, row, channel);
        const values<A> dy = backward ? load_any<A>(a.y, row, channel) : values<A>{};
        SFIT_FOR_CHANNELS(i) {
            if (channel + i < a.x.channels) {
                const sfit_set_moments m = moments_at(row, channel + i);
                const float xhat = sfit_set_xhat(m, result.at[i]);
                const float gamma = affine(a.gamma, 1.0F, row, channel + i);
                result.at[i] = backward ? sfit_set_dx(m, xhat, dy.at[i] * gamma)
                                        : xhat * gamma + affine(a.beta, 0.0F, row, channel + i);
            }
        }
        return result;
    }
};

struct moments_args {
    normed n;
    int64_t sets;
    int lanes; /* neighbouring threads that share a set: a power of two */
};

SFIT_KERNEL moments_kernel(const moments_args args) {
    __shared__ double terms[SFIT_SET_SUMS][THREADS];
    const sfit_frame_norm_args &a = args.n.a;
    const int thread = thread_in_block();
    const int lane = thread % args.lanes;
    const int64_t set = thread_in_grid() / args.lanes;
    const int width = a.x.channels / a.sets.groups;
    const int64_t count = set < args.sets ? sfit_set_elements(&a) : 0;
    double sums[SFIT_SET_SUMS] = {};
    for (int64_t i = lane; i < count; i += args.lanes) {
        const int64_t row = set / a.sets.groups * (count / width) + i / width;
        const auto channel = static_cast<int>(set % a.sets.groups * width + i % width);
        const auto x = static_cast<double>(load_one(a.x, row, channel));
        sums[SFIT_SUM_X] += x;
        sums[SFIT_SUM_XX] += x * x;
        if (args.n.backward) {
            const auto g = static_cast<double>(load_one(a.y, row, channel) *
                                               args.n.affine(a.gamma, 1.0F, row, channel));
            sums[SFIT_SUM_G] += g;
            sums[SFIT_SUM_GX] += g * x;
        }
    }
#pragma unroll
    for (int kind = 0; kind < SFIT_SET_SUMS; kind++) {
        terms[kind][thread] = sums[kind];
    }
    __syncthreads();
    if (lane != 0 || count == 0) {
        return;
    }
    for (int other = thread + 1; other < thread + args.lanes; other++) {
#pragma unroll
        for (int kind = 0; kind < SFIT_SET_SUMS; kind++) {
            sums[kind] += terms[kind][other];
        }
    }
    args.n.moments[set] = sfit_set_moments_of(&a, sums);
}

/* A thread sums one stripe of the elements that one parameter serves. */
struct affine_task {
    normed n;
    double *partials; /* [stripes][gamma, beta][parameters] */
    int64_t stripes;

    SFIT_DEVICE_FUNCTION void operator()(int64_t index) const {
        const sfit_frame_norm_args &a = n.a;
        const int64_t parameters = sfit_frame_norm_parameters(&a);
        const int64_t own_channels = a.sets.channel_stride ? a.x.channels : 1;
        const int64_t own_pixels = parameters / own_channels;
        const int64_t other_channels = a.x.channels / own_channels;
        const int64_t stripe = index / parameters;
        const int64_t pixel = index % parameters / own_channels;
        const int64_t first_channel = index % own_channels;
        double gamma = 0;
        double beta = 0;
        for (int64_t i = stripe; i < sfit_elements(&a.x) / parameters; i += stripes) {
            const int64_t row = i / other_channels * own_pixels + pixel;
            const auto channel = static_cast<int>(first_channel + i % other_channels);
            const float dy = load_one(a.y, row, channel);
            const float xhat =
                sfit_set_xhat(n.moments_at(row, channel), load_one(a.x, row, channel));
            gamma += static_cast<double>(dy * xhat);
            beta += static_cast<double>(dy);
        }
        double *mine =
            partials + 2 * stripe * parameters + sfit_affine_index(&a.sets, pixel, first_channel);
        mine[0] = gamma;
        mine[parameters] = beta;
    }
};

cudaError_t add_affine_gradients(const normed &n, void *room, cudaStream_t stream) {
    const int64_t parameters = sfit_frame_norm_parameters(&n.a);
    const int64_t stripes = sfit_cuda_affine_stripes(&n.a);
    auto *partials = static_cast<double *>(room);
    SFIT_LAUNCH_TRY(launch_each(stripes * parameters, stream, affine_task{n, partials, stripes}));
    for (void *gradient : {n.a.gamma_gradient.data, n.a.beta_gradient.data}) {
        if (gradient) {
            SFIT_LAUNCH_TRY(launch_totals<float>({partials, stripes, 2 * parameters, parameters,
                                                  static_cast<float *>(gradient), true},
                                                 stream));
        }
        partials += parameters;
    }
    return cudaSuccess;
}

} // namespace

cudaError_t sfit_cuda_frame_norm(const sfit_op *op, cudaStream_t stream) {
    const sfit_frame_norm_args &a = op->frame_norm;
    const normed n = {a, static_cast<sfit_set_moments *>(op->scratch.data),
                      op->kind == SFIT_OP_FRAME_NORM_BACKWARD};
    const int64_t sets = sfit_frames(&a.x) * sfit_sets_in_frame(&a);
    const int lanes = sfit_cuda_power_of_two(sfit_min(sfit_set_elements(&a) / 8, THREADS));
    SFIT_LAUNCH_TRY(launch_blocks(moments_kernel, sfit_ceil_div(sets * lanes, THREADS), stream,
                                  moments_args{n, sets, lanes}));
    if (sfit_frame_norm_learns(&a)) {
        SFIT_LAUNCH_TRY(add_affine_gradients(n, n.moments + sets, stream));
    }
    const sfit_tensor &result = n.backward ? a.dx : a.y;
    return result.data ? launch_rows_as<odd_rows>(n, all_steps(result), op->accumulate, stream)
                       : cudaSuccess;
}
