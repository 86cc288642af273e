/* What the fused cell's forward and backward kernels share: which neurons a thread holds, and
 * the step that both must compute to the same bits.
 *
 * A thread holds a few channels of one pixel. Within a warp, lanes run over channels first, then
 * over the pixels of a pool window, then over windows, so pooling and packing are shuffles. */
#ifndef SFIT_KERNELS_CUDA_CELL_CUH
#define SFIT_KERNELS_CUDA_CELL_CUH

#include "kernels/cuda/access.cuh"
#include "kernels/cuda/fused_neuron.cuh"
#include "kernels/equations/norm.h"

/* The access type of a cell's kernels also says whether its neuron is unfolded, so the others
 * spend no registers on that. */
template <typename Access, bool UNFOLDED>
struct cell_form : Access {
    static constexpr bool unfolded = UNFOLDED;
    static constexpr bool fused = !UNFOLDED && Access::width == 8; /* see fused_neuron.cuh */
};

template <typename Launch>
static cudaError_t with_form(const sfit_cell_args &cell, const Launch &launch) {
    return with_access(cell.z, [&](auto access) {
        if (cell.has_neuron && cell.neuron.unfolded) {
            return launch(cell_form<decltype(access), true>());
        }
        return launch(cell_form<decltype(access), false>());
    });
}

struct cell_args {
    sfit_cell_args cell;
    sfit_cuda_cell_grid grid;
    int64_t z_frame;
    int64_t z_stride; /* elements from one step to the next; 0 if one step drives them all */
    int64_t y_pixels;
    int64_t first_step;
    float share; /* of a window's output, for each pixel that has a part in it */
};

static inline cell_args cell_args_for(const sfit_op *op) {
    const sfit_tensor &z = op->cell.z;
    const int64_t frame = sfit_pixels(&z) * z.channels;
    const int32_t *size = op->cell.pool_size;
    const int pixels = op->cell.pooling == SFIT_POOL_AVERAGE ? size[0] * size[1] : 1;
    return {op->cell,
            sfit_cuda_cell_grid_for(op),
            frame,
            z.steps == 1 ? 0 : frame,
            sfit_pixels(&op->cell.y),
            op->at.first_step,
            1.0F / static_cast<float>(pixels)};
}

static inline int64_t cell_blocks(const cell_args &args) {
    return args.grid.tiling.tiles * args.grid.tiling.stripes;
}

static SFIT_DEVICE_FUNCTION unsigned cell_tile(const cell_args &args) {
    return blockIdx.x % static_cast<unsigned>(args.grid.tiling.tiles);
}

static SFIT_DEVICE_FUNCTION unsigned cell_stripe(const cell_args &args) {
    return blockIdx.x / static_cast<unsigned>(args.grid.tiling.tiles);
}

static SFIT_DEVICE_FUNCTION int window_lanes(const cell_args &args) {
    return args.grid.tiling.lanes * args.grid.window_places;
}

/* Threads with nothing to do still take part in shuffles and barriers, with counts of zero. */
struct cell_place {
    int channel;
    int z_count;      /* channels that it has of a pixel of z */
    int neuron_count; /* the same, or 0 if the pixel reaches no output */
    bool leads;       /* it has the first pixel of a window that has an output */
    int64_t sample;
    int64_t z_element, state_element, y_row; /* at the first step */
};

