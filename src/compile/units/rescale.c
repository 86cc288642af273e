/* Spikes times a constant are the same bits or counts under another scale, and need no op. */
#include "compile/units/fused.h"

#include "equations/equations.h"

/* Whether the output is the one input, or that times a constant. */
static bool only_scales(const sfit_formula *f) {
    if (f->inputs != 1 || f->states + f->coefficients > 0 || f->reads_time || !f->step_reads ||
        f->step.end - f->step.begin != 1) {
        return false;
    }
    const sfit_instruction only = f->code[f->step.begin];
    return only.operation == SFIT_COPY_OF ||
           (only.operation == SFIT_MULTIPLY_OF && only.a != only.b);
}

static void rescale_forward(sfit_emitter *e, int32_t unit) {
    const sfit_value_type from = sfit_unit_at(e, sfit_input_of(e, unit))->value;
    const sfit_value_type to = sfit_unit_at(e, unit)->value;
    if (!sfit_is_packed(to.storage) || to.storage != from.storage || to.hoisted != from.hoisted ||
        !sfit_extents_equal(to.frame, from.frame)) {
        sfit_fused_forward(e, unit);
        return;
    }
    sfit_unit_buffers *buffers = &e->units[unit];
    buffers->z = e->units[sfit_input_of(e, unit)].value;
    buffers->value = sfit_emit_view(e, buffers->z, to.frame);
    if (buffers->value != SFIT_NONE) {
        e->out->notes.at[buffers->value].shape.scale = to.scale;
    }
}

static const sfit_unit_type rescale_unit = {.forward = rescale_forward,
                                            .backward = sfit_fused_backward,
                                            .prologue = sfit_fused_prologue,
                                            .epilogue = sfit_equations_epilogue};

void sfit_rescale_if_possible(sfit_unit *unit) {
    if (!unit->weighted && !unit->norm && !unit->neuron->written.has_membrane &&
        only_scales(unit->neuron->equations->value)) {
        unit->type = &rescale_unit;
    }
}
