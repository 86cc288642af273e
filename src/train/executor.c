/* Walks a schedule, and hands each op to the device.
 *
 * A step with a loss of the caller's walks it twice. The walk is the same each time and costs next
 * to nothing, so the second simply passes over what the first has run, and no place in the loops
 * need be kept. */
#include "base/clock.h"
#include "base/error.h"
#include "train/net.h"

typedef struct execution {
    sfit_net *net;
    const sfit_run *run;
    double started;
    double work, work_done; /* in estimated seconds */
    bool can_be_undone;
    bool skipping;     /* up to the caller's loss */
    int32_t loss_call; /* at which the walk has stopped, or SFIT_NONE */
    sfit_cursor loss_cursor;
    sfit_status status; /* of the last walk */
    sfit_error *error;
} execution;

static sfit_status start_exchange(const execution *x, const sfit_call *call) {
    sfit_net *net = x->net;
    sfit_exchange exchange = call->exchange.what;
    exchange.whole = call->exchange.whole.data;
    exchange.shard = call->exchange.shard.data;
    exchange.count = sfit_elements(&call->exchange.whole) / (exchange.doubles ? 2 : 1);
    if (x->run->executable == &net->plan->step) {
        net->exchanged_bytes += sfit_exchanged_bytes(call);
    }
    return net->collectives->run(net->channel, &exchange, x->error);
}

/* When a step has several batches, each is divided by the planned one and put right at the end. */
static int64_t loss_batch(const execution *x) {
    const sfit_plan *plan = x->net->plan;
    return sfit_accumulates(&plan->target) ? plan->info.batch : x->run->all_samples;
}

static sfit_status dispatch(const execution *x, const sfit_call *call) {
    sfit_net *net = x->net;
    SFIT_TRY(sfit_world_progress(net->world, x->error));
    switch (call->kind) {
    case SFIT_CALL_EXCHANGE:
        return start_exchange(x, call);
    case SFIT_CALL_CALLERS_LOSS:
        return sfit_net_ask_for_gradient(net, call->loss.outputs.samples, (double)loss_batch(x),
                                         x->error);
    default:
        return net->runtime->launch(net->device, &call->op, call->label, x->error);
    }
}

static sfit_status dispatch_traced(const execution *x, int32_t index, const sfit_call *call) {
    sfit_net *net = x->net;
    const double start = sfit_seconds();
    SFIT_TRY(dispatch(x, call));
    SFIT_TRY(net->runtime->wait(net->device, x->error));
    net->trace(net->trace_context, (size_t)index, start - x->started, sfit_seconds() - start);
    return SFIT_OK;
}

static bool is_due(const sfit_run *run, const sfit_call *call) {
    const sfit_batch *batch = &run->batch;
    const bool due[] = {
        [SFIT_ALWAYS] = true,
        [SFIT_ON_UPDATE] = !batch->more_follow,
        [SFIT_ON_LENGTHS] = batch->lengths != NULL,
        [SFIT_ON_EMPTY_RANK] = batch->samples == 0,
        [SFIT_ON_OBSERVING] = run->counts,
        [SFIT_ON_OBSERVED_UPDATE] = batch->observe && !batch->more_follow,
    };
    return due[call->occasion];
}

/* Other ops stay the same from call to call of a stream, so that a GPU can reuse its graph. */
static bool counts_streamed_steps(const sfit_op *op) {
    return op->kind == SFIT_OP_ENCODE ||
           (op->kind == SFIT_OP_FORMULA && op->cell.formula.code->reads_time);
}

static sfit_position position_of(const execution *x, const sfit_call *call,
                                 const sfit_cursor *cursor) {
    const sfit_net *net = x->net;
    const sfit_run *run = x->run;
    const bool keeps = run->keeps_statistics && call->op.kind == SFIT_OP_NORM_STATISTICS;
    return (sfit_position){
        .seed = run->seed,
        .training_step = run->draw_step,
        .batch = run->all_samples,
        .timesteps = net->plan->target.timesteps,
        .first_sample = run->draw_offset + run->samples_before + cursor->first[SFIT_AXIS_SAMPLES],
        .first_step = cursor->first[SFIT_AXIS_TIME] +
                      (counts_streamed_steps(&call->op) ? net->streamed_steps : 0),
        .first_row = call->op.at.first_row,
        .replay = cursor->replay || keeps,
        .loss_batch = loss_batch(x)};
}

static bool adds(const execution *x, const sfit_call *call, const sfit_cursor *cursor) {
    if (call->delivers) { /* the backward pass begins with the last chunk */
        return x->run->adds_to_gradients ||
               cursor->first[SFIT_AXIS_TIME] + cursor->count[SFIT_AXIS_TIME] <
                   x->net->plan->target.timesteps;
    }
    return call->op.accumulate && (!call->sums_batches || x->net->pending_samples > 0);
}

static float gain_of(const sfit_target *target, const sfit_run *run, const sfit_call *call) {
    const double scale = run->loss_scale > 0 ? pow(run->loss_scale, call->loss_scale_power) : 1;
    const double counted = sfit_step_is_split(target) ? run->own_sample_steps : run->sample_steps;
    const double steps = call->per_sample_step ? fmax(counted, 1) : 1;
    return (float)(call->op.port.gain * scale / steps);
}

