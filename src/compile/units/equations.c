#include "compile/units/fused.h"

#include "base/error.h"
#include "equations/equations.h"
#include "kernels/equations/formula_ops.h"

#define TABLE_ROW_BYTES 256

static int32_t steps_with_values(const sfit_formula *f) {
    int64_t steps = 1;
    for (int32_t at = 0; at < f->parameters; at++) {
        steps = sfit_max(steps, f->parameter[at].part.extent[SFIT_BY_STEP]);
    }
    return (int32_t)steps;
}

unsigned sfit_equations_time(const sfit_layer *layer) {
    const sfit_formula *f = layer->equations->value;
    const sfit_formula *membrane = layer->equations->membrane;
    const bool counts_steps =
        f->reads_time || (membrane && membrane->reads_time) || steps_with_values(f) > 1;
    /* A firing rate counts the spikes of every step. */
    return (f->states > 0 ? SFIT_NEEDS_PAST : 0U) |
           (counts_steps || layer->spikes ? SFIT_NEEDS_STEP_NUMBER : 0U);
}

/* A fused unit keeps z, or makes it again, for its backward pass. A formula that would not read it
 * there is better off alone. */
bool sfit_equations_fuse(const sfit_layer *layer, const sfit_unit *unit) {
    const sfit_formula *f = layer->equations->value;
    return f->inputs == 1 && sfit_extents_equal(layer->output, (layer - 1)->output) &&
           (unit->norm || f->back_reads || f->back_replays);
}

void sfit_equations_take_inputs(const sfit_lowering *l, sfit_unit *unit) {
    for (; unit->input_count < unit->neuron->input_count; unit->input_count++) {
        const int32_t input = l->facts[unit->neuron->inputs[unit->input_count]].unit;
        unit->inputs[unit->input_count] = input;
        unit->value.needs_gradient |= l->program->units.at[input].value.needs_gradient;
    }
}

sfit_value_type sfit_equations_value(sfit_lowering *l, const sfit_unit *unit) {
    const sfit_equations *equations = unit->neuron->equations;
    sfit_values inputs[SFIT_FORMULA_INPUTS];
    for (int32_t at = 0; at < SFIT_FORMULA_INPUTS; at++) {
        const bool is_direct = at < unit->input_count && !unit->weighted && !unit->norm;
        const sfit_value_type *x = is_direct ? &l->program->units.at[unit->inputs[at]].value : NULL;
        inputs[at] = x && sfit_is_packed(x->storage)
                         ? (sfit_values){0, (float)x->largest_count * x->scale, x->scale}
                         : sfit_any_values();
    }
    sfit_values values = sfit_any_values();
    l->out_of_memory |=
        !sfit_equations_range(equations, equations->output, inputs, l->program->hooks, &values);
    const int32_t largest = values.low >= 0 ? sfit_largest_count(values) : 0;
    return largest > 0 && !(unit->emit_membrane && equations->membrane)
               ? sfit_as_counts(l->target, unit->value, largest, values.unit)
               : sfit_as_real(l->target, unit->value);
}

/* ---- The tables ---------------------------------------------------------------------------- */

static const sfit_formula *formula_of(const sfit_emitter *e, int32_t index) {
    const sfit_unit *unit = sfit_unit_at(e, index);
    const sfit_equations *equations = unit->neuron->equations;
    return unit->emit_membrane && equations->membrane ? equations->membrane : equations->value;
}

static int32_t table_buffer(sfit_emitter *e, int64_t bytes, sfit_memory_kind kind,
                            const char *role) {
    const sfit_tensor shape = sfit_raw_shape(1, 1, (int32_t)sfit_ceil_div(bytes, TABLE_ROW_BYTES),
                                             TABLE_ROW_BYTES / sizeof(float));
    return sfit_emit_buffer(e, sfit_note(shape, kind, e->label, role), (sfit_buffer){0});
}

static void check_steps(sfit_emitter *e, const sfit_layer *layer) {
    const sfit_target *target = e->target;
    const int32_t steps = steps_with_values(layer->equations->value);
    if (e->status != SFIT_OK || !layer->written.by_step) {
        return;
    }
    if (target->streaming) {
        e->status =
            SFIT_FAIL(e->error, SFIT_UNSUPPORTED,
                      "layer \"%s\" has a parameter for each step, and a stream has no last "
                      "step; run whole sequences instead",
                      layer->name);
    } else if (target->timesteps > steps) {
        e->status = SFIT_FAIL(e->error, SFIT_INVALID,
                              "layer \"%s\" has a parameter for each of %d steps, so it cannot run "
                              "%lld; change \"timesteps\" in the model",
                              layer->name, steps, (long long)target->timesteps);
    }
}

void sfit_equations_prologue(sfit_emitter *e, int32_t unit) {
    if (!sfit_has_equations(sfit_unit_at(e, unit))) {
        return;
    }
    const sfit_layer *layer = sfit_unit_at(e, unit)->neuron;
    const sfit_formula *f = formula_of(e, unit);
    sfit_unit_buffers *buffers = &e->units[unit];
    check_steps(e, layer);
    if (f->coefficients > 0 || !e->target->costs->on_host) {
        buffers->table =
            table_buffer(e, sfit_formula_table_bytes(f), SFIT_MEMORY_WEIGHTS, "coefficients");
        sfit_table_args *args = &sfit_emit_whole(e, SFIT_OP_FORMULA_TABLE)->table;
        args->code = f;
        for (int32_t at = 0; at < f->parameters; at++) {
            sfit_emit_use_weights(e, &args->parameters[at],
                                  layer->tensors[SFIT_ROLE_PARAMETER + at]);
        }
        sfit_emit_use(e, &args->table, buffers->table, SFIT_WRITE);
        sfit_emit_end(e);
    }
    if (e->backward && f->gradient_sums > 0) {
        buffers->table_gradients = table_buffer(e, f->gradient_sums * (int64_t)sizeof(double),
                                                SFIT_MEMORY_WEIGHT_GRADIENTS, "parameters' sums");
        sfit_emit_zero(e, buffers->table_gradients);
    }
}