template <typename A>
SFIT_DEVICE_FUNCTION cell_place locate(const cell_args &args, int64_t first_window) {
    const sfit_cell_args &cell = args.cell;
    const sfit_cuda_cell_grid &grid = args.grid;
    const int lanes = grid.tiling.lanes;
    const int in_window = thread_in_block() / lanes & (grid.window_places - 1);
    const int64_t window = first_window + thread_in_block() / window_lanes(args);
    const int64_t line = window / grid.windows_wide;
    const int64_t sample = line / grid.windows_high;
    const int y_row = static_cast<int>(line - sample * grid.windows_high);
    const int y_column = static_cast<int>(window - line * grid.windows_wide);
    const int row = y_row * cell.pool_size[0] + in_window / cell.pool_size[1];
    const int column = y_column * cell.pool_size[1] + in_window % cell.pool_size[1];
    const bool exists = window < grid.windows &&
                        in_window < cell.pool_size[0] * cell.pool_size[1] && row < cell.z.height &&
                        column < cell.z.width;
    const bool has_output = exists && y_row < cell.y.height && y_column < cell.y.width;
    const int64_t pixels = sfit_pixels(&cell.z);
    const int64_t pixel = static_cast<int64_t>(row) * cell.z.width + column;

    cell_place place;
    place.channel =
        (static_cast<int>(cell_tile(args)) * lanes + (thread_in_block() & (lanes - 1))) * A::width;
    place.z_count = exists ? channels_from<A>(place.channel, cell.z.channels) : 0;
    place.neuron_count = has_output ? place.z_count : 0;
    place.leads = has_output && in_window == 0;
    place.z_element = (sample * cell.z.steps * pixels + pixel) * cell.z.channels + place.channel;
    place.sample = sample;
    place.state_element =
        (sample * sfit_neuron_states(&cell.neuron) * pixels + pixel) * cell.z.channels +
        place.channel;
    place.y_row = (sample * cell.y.steps * cell.y.height + y_row) * cell.y.width + y_column;
    return place;
}

/* The steps, from the op's first, whose spikes count. */
static SFIT_DEVICE_FUNCTION int counted_steps(const cell_args &args, const cell_place &place) {
    const auto *lengths = static_cast<const int32_t *>(args.cell.lengths.data);
    if (!lengths || place.neuron_count == 0) {
        return args.cell.y.steps;
    }
    return static_cast<int>(lengths[place.sample] - args.first_step);
}

/* A folded neuron has only `v`, which is its u. */
template <typename A>
struct neuron_state {
    values<A> v, current;
};

template <typename A>
SFIT_DEVICE_FUNCTION bool has_current(const cell_args &args) {
    return A::unfolded && args.cell.neuron.has_synapse;
}

/* Where a thread's state lies among floats. Its currents are `plane` after its membranes. */
struct state_address {
    void *data;
    int64_t element, plane;
    int count;
};

static SFIT_DEVICE_FUNCTION state_address address_in(const cell_args &args,
                                                     const sfit_tensor &state,
                                                     const cell_place &place) {
    return {state.data, place.state_element, args.z_frame, place.neuron_count};
}

template <typename A>
SFIT_DEVICE_FUNCTION neuron_state<A> load_state(const cell_args &args, const state_address &at,
                                                float absent) {
    if (!at.data) {
        return {all_equal<A>(absent), {}};
    }
    return {load_floats<A>(at.data, at.element, at.count),
            load_floats<A>(at.data, at.element + at.plane, has_current<A>(args) ? at.count : 0)};
}

template <typename A>
SFIT_DEVICE_FUNCTION void store_state(const cell_args &args, const state_address &at,
                                      const neuron_state<A> &state) {
    if (at.data) {
        store_floats<A>(at.data, at.element, at.count, state.v);
        store_floats<A>(at.data, at.element + at.plane, has_current<A>(args) ? at.count : 0,
                        state.current);
    }
}

/* Zeros for a step below 0. */
template <typename A>
SFIT_DEVICE_FUNCTION raw_vector load_z(const cell_args &args, const cell_place &place, int step) {
    return load_raw<A>(args.cell.z, place.z_element + step * args.z_stride,
                       step >= 0 ? place.z_count : 0);
}

static SFIT_DEVICE_FUNCTION int64_t y_element(const cell_args &args, const cell_place &place,
                                              int step) {
    return (place.y_row + step * args.y_pixels) * args.cell.y.channels + place.channel;
}

template <typename A>
struct value_pair {
    values<A> first, second;
};

/* One step's entries in a float [groups][2][channels]. */
template <typename A>
SFIT_DEVICE_FUNCTION value_pair<A> load_pair(const sfit_cell_args &cell, const void *table,
                                             const cell_place &place, int step) {
    const int64_t channels = cell.z.channels;
    const int64_t first = (cell.per_step ? step : 0) * (2 * channels) + place.channel;
    return {load_floats<A>(table, first, place.z_count),
            load_floats<A>(table, first + channels, place.z_count)};
}

/* What stays the same through a thread's steps. */
template <typename A>
struct cell_constants {
    sfit_neuron neuron;    /* with what it has learned */
    values<A> gamma, beta; /* without a norm, beta is the bias */
};

