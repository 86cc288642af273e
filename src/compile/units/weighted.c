/* The convolution or linear layer of a fused unit, whose output is z.
 *
 * A transposed convolution is a convolution run backward: its forward pass is that one's input
 * gradient, and its input gradient that one's forward pass. */
#include "compile/units/activity.h"
#include "compile/units/fused.h"
#include "device/op_traits.h"

typedef struct weighted {
    sfit_emitter *e;
    const sfit_layer *layer;
    int32_t input; /* a unit */
    int32_t z;     /* the buffer of z, or of its gradient */
    sfit_tensor_parcels own;
    int32_t bias; /* a tensor, if there is one for these ops to see to */
    /* A batch's mean takes the bias out again: its gradient is 0, and a sum would be only rounding.
     */
    bool bias_cancels;
} weighted;

static weighted weighted_at(sfit_emitter *e, int32_t index, int32_t z) {
    const sfit_unit *unit = &e->program->units.at[index];
    return (weighted){.e = e,
                      .layer = unit->weighted,
                      .input = unit->inputs[0],
                      .z = unit->view ? sfit_emit_view(e, z, unit->weighted->output) : z,
                      .bias_cancels = sfit_takes_batch_statistics(unit->norm),
                      .own = sfit_parcels_of(e->target, unit->weighted->tensors[SFIT_ROLE_WEIGHT]),
                      .bias = sfit_folds_bias(e->target, unit)
                                  ? SFIT_NO_TENSOR
                                  : unit->weighted->tensors[SFIT_ROLE_BIAS]};
}

static bool is_transposed(const weighted *w) {
    return w->layer->kind == SFIT_LAYER_TRANSPOSED;
}

static int32_t parcel_of(const weighted *w) {
    return w->own.first + w->e->row_tile;
}

/* A huge linear layer has a parcel for each tile of its rows. Those take all samples at once, so
 * that each tile's weights pass by only once. */
static sfit_conv_args *begin_pass(const weighted *w, sfit_op_kind conv, sfit_op_kind linear) {
    const bool is_linear = w->layer->kind == SFIT_LAYER_LINEAR;
    sfit_op *op =
        (w->own.count > 1 ? sfit_emit_whole : sfit_emit_tiled)(w->e, is_linear ? linear : conv);
    op->at.first_row = sfit_parcel_at(w->e->target, parcel_of(w))->pieces[0].first_row;
    if (!is_linear) {
        op->conv.window = w->layer->conv.window;
        op->conv.gaps[0] = w->layer->conv.gaps[0];
        op->conv.gaps[1] = w->layer->conv.gaps[1];
    }
    return &op->conv;
}

/* Emits `ops` for each of the layer's parcels, gathering a tile while the one before is in use. */
static void for_each_parcel(const weighted *w, void (*ops)(const weighted *w)) {
    sfit_emitter *e = w->e;
    if (w->own.count == 1) {
        ops(w);
        return;
    }
    for (; e->row_tile < w->own.count; e->row_tile++) {
        sfit_emit_acquire(e, parcel_of(w));
        if (e->row_tile + 1 < w->own.count) {
            sfit_emit_prefetch(e, parcel_of(w) + 1);
        }
        ops(w);
        sfit_emit_release(e, parcel_of(w));
    }
    e->row_tile = 0;
}

/* The input as reals, unpacked afresh for each use so that only its spikes are kept. */
static int32_t real_input(const weighted *w) {
    sfit_emitter *e = w->e;
    sfit_value_type value = e->program->units.at[w->input].value;
    if (!sfit_is_packed(value.storage)) {
        return e->units[w->input].value;
    }
    value.storage = e->target->real;
    value.scale = 1;
    const int32_t real = sfit_emit_activation(e, value, SFIT_MEMORY_ACTIVATIONS, "unpacked input");
    sfit_map_args *map = &sfit_emit_tiled(e, SFIT_OP_RESHAPE)->map;
    sfit_emit_use(e, &map->x, e->units[w->input].value, SFIT_READ);
    sfit_emit_use(e, &map->y, real, SFIT_WRITE);
    sfit_emit_end_extra(e);
    return real;
}

static void end_forward(const weighted *w, sfit_conv_args *args) {
    sfit_emit_use_weights(w->e, &args->weight, w->layer->tensors[SFIT_ROLE_WEIGHT]);
    w->e->scheduled.forward_work = sfit_op_multiply_adds(&w->e->call.op);
    sfit_emit_end(w->e);
}

static void forward(const weighted *w) {
    sfit_emitter *e = w->e;
    sfit_conv_args *args = begin_pass(w, SFIT_OP_CONV, SFIT_OP_LINEAR);
    sfit_emit_use(e, &args->x, e->units[w->input].value, SFIT_READ);
    sfit_emit_use_weights(e, &args->bias, w->bias);
    sfit_emit_use(e, &args->y, w->z, e->call.op.at.first_row ? SFIT_MODIFY : SFIT_WRITE);
    end_forward(w, args);
}

