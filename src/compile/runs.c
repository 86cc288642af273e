#include "compile/runs.h"

#include "base/error.h"
#include "base/hooks.h"

/* Every run up to this length is tried. */
#define SHORT_RUN 2
/* A longer one takes a sweep for each of its norms, and each sweep repeats those before it. */
#define MOST_NORMS 8
#define MOST_BLOCKS 12
/* A run from the input on makes no gradient whole at its start, so it may go on for longer. */
#define MOST_BLOCKS_FROM_START 64

/* ---- Which runs to try --------------------------------------------------------------------- */

int64_t sfit_block_update_rows(const sfit_target *target, const sfit_program *program,
                               const sfit_block *block) {
    for (int32_t at = block->first_unit; at < block->end_unit; at++) {
        const sfit_layer *layer = program->units.at[at].weighted;
        const sfit_tensor_parcels own =
            sfit_parcels_of(target, layer ? layer->tensors[SFIT_ROLE_WEIGHT] : SFIT_NO_TENSOR);
        if (own.count > 1) {
            return sfit_parcel_at(target, own.first)->pieces[0].shape.samples;
        }
    }
    return 0;
}

/* Sets `widths[cut]` to the elements of a sample that are made before block `cut` and read from it
 * on. `reach` has room for a number for each unit. */
static void measure_cuts(const sfit_target *target, const sfit_program *program, int32_t *reach,
                         double *widths) {
    for (int32_t block = 0; block < program->blocks.count; block++) {
        const sfit_block *b = &program->blocks.at[block];
        for (int32_t at = b->first_unit; at < b->end_unit; at++) {
            reach[at] = block;
            for (int32_t which = 0; which < program->units.at[at].input_count; which++) {
                const int32_t input = program->units.at[at].inputs[which];
                const sfit_value_type value = program->units.at[input].value;
                for (; reach[input] < block; reach[input]++) {
                    widths[reach[input] + 1] += (double)sfit_frame_elements(value.frame) *
                                                (double)(value.hoisted ? 1 : target->timesteps);
                }
            }
        }
    }
}

static int32_t norms_in(const sfit_target *target, const sfit_block *block) {
    int32_t norms = 0;
    for (int32_t layer = block->first_layer; layer < block->end_layer; layer++) {
        norms += sfit_takes_batch_statistics(&target->model->layers[layer]);
    }
    return norms;
}

/* What crosses a run's ends is held whole, so a long run should end where the network is narrowest.
 * A hoisted value is narrow, but no reason to end there: it is made again at little cost. */
static bool propose_ending_at(const sfit_target *target, const sfit_program *program,
                              const double *widths, int32_t end, sfit_run_list *runs) {
    double narrowest = (double)INT64_MAX;
    double widest = 0;
    int32_t norms = 0;
    for (int32_t first = end - 1; first >= 0 && end - first <= MOST_BLOCKS_FROM_START; first--) {
        const sfit_block *block = &program->blocks.at[first];
        norms += norms_in(target, block);
        if (norms > MOST_NORMS || sfit_block_update_rows(target, program, block) > 0) {
            break;
        }
        const double ends = widths[first] > widths[end] ? widths[first] : widths[end];
        const bool bulges =
            ends <= narrowest && ends < widest && (first == 0 || end - first <= MOST_BLOCKS);
        if ((end - first <= SHORT_RUN || bulges) &&
            !SFIT_PUSH(program->hooks, *runs, ((sfit_chain_link){first, end}))) {
            return false;
        }
        if (first > 0 && !block[-1].hoisted && widths[first] < narrowest) {
            narrowest = widths[first];
        }
        widest = widths[first] > widest ? widths[first] : widest;
    }
    return true;
}

sfit_status sfit_runs_propose(const sfit_target *target, const sfit_program *program,
                              sfit_run_list *runs, sfit_error *error) {
    int32_t *reach = sfit_allocate(program->hooks, (size_t)program->units.count, sizeof *reach);
    double *widths =
        sfit_allocate(program->hooks, (size_t)program->blocks.count + 1, sizeof *widths);
    bool done = reach && widths;
    if (done) {
        measure_cuts(target, program, reach, widths);
    }
    for (int32_t end = 1; done && end <= program->blocks.count; end++) {
        done = propose_ending_at(target, program, widths, end, runs);
    }
    sfit_release(reach);
    sfit_release(widths);
    return done ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}