void sfit_equations_epilogue(sfit_emitter *e, int32_t unit) {
    if (!e->backward || e->units[unit].table_gradients == SFIT_NONE) {
        return;
    }
    const int32_t *tensors = sfit_unit_at(e, unit)->neuron->tensors;
    sfit_table_args *args = &sfit_emit_whole(e, SFIT_OP_FORMULA_GRADIENTS)->table;
    args->code = formula_of(e, unit);
    sfit_emit_use(e, &args->table, e->units[unit].table_gradients, SFIT_READ);
    for (int32_t at = 0; at < args->code->parameters; at++) {
        if (args->code->parameter[at].learns) {
            sfit_emit_add_to_gradient(e, &args->parameters[at], tensors[SFIT_ROLE_PARAMETER + at]);
        }
    }
    sfit_emit_end(e);
}

/* ---- The op -------------------------------------------------------------------------------- */

void sfit_equations_use_input(sfit_emitter *e, int32_t index, int32_t buffer) {
    sfit_cell_args *cell = &e->call.op.cell;
    sfit_tensor *operand = index == 0 ? &cell->z : &cell->formula.x[index - 1];
    if (sfit_formula_reads(&e->call.op) >> index & 1U) {
        sfit_emit_use(e, operand, buffer, SFIT_READ);
    } else {
        sfit_emit_shape(e, operand, buffer);
    }
}

void sfit_equations_describe(sfit_emitter *e, int32_t unit, sfit_cell_args *cell) {
    const sfit_unit *u = sfit_unit_at(e, unit);
    cell->formula.code = formula_of(e, unit);
    sfit_emit_use(e, &cell->formula.table, e->units[unit].table, SFIT_READ);
    if (e->call.op.kind == SFIT_OP_FORMULA_BACKWARD) {
        sfit_emit_use(e, &cell->formula.gradients, e->units[unit].table_gradients, SFIT_MODIFY);
    }
    for (int32_t at = 1; at < u->input_count; at++) {
        sfit_equations_use_input(e, at, e->units[u->inputs[at]].value);
    }
}

/* Whether the op can write an input's gradient itself: it is no broadcast, and no repeat. */
static bool goes_straight_back(const sfit_emitter *e, const sfit_unit *unit, int32_t index) {
    bool straight =
        sfit_extents_equal(sfit_unit_at(e, unit->inputs[index])->value.frame, unit->neuron->output);
    for (int32_t at = 0; at < index; at++) {
        straight &= unit->inputs[at] != unit->inputs[index];
    }
    return straight;
}

/* An input that does not fit is one that the equations leave out. */
static bool broadcasts(sfit_frame from, sfit_frame to) {
    return to.channels % from.channels == 0 && (from.height == 1 || from.height == to.height) &&
           (from.width == 1 || from.width == to.width);
}

void sfit_equations_end_backward(sfit_emitter *e, int32_t unit) {
    const sfit_unit *u = sfit_unit_at(e, unit);
    sfit_op *op = &e->call.op;
    int32_t spread[SFIT_FORMULA_INPUTS]; /* gradients that have the neurons' frame */
    bool adds[SFIT_FORMULA_INPUTS] = {false};
    for (int32_t at = 0; at < u->input_count; at++) {
        sfit_tensor *operand = at == 0 ? &op->cell.dz : &op->cell.formula.dx[at - 1];
        sfit_value_type value = sfit_as_real(e->target, sfit_unit_at(e, u->inputs[at])->value);
        spread[at] = SFIT_NONE;
        if (value.needs_gradient && goes_straight_back(e, u, at)) {
            sfit_emit_gradient_term(e, operand, u->inputs[at]);
            adds[at] = op->accumulate;
        } else if (value.needs_gradient && broadcasts(value.frame, u->neuron->output)) {
            value.frame = u->neuron->output;
            spread[at] = sfit_emit_activation(e, value, SFIT_MEMORY_GRADIENTS, "spread gradient");
            sfit_emit_use(e, operand, spread[at], SFIT_WRITE);
        }
    }
    op->accumulate = adds[0];
    memcpy(op->cell.formula.adds, adds + 1, sizeof op->cell.formula.adds);
    sfit_emit_end(e);
    for (int32_t at = 0; at < u->input_count; at++) {
        const int32_t input = u->inputs[at];
        const bool lacks_gradient =
            sfit_unit_at(e, input)->value.needs_gradient && e->units[input].gradient == SFIT_NONE;
        if (spread[at] != SFIT_NONE || lacks_gradient) {
            sfit_map_args *map = &sfit_emit_tiled(e, SFIT_OP_FORMULA_GATHER)->map;
            sfit_emit_use(e, &map->x, spread[at], SFIT_READ);
            sfit_emit_gradient_term(e, &map->y, input);
            sfit_emit_end(e);
        }
    }
}
