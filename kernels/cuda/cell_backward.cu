/* The fused cell's backward passes: CELL_SUMS and CELL_BACKWARD. These are the general kernels; the
 * fast ones are in quad_backward.cuh.
 *
 * Both replay the neurons, then walk back through time. Shared memory holds one segment of steps,
 * so a longer sequence is first run forward to find each segment's starting state. The short
 * segment comes first, which makes that extra run as short as it can be. */
#include "kernels/cuda/cell.cuh"
#include "kernels/cuda/quad_backward.cuh"
#include "kernels/cuda/totals.cuh"

namespace {

/* Steps fetched ahead on the way back. */
constexpr int RING = 2;
static_assert(SEGMENT / 2 % RING == 0, "the ring must turn whole times in a segment");

struct backward_args : cell_args {
    void *norm_scratch; /* partial sums, or the means of the finished ones */
    double *learned;    /* [1 + blocks][SFIT_LEARNED_KINDS]; NULL if no gradient is wanted */
    double *bias;       /* [stripes][channels]; likewise */
    float *checkpoints; /* [segments - 2][states][threads in the grid][a thread's channels] */
    int64_t checkpoint_stride;
    int segments;
    bool accumulate;
};

/* One segment's membranes or, of an unfolded neuron, the states that its steps began with. A thread
 * reads only what it wrote, so no barrier is needed. */
template <typename A>
class history {
  public:
    static SFIT_DEVICE_FUNCTION void keep(int tick, const values<A> &h) {
        raw_vector vector = {};
        SFIT_FOR_CHANNELS(i) {
            vector.at[i % 4] = __float_as_uint(h.at[i]);
            if (i % 4 == 3) {
                entry(tick, i / 4) = vector;
            }
        }
    }

    static SFIT_DEVICE_FUNCTION values<A> recall(int tick) {
        values<A> h;
        raw_vector vector = {};
        SFIT_FOR_CHANNELS(i) {
            if (i % 4 == 0) {
                vector = entry(tick, i / 4);
            }
            h.at[i] = __uint_as_float(vector.at[i % 4]);
        }
        return h;
    }

