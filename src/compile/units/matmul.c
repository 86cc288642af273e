/* Products of two activations, and the order in which a chain of three factors is multiplied.
 *
 * Attention on spikes has no softmax between its two products, so (Q K^T) V equals Q (K^T V). The
 * first makes a matrix of tokens by tokens and the second one of channels by channels, and a chain
 * is lowered to whichever is smaller. */
#include "compile/units/unit.h"

/* `source` is a layer in a chain, and a unit in a product that is being made. */
typedef struct factor {
    int32_t source;
    bool transposed;
} factor;

/* Two layers that multiply three factors: the outer one has the inner as its input `side`. */
typedef struct chain {
    const sfit_layer *inner; /* NULL: no chain that is better taken in the other order */
    int side;
    factor factors[3];
} chain;

static factor factor_of(const sfit_layer *product, int which, bool transposed) {
    const int stored = transposed ? 1 - which : which; /* (A B)^T is B^T A^T */
    return (factor){product->inputs[stored], product->matmul.transposed[stored] != transposed};
}

static sfit_matrix matrix_of(const sfit_lowering *l, factor f, int32_t heads) {
    return sfit_matrix_of(sfit_frame_of(l->target->model, f.source), heads, f.transposed);
}

/* The elements in a head of the product of factors `first` and `first + 1`. */
static int64_t partial_elements(const sfit_lowering *l, const chain *c, int first) {
    const int32_t heads = c->inner->matmul.heads;
    return (int64_t)matrix_of(l, c->factors[first], heads).rows *
           matrix_of(l, c->factors[first + 1], heads).columns;
}

static bool is_product(const sfit_lowering *l, int32_t layer) {
    return layer != SFIT_NETWORK_INPUT && l->layers[layer].kind == SFIT_LAYER_MATMUL;
}

static chain better_chain(const sfit_lowering *l, const sfit_layer *outer) {
    for (int side = 0; side < 2; side++) {
        const int32_t input = outer->inputs[side];
        if (!is_product(l, input) || l->facts[input].readers != 1 ||
            l->layers[input].matmul.heads != outer->matmul.heads) {
            continue;
        }
        chain c = {.inner = &l->layers[input], .side = side};
        c.factors[side] = factor_of(c.inner, 0, outer->matmul.transposed[side]);
        c.factors[side + 1] = factor_of(c.inner, 1, outer->matmul.transposed[side]);
        c.factors[side == 0 ? 2 : 0] = factor_of(outer, 1 - side, false);
        if (partial_elements(l, &c, 1 - side) < partial_elements(l, &c, side) &&
            !better_chain(l, c.inner).inner) {
            return c;
        }
    }
    return (chain){0};
}

/* Counts the products that read a layer, and tells whether one of them takes it apart. */
static int32_t product_readers(const sfit_lowering *l, const sfit_layer *layer, bool *taken_apart) {
    int32_t readers = 0;
    for (const sfit_layer *later = layer + 1; later < l->layers + l->layer_count; later++) {
        for (int which = 0; later->kind == SFIT_LAYER_MATMUL && which < 2; which++) {
            if (later->inputs[which] == layer - l->layers) {
                readers++;
                *taken_apart |= better_chain(l, later).inner == layer;
            }
        }
    }
    return readers;
}

/* Sums of spikes are whole numbers, and end up exactly on a threshold. So what only further
 * products read is never rounded to 16 bits. */
static sfit_value_type product_value(const sfit_target *target, const sfit_value_type x[2],
                                     sfit_multiplication how, bool is_partial) {
    const sfit_matrix a = sfit_matrix_of(x[0].frame, how.heads, how.transposed[0]);
    const sfit_matrix b = sfit_matrix_of(x[1].frame, how.heads, how.transposed[1]);
    const int64_t largest = (int64_t)x[0].largest_count * x[1].largest_count * a.columns;
    const float scale = how.scale * x[0].scale * x[1].scale;
    sfit_value_type y = sfit_as_real(target, x[0]);
    if (sfit_is_packed(x[0].storage) && sfit_is_packed(x[1].storage) && isnormal(scale) &&
        scale > 0) {
        y = sfit_as_counts(target, y, sfit_max(largest, 2), scale); /* never bits */
    }
    y.storage = is_partial && !sfit_is_packed(y.storage) ? SFIT_F32 : y.storage;
    y.frame =
        (sfit_frame){.channels = how.heads * a.rows, .height = 1, .width = b.columns, .line = true};
    y.needs_gradient |= x[1].needs_gradient;
    return y;
}

