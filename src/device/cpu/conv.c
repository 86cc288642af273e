/* Running a convolution's prepared primitives. */
#include "device/cpu/conv.h"

#include <stdatomic.h>

/* Slabs of one level that run side by side, one for each part. */
typedef struct row {
    const sfit_cpu *cpu;
    const sfit_op *op;
    const sfit_conv_level *level;
    int64_t first, slab_frames;
    _Atomic dnnl_status_t status;
} row;

/* oneDNN's handles may not be shared between threads, and are cheap, so each call has its own. */
static dnnl_status_t execute(const sfit_cpu *cpu, dnnl_primitive_t primitive, int count,
                             const dnnl_exec_arg_t *arguments) {
    dnnl_stream_t stream = NULL;
    DNNL_TRY(dnnl_stream_create(&stream, cpu->engine, dnnl_stream_default_flags));
    dnnl_status_t status = dnnl_primitive_execute(primitive, stream, count, arguments);
    status = status == dnnl_success ? dnnl_stream_wait(stream) : status;
    dnnl_stream_destroy(stream);
    return status;
}

static void find_operands(const row *r, int32_t part, void *data[SFIT_CONV_OPERANDS]) {
    int64_t offsets[SFIT_CONV_OPERANDS];
    sfit_conv_place(r->op, r->level, r->op->accumulate, part, offsets);
    for (int i = 0; i < SFIT_CONV_OPERANDS; i++) {
        data[i] = offsets[i] < 0 ? NULL : (char *)r->op->scratch.data + offsets[i];
    }
}

static dnnl_status_t convolve(const row *r, void *const data[SFIT_CONV_OPERANDS]) {
    dnnl_exec_arg_t arguments[SFIT_CONV_OPERANDS] = {0};
    dnnl_status_t status = dnnl_success;
    int count = 0;
    for (int i = 0; i < SFIT_CONV_OPERANDS && status == dnnl_success; i++) {
        if (r->level->layouts[i]) {
            dnnl_exec_arg_t *argument = &arguments[count++];
            argument->arg = sfit_conv_argument((sfit_conv_operand)i);
            status = dnnl_memory_create(&argument->memory, r->level->layouts[i], r->cpu->engine,
                                        data[i]);
        }
    }
    if (status == dnnl_success) {
        status = execute(r->cpu, r->level->primitive, count, arguments);
    }
    for (int i = 0; i < count; i++) {
        dnnl_memory_destroy(arguments[i].memory);
    }
    return status;
}

static void run_slab(void *context, sfit_cpu_part part) {
    row *r = context;
    const sfit_op *op = r->op;
    const sfit_cpu_part whole = {0, 1};
    void *data[SFIT_CONV_OPERANDS];
    sfit_float_copy copy[2]; /* of x and y; no image if oneDNN uses the tensor itself */
    find_operands(r, part.index, data);
    for (int i = SFIT_CONV_X; i <= SFIT_CONV_Y; i++) {
        const sfit_tensor tensor =
            sfit_slab_of(i == SFIT_CONV_X ? &op->conv.x : &op->conv.y,
                         r->first + part.index * r->slab_frames, r->slab_frames);
        copy[i] = (sfit_float_copy){tensor, data[i], tensor.channels, op->accumulate};
        data[i] = data[i] ? data[i] : tensor.data;
        if (i == SFIT_CONV_Y && copy[i].image) {
            r->cpu->isa->kernels->to_floats(&copy[i], whole);
        }
    }
    const dnnl_status_t status = convolve(r, data);
    if (status != dnnl_success) {
        r->status = status;
    } else if (copy[SFIT_CONV_X].image) {
        r->cpu->isa->kernels->from_floats(&copy[SFIT_CONV_X], whole);
    }
}

/* To the start of the scratch, in oneDNN's layout. */
static dnnl_status_t reorder_weights(const row *r) {
    dnnl_exec_arg_t arguments[] = {{DNNL_ARG_TO, NULL}, {DNNL_ARG_FROM, r->level->plain_weight}};
    DNNL_TRY(dnnl_memory_set_data_handle(r->level->plain_weight, r->op->conv.weight.data));
    DNNL_TRY(dnnl_memory_create(&arguments[0].memory, r->level->layouts[SFIT_CONV_WEIGHT],
                                r->cpu->engine, r->op->scratch.data));
    const dnnl_status_t status = execute(r->cpu, r->level->reorder, 2, arguments);
    dnnl_memory_destroy(arguments[0].memory);
    return status;
}

/* The weights that the `previous` level left in the scratch often suit this one too. */
static dnnl_status_t run_row(row *r, int32_t parts, const sfit_conv_level *previous) {
    if (!previous || !dnnl_memory_desc_equal(previous->layouts[SFIT_CONV_WEIGHT],
                                             r->level->layouts[SFIT_CONV_WEIGHT])) {
        DNNL_TRY(reorder_weights(r));
    }
    sfit_team_run(r->cpu->team, parts, run_slab, r);
    return r->status;
}

static dnnl_status_t run_rows(const sfit_cpu *cpu, const sfit_op *op, const sfit_conv_plan *plan) {
    const int64_t frames = sfit_frames(&op->conv.y);
    for (row r = {.cpu = cpu, .op = op, .status = dnnl_success}; r.first < frames;) {
        const sfit_conv_level *previous = r.level;
        const int32_t parts = (int32_t)sfit_min(cpu->threads, frames - r.first);
        const int32_t level = sfit_conv_level_for(plan, (frames - r.first) / parts);
        r.level = &plan->levels[level];
        r.slab_frames = INT64_C(1) << level;
        DNNL_TRY(run_row(&r, parts, previous));
        r.first += parts * r.slab_frames;
    }
    return dnnl_success;
}

sfit_status sfit_conv_run(const sfit_cpu *cpu, const sfit_op *op, sfit_error *error) {
    const sfit_conv_plan *plan = sfit_conv_find(cpu, op);
    const int64_t share = sfit_frames(&op->conv.y) / sfit_conv_parts(cpu, op);
    if (!plan || !plan->levels[sfit_conv_level_for(plan, share)].prepared) {
        return SFIT_FAIL(error, SFIT_INTERNAL, "a convolution ran that was not prepared");
    }
    const int callers_threads = sfit_dnnl_enter();
    const dnnl_status_t status = run_rows(cpu, op, plan);
    sfit_dnnl_leave(callers_threads);
    return sfit_dnnl_check(status, "run a convolution", error);
}