  private:
    static SFIT_DEVICE_FUNCTION raw_vector &entry(int tick, int part) {
        __shared__ raw_vector membranes[SEGMENT][A::width / 4][THREADS];
        return membranes[static_cast<unsigned>(tick) % SEGMENT][part][thread_in_block()];
    }
};

template <typename A>
SFIT_DEVICE_FUNCTION void replay_step(const cell_args &args, const sfit_neuron &n, int step,
                                      const values<A> &x, neuron_state<A> &state) {
    if (has_current<A>(args)) {
        history<A>::keep(2 * step + 1, state.current);
    }
    if constexpr (A::unfolded) {
        history<A>::keep(has_current<A>(args) ? 2 * step : step, state.v);
        advance(n, x, state);
    } else {
        history<A>::keep(step, advance(n, x, state));
    }
}

template <typename A>
SFIT_DEVICE_FUNCTION neuron_state<A> state_before(const cell_args &args, int step) {
    if (has_current<A>(args)) {
        return {history<A>::recall(2 * step), history<A>::recall(2 * step + 1)};
    }
    return {history<A>::recall(step), {}};
}

/* A bit for each channel in which this pixel is its window's first maximum. */
SFIT_DEVICE_FUNCTION unsigned first_maxima(const cell_args &args, const cell_place &place,
                                           unsigned spikes) {
    unsigned anywhere = spikes;
    unsigned earlier = 0;
    for (int distance = args.grid.tiling.lanes; distance < window_lanes(args); distance *= 2) {
        const unsigned other = exchange(anywhere, distance);
        earlier |= (thread_in_block() & distance) != 0 ? other : 0U;
        anywhere |= other;
    }
    return (spikes & ~earlier) | (place.leads ? ~anywhere : 0U);
}

/* What a step needs on the way back. */
struct step_inputs {
    raw_vector dy, z;
};

template <typename A>
SFIT_DEVICE_FUNCTION step_inputs load_inputs(const cell_args &args, const cell_place &place,
                                             int step) {
    return {
        load_raw<A>(args.cell.y, y_element(args, place, step), step >= 0 ? place.neuron_count : 0),
        load_z<A>(args, place, args.cell.has_norm || A::unfolded ? step : -1)};
}

/* The gradients that the way back carries from step to step. */
template <typename A>
struct gradients {
    neuron_state<A> state;
    float learned[SFIT_LEARNED_KINDS]; /* within a segment */
};

/* The gradient of each spike, from its window's and the firing rate's. */
template <typename A>
SFIT_DEVICE_FUNCTION values<A> route(const backward_args &args, const cell_place &place,
                                     const sfit_neuron &n, int step, const values<A> &h,
                                     values<A> dy) {
    unsigned routed = args.cell.emit_membrane ? 0U : ~0U;
    if (args.cell.pooling == SFIT_POOL_MAX) {
        routed = first_maxima(args, place, spikes_of(n, place, h));
    }
    SFIT_FOR_CHANNELS(i) {
        dy.at[i] = (routed >> i & 1U) != 0 ? dy.at[i] * args.share : 0.0F;
    }
    const auto *of_rate = static_cast<const float *>(args.cell.rate_gradient.data);
    if (of_rate && step < counted_steps(args, place)) {
        SFIT_FOR_CHANNELS(i) {
            dy.at[i] += i < place.neuron_count ? *of_rate : 0.0F;
        }
    }
    return dy;
}

template <typename A>
SFIT_DEVICE_FUNCTION values<A> retreat_folded(const backward_args &args, const cell_place &place,
                                              int step, values<A> d, values<A> &du) {
    const sfit_neuron &n = args.cell.neuron;
    const values<A> h = history<A>::recall(step);
    const values<A> ds = route(args, place, n, step, h, d);
    SFIT_FOR_CHANNELS(i) {
        const float dh = sfit_neuron_backward(&n, h.at[i], ds.at[i], du.at[i]);
        du.at[i] = args.cell.emit_membrane ? dh + d.at[i] : dh;
        d.at[i] = n.gain * du.at[i];
    }
    return d;
}

template <typename A>
SFIT_DEVICE_FUNCTION values<A> retreat_unfolded(const backward_args &args, const cell_place &place,
                                                const sfit_neuron &n, int step, const values<A> &x,
                                                values<A> d, gradients<A> &carried) {
    const neuron_state<A> before = state_before<A>(args, step);
    neuron_state<A> after = before;
    const values<A> h = advance(n, x, after);
    const values<A> ds = route(args, place, n, step, h, d);
    SFIT_FOR_CHANNELS(i) {
        const sfit_neuron_record record = {
            {before.v.at[i], before.current.at[i]}, x.at[i], h.at[i]};
        sfit_neuron_state one = {carried.state.v.at[i], carried.state.current.at[i]};
        d.at[i] = sfit_neuron_retreat(
            &n, record, ds.at[i], args.cell.emit_membrane ? d.at[i] : 0.0F, &one, carried.learned);
        carried.state.v.at[i] = one.v;
        carried.state.current.at[i] = one.current;
    }
    return d;
}

/* Goes back through one step. Returns d, the gradient at the norm's output. */
template <typename A>
SFIT_DEVICE_FUNCTION values<A> retreat(const backward_args &args, const cell_place &place,
                                       const cell_constants<A> &fixed, int step,
                                       const step_inputs &inputs, gradients<A> &carried) {
    const sfit_cell_args &cell = args.cell;
    const values<A> dy = widen<A>(cell.y, inputs.dy);
    if (sfit_neuron_is_cut_after(args.first_step + step, cell.truncate)) {
        carried.state = {};
    }
    if constexpr (A::unfolded) {
        const values<A> x = input_of(cell, place, fixed, inputs.z, step);
        return retreat_unfolded(args, place, fixed.neuron, step, x, dy, carried);
    } else {
        return cell.has_neuron ? retreat_folded(args, place, step, dy, carried.state.v) : dy;
    }
}

/* xhat, and the inverse deviation. */
template <typename A>
SFIT_DEVICE_FUNCTION value_pair<A> standardize(const sfit_cell_args &cell, const cell_place &place,
                                               const raw_vector &raw, int step) {
    const values<A> z = widen<A>(cell.z, raw);
    value_pair<A> pair = load_pair<A>(cell, cell.statistics.data, place, step);
    SFIT_FOR_CHANNELS(i) {
        pair.first.at[i] = sfit_norm_standardize(z.at[i], pair.first.at[i], pair.second.at[i]);
    }
    return pair;
}

/* CELL_SUMS's use of d. Each of the block's sums belongs to one thread, which adds to it. */
template <typename A>
class sum_gatherer {
  public:
    SFIT_DEVICE_FUNCTION explicit sum_gatherer(const backward_args &args) {
        const int lanes = args.grid.tiling.lanes;
        const int64_t channels = args.cell.z.channels;
        const int64_t groups = sfit_cuda_cell_groups(&args.cell);
        lane = thread_in_block() % lanes;
        term = thread_in_block() / lanes;
        const int64_t channel = (cell_tile(args) * lanes + lane) * A::width + term % A::width;
        if (term < 2 * A::width && channel < channels) {
            sums = static_cast<double *>(args.norm_scratch) +
                   (cell_stripe(args) * groups * 2 + term / A::width) * channels + channel;
            for (int64_t group = 0; group < groups; group++) {
                sums[group * 2 * channels] = 0.0;
            }
        }
    }

