/* CELL: norm, neuron, pool and packing in one pass over time, with the membranes in registers.
 * This is the general kernel; the fast one is in quad_forward.cuh. */
#include "kernels/cuda/cell.cuh"
#include "kernels/cuda/quad_forward.cuh"

namespace {

template <typename A>
SFIT_DEVICE_FUNCTION void emit_bits(const cell_args &args, const cell_place &place, int step,
                                    unsigned spikes) {
    const int lanes = args.grid.tiling.lanes;
    for (int distance = lanes; distance < window_lanes(args); distance *= 2) {
        spikes |= exchange(spikes, distance);
    }
    constexpr int word_lanes = 32 / A::width;
    store_bits<A>(args.cell.y, place.y_row + step * args.y_pixels, place.channel, spikes,
                  lanes < word_lanes ? lanes : word_lanes, place.leads);
}

template <typename A>
SFIT_DEVICE_FUNCTION counts<A> count_in_window(const cell_args &args, unsigned spikes) {
    counts<A> bytes = {};
    SFIT_FOR_CHANNELS(i) {
        bytes.at[i / 4] |= (spikes >> i & 1U) << (i % 4 * 8);
    }
    for (int distance = args.grid.tiling.lanes; distance < window_lanes(args); distance *= 2) {
#pragma unroll
        for (int w = 0; w < A::width / 4; w++) {
            bytes.at[w] += exchange(bytes.at[w], distance);
        }
    }
    return bytes;
}

template <typename A>
SFIT_DEVICE_FUNCTION values<A> pooled(const cell_args &args, const counts<A> &bytes) {
    const unsigned most = args.cell.pooling == SFIT_POOL_MAX ? 1 : SFIT_CELL_MAX_WINDOW;
    values<A> result;
    SFIT_FOR_CHANNELS(i) {
        const unsigned count = bytes.at[i / 4] >> (i % 4 * 8) & 0xFFU;
        result.at[i] = static_cast<float>(count < most ? count : most) * args.share;
    }
    return result;
}

template <typename A>
SFIT_DEVICE_FUNCTION void emit(const cell_args &args, const cell_place &place, int step,
                               values<A> h, unsigned spikes) {
    const sfit_cell_args &cell = args.cell;
    if (cell.y.storage == SFIT_BITS) {
        emit_bits<A>(args, place, step, spikes);
        return;
    }
    const int64_t element = y_element(args, place, step);
    const int count = place.leads ? place.z_count : 0;
    if (cell.has_neuron && !cell.emit_membrane) {
        const counts<A> bytes = count_in_window<A>(args, spikes);
        if (cell.y.storage == SFIT_COUNTS) {
            store_counts<A>(cell.y, element, count, bytes);
            return;
        }
        h = pooled<A>(args, bytes);
    }
    store_real<A>(cell.y, element, count, h);
}

template <typename A>
SFIT_KERNEL cell_kernel(const cell_args args) {
    const sfit_cell_args &cell = args.cell;
    const cell_place place =
        locate<A>(args, static_cast<int64_t>(cell_stripe(args)) * (THREADS / window_lanes(args)));
    const cell_constants<A> fixed = load_constants<A>(cell, place);
    const int counted = counted_steps(args, place);
    neuron_state<A> state =
        load_state<A>(args, address_in(args, cell.state_in, place), cell.neuron.initial);
    unsigned fired = 0;
    for_inputs(args, place, fixed, 0, cell.y.steps, [&](int step, const values<A> &x) {
        const values<A> h = cell.has_neuron ? advance(fixed.neuron, x, state) : x;
        const unsigned spikes = spikes_of(fixed.neuron, place, h);
        fired += step < counted ? __popc(spikes) : 0;
        emit(args, place, step, h, spikes);
    });
    store_state(args, address_in(args, cell.state_out, place), state);
    if (cell.fired.data) {
        add_count(cell.fired.data, fired);
    }
}

cudaError_t launch_general(const sfit_op *op, cudaStream_t stream) {
    cell_args args = cell_args_for(op);
    if (op->at.replay) {
        args.cell.fired.data = nullptr;
    }
    return with_form(op->cell, [&](auto form) {
        return launch_blocks(cell_kernel<decltype(form)>, cell_blocks(args), stream, args);
    });
}

} // namespace

cudaError_t sfit_cuda_cell(const sfit_op *op, cudaStream_t stream) {
    return sfit_cuda_quads_for(op) == SFIT_CUDA_NO_QUADS ? launch_general(op, stream)
                                                         : launch_quad_forward(op, stream);
}

cudaError_t sfit_cuda_general_cell(const sfit_op *op, cudaStream_t stream) {
    return op->kind == SFIT_OP_CELL ? launch_general(op, stream)
                                    : sfit_cuda_general_cell_backward(op, stream);
}
