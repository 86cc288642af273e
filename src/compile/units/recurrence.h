/* What a fused unit does about a neuron that has recurrent maps. Its formula's ops become scans.
 *
 * The way back needs the states and the maps' results of every step. The block's mode says whether
 * the forward pass keeps them, or the backward pass scans again. */
#ifndef SFIT_COMPILE_UNITS_RECURRENCE_H
#define SFIT_COMPILE_UNITS_RECURRENCE_H

#include "compile/units/equations.h"

static inline bool sfit_is_recurrent(const sfit_unit *unit) {
    return unit->neuron && unit->neuron->feedbacks > 0;
}

/* Whether a recurrent layer joins the unit that has taken the layer before it. A norm's backward
 * pass would need two scans. */
static inline bool sfit_recurrence_fuses(const sfit_layer *layer, const sfit_unit *unit) {
    return layer->feedbacks > 0 && layer->input_count == 1 && unit->weighted && !unit->norm &&
           sfit_frames_equal(layer->output, unit->weighted->output);
}

/* Each of these does nothing for another unit. */

/* Turns the FORMULA or FORMULA_BACKWARD that is being written into a scan. */
sfit_unit_emitter sfit_recurrence_describe;
/* Before the backward scan, when z is at hand: makes what the forward pass did not keep. */
sfit_unit_emitter sfit_recurrence_remake;
/* After the backward scan. */
sfit_unit_emitter sfit_recurrence_weight_gradients;

#endif