    SFIT_DEVICE_FUNCTION void take(const backward_args &args, const cell_place &place,
                                   const values<A> & /*gamma*/, const raw_vector &z, int step,
                                   const values<A> &d) {
        /* The padding puts the rows that one warp reads in different banks. */
        __shared__ float terms[2 * A::width][THREADS + SFIT_CUDA_LINE_LANES];
        const int64_t at = (args.cell.per_step ? step : 0) * (INT64_C(2) * args.cell.z.channels);
        const double before = sums ? sums[at] : 0.0;
        const values<A> xhat = standardize<A>(args.cell, place, z, step).first;
        SFIT_FOR_CHANNELS(i) {
            terms[i][thread_in_block()] = d.at[i];
            terms[A::width + i][thread_in_block()] = d.at[i] * xhat.at[i];
        }
        __syncthreads();
        if (sums) {
            float sum = 0.0F;
#pragma unroll 4
            for (int thread = lane; thread < THREADS; thread += args.grid.tiling.lanes) {
                sum += terms[term][thread];
            }
            sums[at] = before + sum;
        }
        __syncthreads();
    }

    SFIT_DEVICE_FUNCTION void end_segment(const gradients<A> & /*carried*/) {}
    SFIT_DEVICE_FUNCTION void end_walk(const backward_args & /*args*/, const cell_place & /*place*/,
                                       const gradients<A> & /*carried*/) {}
    SFIT_DEVICE_FUNCTION void end_block(const backward_args & /*args*/) {}

  private:
    double *sums = nullptr;
    int lane, term;
};

/* CELL_BACKWARD's use of d. */
template <typename A>
class gradient_writer {
  public:
    SFIT_DEVICE_FUNCTION explicit gradient_writer(const backward_args & /*args*/) {}

    SFIT_DEVICE_FUNCTION void take(const backward_args &args, const cell_place &place,
                                   const values<A> &gamma, const raw_vector &z, int step,
                                   values<A> d) {
        const sfit_cell_args &cell = args.cell;
        if (cell.has_norm) {
            const value_pair<A> norm = standardize<A>(cell, place, z, step);
            const value_pair<A> means = cell.sums.data
                                            ? load_pair<A>(cell, args.norm_scratch, place, step)
                                            : value_pair<A>{};
            SFIT_FOR_CHANNELS(i) {
                d.at[i] = sfit_norm_backward(d.at[i], norm.first.at[i], means.first.at[i],
                                             means.second.at[i], gamma.at[i] * norm.second.at[i]);
            }
        }
        add_to(over_time, d);
        if (args.z_stride != 0) {
            write(args, place, step, d);
        }
    }

    SFIT_DEVICE_FUNCTION void end_segment(gradients<A> &carried) {
#pragma unroll
        for (int kind = 0; A::unfolded && kind < SFIT_LEARNED_KINDS; kind++) {
            learned[kind] += carried.learned[kind];
            carried.learned[kind] = 0.0F;
        }
    }

    SFIT_DEVICE_FUNCTION void end_walk(const backward_args &args, const cell_place &place,
                                       const gradients<A> &carried) {
        if (args.z_stride == 0) {
            write(args, place, 0, over_time);
        }
        add_to(of_bias, over_time);
        over_time = {};
        store_state(args, address_in(args, args.cell.carry, place), carried.state);
    }

    SFIT_DEVICE_FUNCTION void end_block(const backward_args &args) {
        if (args.bias) {
            leave_bias_sums(args);
        }
        const bool wanted = A::unfolded && args.learned;
#pragma unroll
        for (int kind = 0; wanted && kind < SFIT_LEARNED_KINDS; kind++) {
            const double sum = sum_in_block(learned[kind], 1);
            if (thread_in_block() == 0) {
                args.learned[(INT64_C(1) + blockIdx.x) * SFIT_LEARNED_KINDS + kind] = sum;
            }
        }
    }

  private:
    SFIT_DEVICE_FUNCTION void leave_bias_sums(const backward_args &args) const {
        const int lanes = args.grid.tiling.lanes;
        const int64_t channels = args.cell.z.channels;
        const int64_t channel = (int64_t{cell_tile(args)} * lanes + thread_in_block()) * A::width;
        SFIT_FOR_CHANNELS(i) {
            const double sum = sum_in_block(of_bias.at[i], lanes);
            if (thread_in_block() < lanes && channel + i < channels) {
                args.bias[cell_stripe(args) * channels + channel + i] = sum;
            }
        }
    }

