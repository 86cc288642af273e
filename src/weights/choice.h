/* Finding a model's state_dict in a file that holds more: under a key such as "state_dict", behind
 * a wrapper's "module.", or beside an optimizer and an average of the weights. All of these are a
 * prefix of the tensors' names, so the prefix is taken under which most of the model is found. */
#ifndef SFIT_WEIGHTS_CHOICE_H
#define SFIT_WEIGHTS_CHOICE_H

#include "graph/graph.h"
#include "weights/weights.h"

typedef struct sfit_tensor_choice {
    /* For each of the file's tensors: its name without the prefix, or NULL if it is left out. The
     * caller releases the array. */
    const char **names;
    char prefix[256]; /* for messages, without its last dot; "." if there is none */
} sfit_tensor_choice;

/* `key` may be NULL, and is as in sfit_load_options. Two prefixes that fit about as well are
 * refused, with the reason alone as the message. */
sfit_status sfit_weights_choose(const sfit_weights *weights, const sfit_model *model,
                                const char *key, sfit_tensor_choice *choice, sfit_error *error);

/* A scalar may be stored as a list of one. */
bool sfit_weight_fits(const sfit_weight *weight, const sfit_model_tensor_spec *tensor);

#endif
