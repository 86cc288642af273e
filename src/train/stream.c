/* The neurons' state in streaming inference. */
#include "base/error.h"
#include "train/net.h"

static sfit_status fill(sfit_net *net, int32_t buffer, int64_t first, int64_t count, float value,
                        sfit_error *error) {
    const int64_t size = sizeof value;
    const int64_t piece = sfit_min(count, SFIT_PIECE_BYTES / size);
    float *values = (float *)net->scratch;
    for (int64_t at = 0; at < piece; at++) {
        values[at] = value;
    }
    for (int64_t done = 0; done < count; done += piece) {
        SFIT_TRY(sfit_net_put(net, buffer, (first + done) * size, values,
                              (size_t)(sfit_min(piece, count - done) * size), error));
    }
    return SFIT_OK;
}

static int32_t state_buffer(const sfit_executable *step, const sfit_call *call,
                            const sfit_tensor *state) {
    for (int32_t at = 0; at < call->binding_count; at++) {
        const sfit_binding *binding = &step->bindings.at[call->first_binding + at];
        if (binding->field == (const char *)state - (const char *)call) {
            return binding->buffer;
        }
    }
    return SFIT_NONE;
}

static float start_of(const sfit_cell_args *cell, int32_t state) {
    if (cell->formula.code) {
        return cell->formula.code->start[state];
    }
    return state == 0 ? cell->neuron.initial : 0;
}

static sfit_status reset_sample(sfit_net *net, int64_t sample, sfit_error *error) {
    const sfit_executable *step = &net->plan->step;
    for (int32_t at = 0; at < step->calls.count; at++) {
        const sfit_call *call = &step->calls.at[at];
        const bool mixes = sfit_call_is_op(call, SFIT_OP_MIX);
        if (!mixes && !sfit_call_is_op(call, SFIT_OP_CELL) &&
            !sfit_call_is_op(call, SFIT_OP_FORMULA) && !sfit_call_is_op(call, SFIT_OP_SCAN)) {
            continue;
        }
        const sfit_tensor *state = mixes ? &call->op.mix.state_in : &call->op.cell.state_in;
        const int64_t frame = sfit_pixels(state) * state->channels;
        for (int32_t part = 0; part < state->steps; part++) {
            SFIT_TRY(fill(net, state_buffer(step, call, state),
                          (sample * state->steps + part) * frame, frame,
                          mixes ? 0 : start_of(&call->op.cell, part), error));
        }
    }
    return SFIT_OK;
}

sfit_status sfit_net_reset(sfit_net *net, int64_t sample, sfit_error *error) {
    const sfit_target *target = &net->plan->target;
    SFIT_TRY(sfit_net_require_idle(net, error));
    if (!target->streaming) {
        return SFIT_FAIL(
            error, SFIT_INVALID,
            "only a plan with `streaming` keeps state to reset; others start every batch afresh");
    }
    if (sample < SFIT_ALL_SAMPLES || sample >= target->batch) {
        return SFIT_FAIL(error, SFIT_INVALID, "there is no sample %lld in a batch of %lld",
                         (long long)sample, (long long)target->batch);
    }
    if (sample != SFIT_ALL_SAMPLES) {
        return reset_sample(net, sample, error);
    }
    net->streamed_steps = 0;
    for (int64_t each = 0; each < target->batch; each++) {
        SFIT_TRY(reset_sample(net, each, error));
    }
    return SFIT_OK;
}