    static SFIT_DEVICE_FUNCTION void write(const backward_args &args, const cell_place &place,
                                           int step, values<A> dz) {
        const int64_t element = place.z_element + step * args.z_stride;
        if (args.accumulate) {
            add_to(dz, load_real<A>(args.cell.dz, element, place.z_count));
        }
        store_real<A>(args.cell.dz, element, place.z_count, dz);
    }

    values<A> over_time = {}, of_bias = {};
    double learned[SFIT_LEARNED_KINDS] = {};
};

/* Brings the state to the start of a segment, or saves it there on the way out. */
template <typename A>
SFIT_DEVICE_FUNCTION void enter_segment(const backward_args &args, const cell_place &place,
                                        int visit, int segment, neuron_state<A> &state) {
    const int earlier_planes = (segment - 1) * (has_current<A>(args) ? 2 : 1);
    const state_address saved = {
        args.checkpoints, earlier_planes * args.checkpoint_stride + thread_in_grid() * A::width,
        args.checkpoint_stride, place.z_count};
    if (segment == 0) {
        state = load_state<A>(args, address_in(args, args.cell.state_in, place),
                              args.cell.neuron.initial);
    } else if (visit < 0) {
        store_state(args, saved, state);
    } else if (visit > 0) {
        state = load_state<A>(args, saved, 0.0F);
    }
}

/* Visits below 0 run forward through every segment but the last; the rest come back. */
template <typename A, typename Use>
SFIT_DEVICE_FUNCTION void walk_through_time(const backward_args &args, const cell_place &place,
                                            Use &use) {
    const sfit_cell_args &cell = args.cell;
    const cell_constants<A> fixed = load_constants<A>(cell, place);
    const int length = A::unfolded ? sfit_cuda_segment_steps(&cell) : SEGMENT;
    neuron_state<A> state = {};
    gradients<A> carried = {load_state<A>(args, address_in(args, cell.carry, place), 0.0F), {}};
    step_inputs ring[RING];
#pragma unroll
    for (int k = 0; k < RING; k++) {
        ring[k] = load_inputs<A>(args, place, cell.y.steps - 1 - k);
    }
    for (int visit = cell.has_neuron ? 1 - args.segments : 0; visit < args.segments; visit++) {
        const int from_end = visit < 0 ? -visit : visit;
        const int end = cell.y.steps - from_end * length;
        const int begin = end > length ? end - length : 0;
        if (cell.has_neuron) {
            enter_segment(args, place, visit, args.segments - 1 - from_end, state);
            for_inputs(args, place, fixed, begin, end, [&](int step, const values<A> &x) {
                replay_step(args, fixed.neuron, step, x, state);
            });
        }
#pragma unroll 1
        for (int last = end - 1; visit >= 0 && last >= begin; last -= RING) {
#pragma unroll
            for (int k = 0; k < RING; k++) {
                if (last - k >= begin) {
                    const values<A> d = retreat(args, place, fixed, last - k, ring[k], carried);
                    use.take(args, place, fixed.gamma, ring[k].z, last - k, d);
                    ring[k] = load_inputs<A>(args, place, last - k - RING);
                }
            }
        }
        use.end_segment(carried);
    }
    use.end_walk(args, place, carried);
}

template <typename A, template <typename> class Use>
SFIT_KERNEL backward_kernel(const backward_args args) {
    const int64_t block_windows = THREADS / window_lanes(args);
    Use<A> use(args);
    for (int64_t window = cell_stripe(args) * block_windows; window < args.grid.windows;
         window += args.grid.tiling.stripes * block_windows) {
        walk_through_time<A>(args, locate<A>(args, window), use);
    }
    use.end_block(args);
}

/* For one thread. */
struct learned_task {
    sfit_cell_args cell;
    const double *totals;

    SFIT_DEVICE_FUNCTION void operator()(int64_t /*index*/) const {
#pragma unroll
        for (int kind = 0; kind < SFIT_LEARNED_KINDS; kind++) {
            if (cell.learned_gradient[kind].data) {
                sfit_neuron_add_gradient(&cell.neuron, kind, &cell.learned[kind], totals[kind],
                                         &cell.learned_gradient[kind]);
            }
        }
    }
};

struct mean_task {
    sfit_cell_args cell;
    sfit_position at;
    float *means;

