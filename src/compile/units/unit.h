/* All that the compiler knows of one kind of unit. A new layer needs a reader in src/graph, one of
 * these with a row in unit.c, and its kernels.
 *
 * The compiler itself sees to a unit's parameters, to gathering and updating them, and to its
 * tiles, its recomputation and its place in time loops. */
#ifndef SFIT_COMPILE_UNITS_UNIT_H
#define SFIT_COMPILE_UNITS_UNIT_H

#include "compile/emit.h"
#include "compile/lowering.h"

/* What a layer needs of time beside its inputs at the present step. One that needs neither of the
 * first two runs only once if its inputs are the same at every step. */
typedef enum sfit_time_need {
    SFIT_NEEDS_NOTHING = 0,
    SFIT_NEEDS_STEP_NUMBER = 1,
    SFIT_NEEDS_PAST = 2,
    SFIT_NEEDS_ALL_STEPS = 4
} sfit_time_need;

typedef void sfit_unit_emitter(sfit_emitter *e, int32_t unit);

struct sfit_unit_type {
    /* Adds the unit for a layer, with its value's shape and storage. Returns the unit that holds
     * the output, and leaves `next_layer` at the last layer that it took. NULL for a unit that only
     * the compiler adds. */
    int32_t (*lower)(sfit_lowering *l, const sfit_layer *layer);
    /* Any of sfit_time_need together. NULL for nothing. */
    unsigned (*time)(const sfit_layer *layer, bool training);

    sfit_unit_emitter *forward;
    sfit_unit_emitter *backward; /* called only if the value needs a gradient */
    /* Optional. The ops of either pass that come before the block's loop over samples, and after
     * it. */
    sfit_unit_emitter *prologue, *epilogue;
    /* Optional. Makes what the backward pass hands from one chunk of time to the one before. */
    sfit_unit_emitter *clear_carry;
};

extern const sfit_unit_type sfit_fused_unit, sfit_pool_unit, sfit_add_unit, sfit_concat_unit,
    sfit_upsample_unit, sfit_activation_unit, sfit_dropout_unit, sfit_reshape_unit;
extern const sfit_unit_type sfit_place_unit, sfit_permute_unit, sfit_reduce_unit, sfit_matmul_unit;
extern const sfit_unit_type sfit_frame_norm_unit, sfit_mix_unit;
/* The compiler's own: between hoisted values, time loops and the rest, and at the step's ends. */
extern const sfit_unit_type sfit_repeat_unit, sfit_enter_unit, sfit_leave_unit;
extern const sfit_unit_type sfit_input_unit, sfit_output_unit, sfit_loss_unit;

const sfit_unit_type *sfit_unit_type_of(const sfit_layer *layer);

/* These two begin a map op, from the first input to the value or from its gradient to that of
 * `input`. The caller ends it. */
sfit_op *sfit_map_forward(sfit_emitter *e, sfit_op_kind kind, int32_t unit);
sfit_op *sfit_map_backward(sfit_emitter *e, sfit_op_kind kind, int32_t unit, int32_t input);

/* Whether a layer is a max pool whose winners each fit a byte. */
bool sfit_can_mark_winners(const sfit_layer *layer);
/* Begins one of a pool's ops. The second makes a buffer for the winners of the output `pooled`. */
sfit_pool_args *sfit_begin_pool(sfit_emitter *e, sfit_op_kind kind, const sfit_layer *pool);
int32_t sfit_emit_winners(sfit_emitter *e, sfit_value_type pooled);

/* The unit that has the elements of `input` under another shape: itself, a view of it or a copy. */
int32_t sfit_reshaped(sfit_lowering *l, int32_t input, sfit_frame frame);
/* The unit that has the values of `input` as reals: itself or a copy. */
int32_t sfit_unpacked(sfit_lowering *l, int32_t input);

/* What a pool makes of a value, alone or inside a cell. */
sfit_value_type sfit_pooled(const sfit_target *target, sfit_value_type value,
                            const sfit_layer *pool);

#endif
