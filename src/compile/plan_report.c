/* Reading a plan through the public header. */
#include "base/versioned.h"
#include "compile/plan.h"
#include "device/op_traits.h"

const char *sfit_memory_kind_name(sfit_memory_kind kind) {
    static const char *const NAMES[SFIT_MEMORY_KINDS] = {
        [SFIT_MEMORY_WEIGHTS] = "weights",
        [SFIT_MEMORY_OPTIMIZER] = "optimizer",
        [SFIT_MEMORY_WEIGHT_GRADIENTS] = "weight gradients",
        [SFIT_MEMORY_SPIKES] = "spikes",
        [SFIT_MEMORY_ACTIVATIONS] = "activations",
        [SFIT_MEMORY_GRADIENTS] = "gradients",
        [SFIT_MEMORY_MEMBRANES] = "membranes",
        [SFIT_MEMORY_SCRATCH] = "scratch",
        [SFIT_MEMORY_BATCH] = "batch",
    };
    return (unsigned)kind < SFIT_MEMORY_KINDS ? NAMES[kind] : "unknown";
}

uint64_t sfit_plan_kind_bytes(const sfit_plan *plan, sfit_memory_kind kind) {
    return sfit_bytes_at_peak(&plan->step, kind);
}

void sfit_plan_describe(const sfit_plan *plan, sfit_plan_info *info) {
    sfit_versioned_write(info, &plan->info, sizeof plan->info);
}

bool sfit_plan_block(const sfit_plan *plan, size_t index, sfit_block_info *info) {
    static const char *const CHOICES[SFIT_MODES] = {"keep", "recompute", "stream backward",
                                                    "stream"};
    if (index >= plan->info.blocks) {
        return false;
    }
    const sfit_block_plan *block = &plan->step.blocks.at[index];
    const sfit_block_figures *figures = &plan->blocks[index];
    const sfit_effort effort = figures->effort;
    const sfit_block_info ours = {
        .name = block->name,
        .first_layer = (size_t)block->first_layer,
        .layer_count = (size_t)(block->end_layer - block->first_layer),
        .choice = CHOICES[block->run_blocks ? block->run_mode : block->mode],
        .hoisted = block->hoisted,
        .tile_samples = block->tile_samples,
        .chunk_steps = block->chunk_steps,
        .update_rows = block->update_rows,
        .kept_bytes = figures->kept_bytes,
        .peak_bytes = figures->peak_bytes,
        .forward_passes = sfit_passes(effort.forward_work, figures->one_pass.forward_work),
        .seconds = effort.seconds,
        .backward_passes = sfit_passes(effort.backward_work, figures->one_pass.backward_work),
        .run_first = (size_t)block->run_first,
        .run_blocks = (size_t)block->run_blocks,
    };
    sfit_versioned_write(info, &ours, sizeof ours);
    return true;
}

static const char *name_of(const sfit_call *call) {
    static const char *const EXCHANGES[] = {[SFIT_ALL_REDUCE] = "all-reduce",
                                            [SFIT_REDUCE_SCATTER] = "reduce-scatter",
                                            [SFIT_ALL_GATHER] = "all-gather",
                                            [SFIT_EXCHANGE_WAIT] = "wait for ranks"};
    if (call->kind == SFIT_CALL_CALLERS_LOSS) {
        return "caller's loss";
    }
    return call->kind == SFIT_CALL_EXCHANGE ? EXCHANGES[call->exchange.what.kind]
                                            : sfit_op_name(call->op.kind);
}

bool sfit_plan_op(const sfit_plan *plan, size_t index, sfit_op_info *info) {
    if (index >= plan->info.ops) {
        return false;
    }
    const sfit_scheduled_op *op = &plan->step.schedule.ops.at[index];
    const double calls = plan->step.calls.at[index].occasion >= SFIT_ON_EMPTY_RANK
                             ? 0
                             : sfit_op_calls(&plan->step.schedule, (int32_t)index).total;
    const sfit_op_info ours = {.name = name_of(&plan->step.calls.at[index]),
                               .block = (size_t)plan->step.calls.at[index].block,
                               .backward = op->backward,
                               .calls = calls,
                               .seconds = calls * op->seconds,
                               .live_bytes = op->live_bytes};
    sfit_versioned_write(info, &ours, sizeof ours);
    return true;
}

bool sfit_plan_buffer(const sfit_plan *plan, size_t index, sfit_buffer_info *info) {
    if (index >= plan->info.buffers) {
        return false;
    }
    const sfit_buffer *buffer = &plan->step.schedule.buffers.at[index];
    const sfit_buffer_note *note = &plan->step.notes.at[index];
    const sfit_buffer_info ours = {.owner = note->owner,
                                   .role = note->role,
                                   .kind = note->kind,
                                   .offset = buffer->offset,
                                   .bytes = buffer->bytes,
                                   .first_op = (size_t)sfit_max(buffer->first, 0),
                                   .last_op = (size_t)sfit_max(buffer->last, 0)};
    sfit_versioned_write(info, &ours, sizeof ours);
    return true;
}
