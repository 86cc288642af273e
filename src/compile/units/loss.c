/* The loss: gathered as time goes by, finished once, and differentiated a chunk at a time. */
#include "compile/units/unit.h"

static int32_t lasting_buffer(sfit_emitter *e, sfit_tensor shape, sfit_buffer layout,
                              const char *role) {
    layout.tenure = SFIT_PERSISTENT;
    return sfit_emit_buffer(e, sfit_note(shape, SFIT_MEMORY_BATCH, "loss", role), layout);
}

void sfit_emit_loss_buffers(sfit_emitter *e) {
    const sfit_target *target = e->target;
    sfit_executable *out = e->out;
    out->predictions = out->class_weights = SFIT_NONE;
    if (target->masks) {
        out->predictions =
            lasting_buffer(e, sfit_raw_shape(target->batch, 1, 1, sfit_label_count(target)),
                           (sfit_buffer){.axis = SFIT_AXIS_SAMPLES}, "predicted masks");
    }
    if (target->model->class_weights && !sfit_step_is_split(target)) { /* sent with each batch */
        out->class_weights =
            lasting_buffer(e, sfit_raw_shape(1, 1, 1, sfit_class_count(target->model)),
                           (sfit_buffer){.copies = target->costs->queue_depth}, "class weights");
    }
    if (sfit_penalizes(target)) {
        const sfit_tensor shape = sfit_raw_shape(1, 1, 1, (int64_t)target->model->layer_count);
        out->rates = lasting_buffer(e, shape, (sfit_buffer){0}, "firing rates");
        out->rate_gradients = lasting_buffer(e, shape, (sfit_buffer){0}, "firing rates' gradients");
    }
}

static int32_t per_output_buffer(sfit_emitter *e, int32_t unit, int32_t words, const char *role) {
    const int64_t outputs = sfit_frame_elements(e->program->units.at[unit].value.frame);
    const sfit_buffer_note note = sfit_note(sfit_raw_shape(e->target->batch, 1, words, outputs),
                                            SFIT_MEMORY_ACTIVATIONS, e->label, role);
    return sfit_emit_buffer(e, note,
                            (sfit_buffer){.axis = SFIT_AXIS_SAMPLES, .span = SFIT_SPAN_WHOLE});
}

static sfit_loss_args *begin_loss(sfit_emitter *e, sfit_op_kind kind, sfit_access reduced) {
    const sfit_loss_spec *spec = &e->target->model->loss;
    sfit_loss_args *loss = &sfit_emit_tiled(e, kind)->loss;
    loss->type = spec->type;
    loss->over_time = spec->over_time;
    loss->label_smoothing = spec->label_smoothing;
    loss->variant = spec->variant;
    sfit_emit_use(e, &loss->weights, e->out->class_weights, SFIT_READ);
    sfit_emit_use(e, &loss->labels, e->out->labels, SFIT_READ);
    sfit_emit_use(e, &loss->targets, spec->targets_input ? e->out->inputs : e->out->targets,
                  SFIT_READ);
    sfit_emit_use(e, &loss->lengths, e->out->lengths, SFIT_READ);
    if (kind != SFIT_OP_LOSS_BACKWARD || spec->over_time != SFIT_OVER_EACH) {
        sfit_emit_use(e, &loss->reduced, e->reduced, reduced);
        sfit_emit_use(e, &loss->when, e->when, reduced);
    }
    return loss;
}

static void gather(sfit_emitter *e, int32_t unit) {
    const bool by_max = e->target->model->loss.over_time == SFIT_OVER_MAX;
    e->reduced = per_output_buffer(e, unit, sizeof(double) / sizeof(float), "reduced outputs");
    e->when = by_max ? per_output_buffer(e, unit, 1, "steps of the maxima") : SFIT_NONE;
    sfit_loss_args *loss = begin_loss(e, SFIT_OP_LOSS_GATHER, SFIT_WRITE);
    sfit_emit_use(e, &loss->x, e->units[sfit_input_of(e, unit)].value, SFIT_READ);
    sfit_emit_use(e, &loss->results, e->out->results, SFIT_MODIFY);
    e->scheduled.once = true;
    sfit_emit_end(e);
}

void sfit_emit_loss(sfit_emitter *e, int32_t unit) {
    sfit_loss_args *loss = begin_loss(e, SFIT_OP_LOSS, SFIT_READ);
    sfit_emit_shape(e, &loss->x, e->units[sfit_input_of(e, unit)].value);
    sfit_emit_use(e, &loss->results, e->out->results, SFIT_MODIFY);
    sfit_emit_use(e, &loss->predictions, e->out->predictions, SFIT_MODIFY);
    e->scheduled.reduces = SFIT_AXIS_BIT(SFIT_AXIS_TIME);
    sfit_emit_end(e);
    sfit_emit_end_sweep(e);
}

static void backward(sfit_emitter *e, int32_t unit) {
    sfit_loss_args *loss = begin_loss(e, SFIT_OP_LOSS_BACKWARD, SFIT_READ);
    if (loss->over_time == SFIT_OVER_EACH) {
        sfit_emit_use(e, &loss->x, e->units[sfit_input_of(e, unit)].value, SFIT_READ);
    }
    sfit_emit_use(e, &loss->control, e->out->control, SFIT_READ);
    sfit_emit_gradient_term(e, &loss->dx, sfit_input_of(e, unit));
    sfit_emit_end(e);
}

const sfit_unit_type sfit_loss_unit = {.forward = gather, .backward = backward};