template <typename A>
SFIT_DEVICE_FUNCTION cell_constants<A> load_constants(const sfit_cell_args &cell,
                                                      const cell_place &place) {
    const void *beta = cell.has_norm ? cell.beta.data : cell.bias.data;
    return {A::unfolded ? sfit_neuron_with(cell.neuron, cell.learned) : cell.neuron,
            load_each<A>(cell.gamma.data, place.channel, cell.has_norm ? place.z_count : 0),
            load_each<A>(beta, place.channel, beta ? place.z_count : 0)};
}

/* The neuron's input: z, through the norm or the bias. A fused neuron's includes its gain. */
template <typename A>
SFIT_DEVICE_FUNCTION values<A> input_of(const sfit_cell_args &cell, const cell_place &place,
                                        const cell_constants<A> &fixed, const raw_vector &z,
                                        int step) {
    values<A> x = widen<A>(cell.z, z);
    const float gain = fixed.neuron.gain;
    if (!cell.has_norm) {
        SFIT_FOR_CHANNELS(i) {
            const float bias = fixed.beta.at[i];
            x.at[i] = A::fused ? drive_of(gain, 0.0F, 1.0F, 1.0F, bias)(x.at[i]) : x.at[i] + bias;
        }
        return x;
    }
    const value_pair<A> statistics = load_pair<A>(cell, cell.statistics.data, place, step);
    SFIT_FOR_CHANNELS(i) {
        const float mean = statistics.first.at[i];
        const float inverse = statistics.second.at[i];
        const float gamma = fixed.gamma.at[i];
        const float beta = fixed.beta.at[i];
        x.at[i] = A::fused
                      ? drive_of(cell.has_neuron ? gain : 1.0F, mean, inverse, gamma, beta)(x.at[i])
                      : sfit_norm_apply(sfit_norm_standardize(x.at[i], mean, inverse), gamma, beta);
    }
    return x;
}

/* Takes the state through one step. Returns the membrane. */
template <typename A>
SFIT_DEVICE_FUNCTION values<A> advance(const sfit_neuron &n, const values<A> &x,
                                       neuron_state<A> &state) {
    values<A> h;
    SFIT_FOR_CHANNELS(i) {
        if constexpr (A::unfolded) {
            sfit_neuron_state one = {state.v.at[i], state.current.at[i]};
            h.at[i] = sfit_neuron_advance(&n, &one, x.at[i]);
            state.v.at[i] = one.v;
            state.current.at[i] = one.current;
        } else if constexpr (A::fused) {
            h.at[i] = state.v.at[i] + x.at[i];
            state.v.at[i] = fuse(n).leak(h.at[i]);
        } else {
            h.at[i] = sfit_neuron_charge(&n, state.v.at[i], x.at[i]);
            state.v.at[i] = sfit_neuron_leak(&n, h.at[i], sfit_neuron_fire(&n, h.at[i]));
        }
    }
    return h;
}

/* Calls take(step, x) for each step from `begin` to `end`. Several steps' inputs are fetched
 * together, to hide the memory's latency. */
template <typename A, typename Take>
SFIT_DEVICE_FUNCTION void for_inputs(const cell_args &args, const cell_place &place,
                                     const cell_constants<A> &fixed, int begin, int end,
                                     const Take &take) {
    constexpr int together = A::unfolded ? 2 : 4;
#pragma unroll 1
    for (int first = begin; first < end; first += together) {
        raw_vector z[together];
#pragma unroll
        for (int k = 0; k < together; k++) {
            z[k] = load_z<A>(args, place, first + k < end ? first + k : -1);
        }
#pragma unroll
        for (int k = 0; k < together; k++) {
            if (first + k < end) {
                take(first + k, input_of(args.cell, place, fixed, z[k], first + k));
            }
        }
    }
}

/* A bit for each of the thread's neurons that fires. */
template <typename A>
SFIT_DEVICE_FUNCTION unsigned spikes_of(const sfit_neuron &n, const cell_place &place,
                                        const values<A> &h) {
    unsigned spikes = 0;
    SFIT_FOR_CHANNELS(i) {
        spikes |= sfit_neuron_fire(&n, h.at[i]) ? 1U << i : 0U;
    }
    return spikes & ((1U << place.neuron_count) - 1U);
}

#endif