/* Gives an op all that is known only when it runs, but for its operands. */
static void complete_op(const execution *x, sfit_call *call, const sfit_cursor *cursor) {
    sfit_op *op = &call->op;
    op->at = position_of(x, call, cursor);
    op->accumulate = adds(x, call, cursor);
    if (op->kind == SFIT_OP_CONTROL) {
        op->update.optimizer.lr = x->net->learning_rate;
        op->update.correction = sfit_gradient_correction(x->net, x->run);
    }
    /* All of a batch's loss will be divided by its weight, which these two terms make up for. The
     * first is set only where it matters, since an op that varies cannot be part of a GPU's graph.
     */
    if (op->kind >= SFIT_OP_LOSS_GATHER && op->kind <= SFIT_OP_LOSS_BACKWARD &&
        op->loss.variant.pull > 0) {
        op->loss.mean_weight = x->run->weight / (double)x->run->all_samples;
    }
    if (op->kind == SFIT_OP_PENALTY) {
        op->penalty.share = x->run->weight / (double)loss_batch(x);
    }
    if (call->loss_scale_power || call->per_sample_step) {
        op->port.gain = gain_of(&x->net->plan->target, x->run, call);
    }
}

static sfit_status run_call(const execution *x, int32_t index, const sfit_cursor *cursor) {
    const sfit_net *net = x->net;
    sfit_call call = x->run->executable->calls.at[index];
    if (call.kind == SFIT_CALL_OP) {
        complete_op(x, &call, cursor);
    }
    if (!sfit_bind_operands(net, x->run, cursor, &call)) {
        return SFIT_OK;
    }
    return net->trace && x->run->executable == &net->plan->step ? dispatch_traced(x, index, &call)
                                                                : dispatch(x, &call);
}

static sfit_status visit(void *context, int32_t index, const sfit_cursor *cursor) {
    execution *x = context;
    sfit_net *net = x->net;
    const sfit_call *call = &x->run->executable->calls.at[index];
    if (!is_due(x->run, call)) {
        return SFIT_OK;
    }
    x->work_done += x->run->executable->schedule.ops.at[index].seconds;
    if (x->skipping) {
        x->skipping = call->kind != SFIT_CALL_CALLERS_LOSS;
        return SFIT_OK;
    }
    if (call->kind == SFIT_CALL_CALLERS_LOSS) {
        x->loss_call = index;
        x->loss_cursor = *cursor;
        return SFIT_CANCELLED; /* which only ends the walk */
    }
    if (x->can_be_undone && sfit_net_take_cancellation(net)) {
        return SFIT_FAIL_CANCELLED(x->error);
    }
    x->can_be_undone &= !sfit_call_is_op(call, SFIT_OP_UPDATE) && !call->sums_batches;
    SFIT_TRY(run_call(x, index, cursor));
    if (net->options.on_progress) {
        net->options.on_progress(net->options.context, fmin(x->work_done / x->work, 1));
    }
    return SFIT_OK;
}

static void walk_held(void *context) {
    execution *x = context;
    const sfit_walk walk = {.schedule = &x->run->executable->schedule,
                            .samples = x->run->most_samples,
                            .steps = x->net->plan->target.timesteps,
                            .visit = visit,
                            .context = x};
    x->status = sfit_walk_run(&walk);
}

/* Runs up to the caller's loss or, with `after_loss`, from there on. */
static sfit_status walk(execution *x, bool after_loss) {
    x->skipping = after_loss;
    x->loss_call = SFIT_NONE;
    x->work_done = 0;
    if (x->net->runtime->hold) {
        x->net->runtime->hold(x->net->device, walk_held, x);
    } else {
        walk_held(x);
    }
    return x->loss_call == SFIT_NONE ? x->status : SFIT_OK;
}

sfit_status sfit_net_execute(sfit_net *net, const sfit_run *run, sfit_error *error) {
    execution x = {
        .net = net,
        .run = run,
        .started = sfit_seconds(),
        .work = net->options.on_progress ? sfit_effort_of(run->executable, SFIT_NONE).seconds : 0,
        .can_be_undone = net->undo != NULL,
        .error = error};
    SFIT_TRY(walk(&x, run->part == SFIT_RUN_BACKWARD));
    if (run->part == SFIT_RUN_FORWARD) {
        return SFIT_OK;
    }
    /* A loss callback runs between two walks, where the threads are free for it to use. */
    if (x.loss_call != SFIT_NONE) {
        SFIT_TRY(run_call(&x, x.loss_call, &x.loss_cursor));
        SFIT_TRY(walk(&x, true));
    }
    if (net->options.on_progress) { /* ops that were not due have left the estimate short */
        net->options.on_progress(net->options.context, 1);
    }
    return SFIT_OK;
}

sfit_status sfit_net_prepare(sfit_net *net, const sfit_executable *executable, sfit_error *error) {
    for (int32_t at = 0; at < executable->calls.count; at++) {
        const sfit_call *call = &executable->calls.at[at];
        const sfit_status status = call->kind != SFIT_CALL_OP
                                       ? SFIT_OK
                                       : net->runtime->prepare(net->device, &call->op, error);
        if (status != SFIT_OK) {
            sfit_error_prefix(error, "layer \"%s\"", call->label);
            return status;
        }
    }
    return SFIT_OK;
}