static int32_t push_product(sfit_lowering *l, const factor x[2], float scale, bool is_partial) {
    const sfit_layer *layer = &l->layers[l->next_layer];
    sfit_unit unit = sfit_unit_after(l, &sfit_matmul_unit, x[0].source);
    const sfit_value_type values[2] = {unit.value, l->program->units.at[x[1].source].value};
    unit.name = layer->name;
    unit.inputs[unit.input_count++] = x[1].source;
    unit.product =
        (sfit_multiplication){layer->matmul.heads, {x[0].transposed, x[1].transposed}, scale};
    unit.value = product_value(l->target, values, unit.product, is_partial);
    return sfit_push_unit(l, unit);
}

static factor lowered(sfit_lowering *l, factor f) {
    f.source = l->facts[f.source].unit;
    f.source = l->facts[l->next_layer].hoisted ? f.source : sfit_with_time_axis(l, f.source);
    return f;
}

static int32_t lower(sfit_lowering *l, const sfit_layer *layer) {
    bool taken_apart = false;
    const bool is_partial =
        product_readers(l, layer, &taken_apart) == l->facts[l->next_layer].readers;
    if (taken_apart) {
        return 0; /* no layer asks for this unit */
    }
    const chain c = better_chain(l, layer);
    factor x[3] = {{0}};
    for (int i = 0; i < (c.inner ? 3 : 2); i++) {
        x[i] = lowered(l, c.inner ? c.factors[i] : factor_of(layer, i, false));
    }
    if (!c.inner) {
        return push_product(l, x, layer->matmul.scale, is_partial);
    }
    x[1] = (factor){push_product(l, &x[1 - c.side], 1, true), false};
    return push_product(l, &x[c.side], layer->matmul.scale * c.inner->matmul.scale, is_partial);
}

static sfit_matmul_args *begin_product(sfit_emitter *e, sfit_multiplication how,
                                       const int32_t buffers[2]) {
    sfit_matmul_args *args = &sfit_emit_tiled(e, SFIT_OP_MATMUL)->matmul;
    args->how = how;
    sfit_emit_use(e, &args->x[0], buffers[0], SFIT_READ);
    sfit_emit_use(e, &args->x[1], buffers[1], SFIT_READ);
    return args;
}

static void forward(sfit_emitter *e, int32_t index) {
    const sfit_unit *unit = sfit_unit_at(e, index);
    const int32_t buffers[2] = {e->units[unit->inputs[0]].value, e->units[unit->inputs[1]].value};
    sfit_matmul_args *args = begin_product(e, unit->product, buffers);
    sfit_emit_use(e, &args->y, sfit_emit_value(e, index), SFIT_WRITE);
    sfit_emit_end(e);
}

/* For Y = A B, dA = dY B^T and dB = A^T dY. A factor that is stored transposed gets the transpose
 * of that, in which the two change places. */
static void gradient_of_factor(sfit_emitter *e, int32_t index, int which) {
    const sfit_unit *unit = sfit_unit_at(e, index);
    const bool flipped = unit->product.transposed[which];
    const int own = flipped ? 1 - which : which;
    sfit_multiplication how = unit->product;
    int32_t buffers[2] = {SFIT_NONE, SFIT_NONE};
    buffers[own] = e->units[index].gradient;
    how.transposed[own] = flipped;
    buffers[1 - own] = e->units[unit->inputs[1 - which]].value;
    how.transposed[1 - own] = unit->product.transposed[1 - which] == flipped;
    sfit_emit_gradient_term(e, &begin_product(e, how, buffers)->y, unit->inputs[which]);
    sfit_emit_end(e);
}

static void backward(sfit_emitter *e, int32_t index) {
    for (int which = 0; which < 2; which++) {
        if (sfit_unit_at(e, sfit_unit_at(e, index)->inputs[which])->value.needs_gradient) {
            gradient_of_factor(e, index, which);
        }
    }
}

const sfit_unit_type sfit_matmul_unit = {.lower = lower, .forward = forward, .backward = backward};