    SFIT_DEVICE_FUNCTION void operator()(int64_t index) const {
        const double share = sfit_norm_share(&cell, &at, index / (INT64_C(2) * cell.z.channels));
        means[index] =
            static_cast<float>(static_cast<const double *>(cell.sums.data)[index] * share);
    }
};

backward_args backward_args_for(const sfit_op *op) {
    const sfit_cell_args &cell = op->cell;
    const cell_args shared = cell_args_for(op);
    const sfit_cuda_cell_scratch offsets = sfit_cuda_cell_scratch_for(op);
    char *scratch = static_cast<char *>(op->scratch.data);
    return {shared,
            scratch,
            sfit_cuda_cell_learns(&cell) ? reinterpret_cast<double *>(scratch + offsets.learned)
                                         : nullptr,
            cell.bias_gradient.data ? reinterpret_cast<double *>(scratch) : nullptr,
            reinterpret_cast<float *>(scratch + offsets.checkpoints),
            cell_blocks(shared) * THREADS * sfit_cuda_thread_channels(&cell.z),
            static_cast<int>(sfit_ceil_div(cell.y.steps, sfit_cuda_segment_steps(&cell))),
            op->accumulate};
}

template <template <typename> class Use>
cudaError_t launch_backward(const backward_args &args, cudaStream_t stream) {
    return with_form(args.cell, [&](auto form) {
        return launch_blocks(backward_kernel<decltype(form), Use>, cell_blocks(args), stream, args);
    });
}

int64_t sum_count(const sfit_cell_args &cell) {
    return sfit_cuda_cell_groups(&cell) * 2 * cell.z.channels;
}

cudaError_t add_bias_stripes(const sfit_op *op, int64_t stripes, cudaStream_t stream) {
    const int64_t channels = op->cell.z.channels;
    return launch_totals<float>({static_cast<const double *>(op->scratch.data), stripes, channels,
                                 channels, static_cast<float *>(op->cell.bias_gradient.data), true},
                                stream);
}

cudaError_t general_sums(const sfit_op *op, cudaStream_t stream) {
    const backward_args args = backward_args_for(op);
    SFIT_LAUNCH_TRY(launch_backward<sum_gatherer>(args, stream));
    return add_stripes(args.norm_scratch, args.grid.tiling.stripes, sum_count(op->cell),
                       op->cell.sums.data, stream);
}

cudaError_t general_backward(const sfit_op *op, cudaStream_t stream) {
    const sfit_cell_args &cell = op->cell;
    if (cell.sums.data) {
        const mean_task means = {cell, op->at, static_cast<float *>(op->scratch.data)};
        SFIT_LAUNCH_TRY(launch_each(sum_count(cell), stream, means));
    }
    const backward_args args = backward_args_for(op);
    SFIT_LAUNCH_TRY(launch_backward<gradient_writer>(args, stream));
    if (args.bias) {
        SFIT_LAUNCH_TRY(add_bias_stripes(op, args.grid.tiling.stripes, stream));
    }
    if (!args.learned) {
        return cudaSuccess;
    }
    SFIT_LAUNCH_TRY(
        launch_totals<double>({args.learned + SFIT_LEARNED_KINDS, cell_blocks(args),
                               SFIT_LEARNED_KINDS, SFIT_LEARNED_KINDS, args.learned, false},
                              stream));
    return launch_each(1, stream, learned_task{cell, args.learned});
}

} // namespace

cudaError_t sfit_cuda_general_cell_backward(const sfit_op *op, cudaStream_t stream) {
    return op->kind == SFIT_OP_CELL_SUMS ? general_sums(op, stream) : general_backward(op, stream);
}

cudaError_t sfit_cuda_cell_sums(const sfit_op *op, cudaStream_t stream) {
    if (sfit_cuda_quads_for(op) == SFIT_CUDA_NO_QUADS) {
        return general_sums(op, stream);
    }
    SFIT_LAUNCH_TRY(launch_quad_backward<quad_sums>(op, stream));
    return add_stripes(op->scratch.data, sfit_cuda_quad_tiling(op).stripes, sum_count(op->cell),
                       op->cell.sums.data, stream);
}

cudaError_t sfit_cuda_cell_backward(const sfit_op *op, cudaStream_t stream) {
    if (sfit_cuda_quads_for(op) == SFIT_CUDA_NO_QUADS) {
        return general_backward(op, stream);
    }
    if (op->cell.has_norm) {
        return launch_quad_backward<quad_norm_writer>(op, stream);
    }
    SFIT_LAUNCH_TRY(launch_quad_backward<quad_plain_writer>(op, stream));
    return op->cell.bias_gradient.data
               ? add_bias_stripes(op, sfit_cuda_quad_tiling(op).stripes, stream)
               : cudaSuccess;
}