/* ---- From the plain executable to the remade one ------------------------------------------- */

/* Spikes are held: they are small, and making them again takes a product. */
static sfit_upkeep upkeep_of(const sfit_buffer_note *note) {
    if (note->port == SFIT_PORT_TENSORS) {
        return SFIT_STEADY;
    }
    return note->kind == SFIT_MEMORY_ACTIVATIONS || note->kind == SFIT_MEMORY_GRADIENTS
               ? SFIT_HOLD_OR_REMAKE
               : SFIT_HOLD;
}

void sfit_runs_set_aside(sfit_executable *emitted, sfit_executable *plain) {
    const sfit_executable spare = *plain;
    plain->schedule = emitted->schedule;
    plain->calls = emitted->calls;
    plain->notes = emitted->notes;
    plain->bindings = emitted->bindings;
    emitted->schedule = spare.schedule;
    emitted->schedule.hooks = plain->schedule.hooks;
    emitted->calls = spare.calls;
    emitted->notes = spare.notes;
    emitted->bindings = spare.bindings;
    for (int32_t op = 0; op < plain->schedule.ops.count; op++) {
        sfit_scheduled_op *scheduled = &plain->schedule.ops.at[op];
        const sfit_block_plan *block = &emitted->blocks.at[scheduled->block];
        scheduled->block = block->run_blocks ? block->run_first : scheduled->block;
    }
    for (int32_t at = 0; at < plain->notes.count; at++) {
        plain->schedule.buffers.at[at].upkeep = upkeep_of(&plain->notes.at[at]);
    }
}

/* An op's uses are those of its bindings that are more than a shape, in their order. */
static bool copy_call(const sfit_executable *plain, int32_t op, sfit_executable *out) {
    const sfit_schedule *schedule = &out->schedule;
    const sfit_use *use = &schedule->uses.at[schedule->ops.at[op].first_use];
    sfit_call call = plain->calls.at[schedule->ops.at[op].origin];
    const int32_t first = call.first_binding;
    call.first_binding = out->bindings.count;
    for (int32_t at = 0; at < call.binding_count; at++) {
        sfit_binding binding = plain->bindings.at[first + at];
        if (!binding.shape_only) {
            binding.buffer = use->buffer;
            binding.access = use++->access;
        }
        if (!SFIT_PUSH(schedule->hooks, out->bindings, binding)) {
            return false;
        }
    }
    return SFIT_PUSH(schedule->hooks, out->calls, call);
}

static bool copy_calls_and_notes(const sfit_executable *plain, sfit_executable *out) {
    const sfit_schedule *schedule = &out->schedule;
    bool done = true;
    for (int32_t at = 0; done && at < schedule->buffers.count; at++) {
        done = SFIT_PUSH(schedule->hooks, out->notes,
                         plain->notes.at[schedule->buffers.at[at].origin]);
    }
    for (int32_t op = 0; done && op < schedule->ops.count; op++) {
        done = copy_call(plain, op, out);
    }
    return done;
}

sfit_status sfit_runs_apply(const sfit_executable *plain, bool sketch, sfit_executable *out,
                            sfit_error *error) {
    sfit_mode *modes = sfit_allocate(out->schedule.hooks, (size_t)out->blocks.count, sizeof *modes);
    if (!modes) {
        return SFIT_FAIL_MEMORY(error);
    }
    for (int32_t at = 0; at < out->blocks.count; at++) {
        modes[at] = out->blocks.at[at].run_mode;
    }
    sfit_schedule_clear(&out->schedule);
    out->calls.count = out->notes.count = out->bindings.count = 0;
    const sfit_status status = sfit_schedule_remake(&plain->schedule, modes, &out->schedule, error);
    sfit_release(modes);
    if (status != SFIT_OK || sketch) {
        return status;
    }
    SFIT_TRY(sfit_schedule_check_remade(&plain->schedule, &out->schedule, error));
    return copy_calls_and_notes(plain, out) ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}