static void transposed_forward(const weighted *w) {
    sfit_emitter *e = w->e;
    const int32_t input = real_input(w);
    sfit_conv_args *args = begin_pass(w, SFIT_OP_CONV_INPUT_GRADIENT, SFIT_OP_KINDS);
    sfit_emit_use(e, &args->y, input, SFIT_READ);
    sfit_emit_use(e, &args->x, w->z, SFIT_WRITE);
    end_forward(w, args);
    if (w->bias != SFIT_NO_TENSOR) {
        sfit_map_args *map = &sfit_emit_tiled(e, SFIT_OP_BIAS)->map;
        sfit_emit_use_weights(e, &map->x, w->bias);
        sfit_emit_use(e, &map->y, w->z, SFIT_MODIFY);
        sfit_emit_end_extra(e);
    }
}

static void weight_gradient(const weighted *w) {
    sfit_emitter *e = w->e;
    const int32_t bias = w->bias_cancels ? SFIT_NO_TENSOR : w->bias;
    const bool transposed = is_transposed(w);
    const int32_t input = transposed ? real_input(w) : e->units[w->input].value;
    sfit_conv_args *args =
        begin_pass(w, SFIT_OP_CONV_WEIGHT_GRADIENT, SFIT_OP_LINEAR_WEIGHT_GRADIENT);
    sfit_emit_use(e, transposed ? &args->y : &args->x, input, SFIT_READ);
    sfit_emit_use(e, transposed ? &args->x : &args->y, w->z, SFIT_READ);
    sfit_emit_use_gradient(e, &args->weight, w->layer->tensors[SFIT_ROLE_WEIGHT]);
    sfit_emit_use_gradient(e, &args->bias, transposed ? SFIT_NO_TENSOR : bias);
    sfit_emit_end(e);
    if (transposed && bias != SFIT_NO_TENSOR) {
        sfit_map_args *map = &sfit_emit_tiled(e, SFIT_OP_BIAS_GRADIENT)->map;
        sfit_emit_use(e, &map->x, w->z, SFIT_READ);
        sfit_emit_use_gradient(e, &map->y, bias);
        sfit_emit_end_extra(e);
    }
}

static void input_gradient(const weighted *w) {
    sfit_conv_args *args =
        begin_pass(w, SFIT_OP_CONV_INPUT_GRADIENT, SFIT_OP_LINEAR_INPUT_GRADIENT);
    sfit_emit_use(w->e, &args->y, w->z, SFIT_READ);
    sfit_emit_use_weights(w->e, &args->weight, w->layer->tensors[SFIT_ROLE_WEIGHT]);
    sfit_emit_gradient_term(w->e, &args->x, w->input);
    sfit_emit_end(w->e);
}

/* A convolution cannot add to its output, so a later term goes through a buffer of its own. */
static void transposed_input_gradient(const weighted *w) {
    sfit_emitter *e = w->e;
    sfit_unit_buffers *input = &e->units[w->input];
    const int32_t term = sfit_emit_gradient_like(e, input->value);
    sfit_conv_args *args = begin_pass(w, SFIT_OP_CONV, SFIT_OP_KINDS);
    sfit_emit_use(e, &args->x, w->z, SFIT_READ);
    sfit_emit_use_weights(e, &args->weight, w->layer->tensors[SFIT_ROLE_WEIGHT]);
    sfit_emit_use(e, &args->y, term, SFIT_WRITE);
    sfit_emit_end(e);
    if (input->gradient == SFIT_NONE) {
        input->gradient = term;
        return;
    }
    sfit_map_args *map = &sfit_emit_tiled(e, SFIT_OP_COPY)->map;
    sfit_emit_use(e, &map->x, term, SFIT_READ);
    sfit_emit_gradient_term(e, &map->y, w->input);
    sfit_emit_end(e);
}

static void backward(const weighted *w) {
    const bool own_gradient = w->own.count > 1 && !w->layer->frozen;
    if (own_gradient) {
        sfit_emit_open_gradient(w->e, parcel_of(w));
    }
    if (!w->layer->frozen) {
        weight_gradient(w);
    }
    if (w->e->program->units.at[w->input].value.needs_gradient) {
        (is_transposed(w) ? transposed_input_gradient : input_gradient)(w);
    }
    if (own_gradient) {
        sfit_emit_close_gradient(w->e, parcel_of(w));
    }
}

void sfit_weighted_forward(sfit_emitter *e, int32_t unit, int32_t z) {
    const weighted w = weighted_at(e, unit, z);
    sfit_emit_weighted_activity(e, w.layer, e->units[w.input].value);
    for_each_parcel(&w, is_transposed(&w) ? transposed_forward : forward);
}

void sfit_weighted_backward(sfit_emitter *e, int32_t unit, int32_t dz) {
    const weighted w = weighted_at(e, unit, dz);
    for_each_parcel(&w, backward);
}
