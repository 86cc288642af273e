/* Matching the keys of a PyTorch state_dict with a model's tensors. */
#ifndef SFIT_TRAIN_STATE_DICT_H
#define SFIT_TRAIN_STATE_DICT_H

#include "graph/graph.h"
#include "weights/weights.h"

/* What a file has for one of the model's tensors. */
typedef struct sfit_match {
    const sfit_weight *weight; /* NULL if it has nothing */
    bool is_misshapen;
} sfit_match;

/* Fills `found`, which starts as zeros and has a place for each of the model's tensors. Fails with
 * a list of the keys that are surplus, at odds with a neuron's settings or, unless the options are
 * `partial`, missing or misshapen. The options must have a `remark`. */
sfit_status sfit_match_state_dict(const sfit_model *model, const sfit_weights *file,
                                  const sfit_load_options *options, sfit_match *found,
                                  sfit_error *error);

#endif
