/* What the readers of a layer's equations and of its parameters share. */
#ifndef SFIT_GRAPH_EQUATION_READER_H
#define SFIT_GRAPH_EQUATION_READER_H

#include "equations/equations.h"
#include "graph/reader.h"

/* Reads an `elementwise` or `neuron` layer's keys, and finishes them. The `extra` names are inputs
 * after the layer's own, with its output's frame. */
sfit_status sfit_read_equations(sfit_layer_reader *reader, const char *const *extra,
                                int32_t extra_count);

/* ---- equation_parameters.c ----------------------------------------------------------------- */

typedef struct sfit_parameter_reader {
    sfit_layer_reader *reader;
    sfit_draft *draft;
    const char *prefix; /* of the tensors' names */
    int32_t heads;      /* 0 if the layer names none */
} sfit_parameter_reader;

/* Declares the names in "parameters" and adds their tensors. The output's frame is known. */
sfit_status sfit_read_parameters(const sfit_parameter_reader *self, json_t *section);
/* For the model's newest tensor, which the layer has in `role`. If an earlier layer's equations
 * have one of that name, it gives way to that. */
sfit_status sfit_share_if_named_alike(sfit_layer_reader *reader, int role);

#endif
