#include "compile/plan_figures.h"

#include "device/op_traits.h"

#include <math.h>

static void add_op(const sfit_executable *executable, int32_t op, sfit_effort *effort) {
    const sfit_scheduled_op *scheduled = &executable->schedule.ops.at[op];
    const sfit_call *call = &executable->calls.at[op];
    const double calls = sfit_op_calls(&executable->schedule, op).total;
    effort->seconds += calls * scheduled->seconds;
    effort->forward_work += calls * scheduled->forward_work;
    if (scheduled->backward && scheduled->forward_work == 0 && call->kind == SFIT_CALL_OP) {
        effort->backward_work += calls * sfit_op_multiply_adds(&call->op);
    }
}

sfit_effort sfit_effort_of(const sfit_executable *executable, int32_t block) {
    sfit_effort effort = {0};
    for (int32_t op = 0; op < executable->calls.count; op++) {
        if (block == SFIT_NONE || executable->calls.at[op].block == block) {
            add_op(executable, op, &effort);
        }
    }
    return effort;
}

/* Rounded, so that a plan that recomputes nothing reports exactly 1. */
double sfit_passes(double work, double one_pass_work) {
    return one_pass_work > 0 ? round(work / one_pass_work * 1e6) / 1e6 : 1;
}

uint64_t sfit_bytes_at_peak(const sfit_executable *executable, sfit_memory_kind kind) {
    const sfit_schedule *schedule = &executable->schedule;
    uint64_t bytes = 0;
    for (int32_t at = 0; at < schedule->buffers.count; at++) {
        const sfit_buffer *buffer = &schedule->buffers.at[at];
        if (executable->notes.at[at].kind == kind && buffer->first <= schedule->peak_op &&
            schedule->peak_op <= buffer->last) {
            bytes += buffer->bytes;
        }
    }
    return bytes;
}

void sfit_measure_one_pass(const sfit_executable *plainest, sfit_block_figures *blocks) {
    for (int32_t op = 0; op < plainest->calls.count; op++) {
        add_op(plainest, op, &blocks[plainest->calls.at[op].block].one_pass);
    }
}

void sfit_measure_blocks(const sfit_executable *step, sfit_block_figures *blocks) {
    const sfit_scheduled_op *ops = step->schedule.ops.at;
    for (int32_t op = 0; op < step->calls.count; op++) {
        sfit_block_figures *block = &blocks[step->calls.at[op].block];
        add_op(step, op, &block->effort);
        if (ops[op].live_bytes > block->peak_bytes) {
            block->peak_bytes = ops[op].live_bytes;
        }
    }
    for (int32_t at = 0; at < step->notes.count; at++) {
        const sfit_buffer *buffer = &step->schedule.buffers.at[at];
        const sfit_memory_kind kind = step->notes.at[at].kind;
        if (buffer->bytes && (kind == SFIT_MEMORY_SPIKES || kind == SFIT_MEMORY_ACTIVATIONS) &&
            !ops[buffer->first].backward && ops[buffer->last].backward) {
            blocks[step->calls.at[buffer->first].block].kept_bytes += buffer->bytes;
        }
    }
}
