/* Norm, formula and pool in one pass over time, forward. See formula_worker.cuh. */
#include "kernels/cuda/formula_worker.cuh"
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/totals.cuh"

namespace {

SFIT_DEVICE_FUNCTION unsigned spikes_fired(const formula_worker &w, int step) {
    unsigned fired = 0;
    if (w.args.cell.fired.data && w.is_alive(step)) {
        const four spikes = w.registers.get(w.args.f.bank[SFIT_BANK_FIRED]);
        SFIT_FOR_FOUR(i) {
            fired += i < w.count ? static_cast<unsigned>(rintf(fmaxf(spikes.at[i], 0.0F))) : 0U;
        }
    }
    return fired;
}

/* What the window's places so far make of a step waits in scratch for the next place. */
SFIT_DEVICE_FUNCTION four pooled(const formula_worker &w, int step, int place, four y) {
    const bool takes_maximum = w.args.cell.pooling == SFIT_POOL_MAX;
    if (place > 0) {
        const stored_four before = w.held(step - w.args.first);
        SFIT_FOR_FOUR(i) {
            y.at[i] = sfit_select(takes_maximum, sfit_greater(before.value.at[i], y.at[i]),
                                  before.value.at[i] + y.at[i]);
        }
    }
    if (place + 1 < w.args.window) {
        w.held(step - w.args.first) = stored_four{y};
    } else if (place > 0 && !takes_maximum) {
        SFIT_FOR_FOUR(i) {
            y.at[i] *= 1.0F / static_cast<float>(w.args.window);
        }
    }
    return y;
}

/* The whole warp must call this, since neighbouring threads make a word of bits together. */
SFIT_DEVICE_FUNCTION void run_place(formula_worker &w, int place, bool exists, unsigned &fired) {
    const formula_args &args = w.args;
    const bool is_busy = exists && w.count > 0;
    if (is_busy) {
        w.go_to(place);
        w.load_states(SFIT_BANK_STATE, args.cell.state_in, w.code()->start);
    }
    for (int step = args.first; step < args.end; step++) {
        four y = {};
        if (is_busy) {
            y = pooled(w, step, place, w.advance(step));
            fired += spikes_fired(w, step);
        }
        if (place + 1 == args.window) {
            SFIT_FOR_FOUR(i) {
                y.at[i] = args.cell.y.storage == SFIT_COUNTS ? fmaxf(y.at[i], 0.0F) : y.at[i];
            }
            store_any<odd_rows>(args.cell.y, w.y_row(step), w.channel, exists, y);
        }
    }
    if (is_busy) {
        w.store_states(SFIT_BANK_STATE, args.cell.state_out);
    }
}

SFIT_KERNEL formula_kernel(const formula_args args) {
    formula_worker w(args);
    unsigned fired = 0;
    w.for_sites([&](bool exists) {
#pragma unroll 1
        for (int place = 0; place < args.window; place++) {
            run_place(w, place, exists, fired);
        }
    });
    fired = sum_in_warp(fired);
    if (args.cell.fired.data && thread_in_block() == 0) {
        atomicAdd(static_cast<unsigned long long *>(args.cell.fired.data), fired);
    }
}

} // namespace

cudaError_t sfit_cuda_formula(const sfit_op *op, cudaStream_t stream) {
    if (op->kind != SFIT_OP_FORMULA) {
        return sfit_cuda_formula_backward(op, stream);
    }
    return sfit_formula_is_logic(op) ? sfit_cuda_formula_logic(op, stream)
                                     : launch_workers(formula_kernel, formula_args_for(op), stream);
}
