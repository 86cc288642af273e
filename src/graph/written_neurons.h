/* A built-in neuron with a constant for each channel or neuron is written out as equations. */
#ifndef SFIT_GRAPH_WRITTEN_NEURONS_H
#define SFIT_GRAPH_WRITTEN_NEURONS_H

#include "graph/reader.h"

/* As sfit_field_number, but the key may also be an object whose "value" is in the range. Then it
 * gives the fallback. */
double sfit_field_constant(sfit_fields *fields, const char *key, sfit_bounds range,
                           double fallback);

/* Whether any of the layer's constants is such an object. */
bool sfit_has_tensor_constant(const sfit_layer_reader *reader);

/* For a layer whose keys have been read into `layer->neuron`, and which has no tensors yet. */
sfit_read_layer sfit_write_out_snntorch, sfit_write_out_spikingjelly, sfit_write_out_li_box;

#endif
