/* The list of tensors, to which the reader of each format adds. */
#include "weights/weights.h"

#include "base/error.h"
#include "base/hooks.h"
#include "data/names.h"

#include <string.h>

#define COMPILED_SEGMENT "_orig_mod." /* torch.compile's, wherever it was applied */

static void drop_compiled_segments(char *name) {
    for (char *at = name; (at = strstr(at, COMPILED_SEGMENT)) != NULL;) {
        if (at == name || at[-1] == '.') {
            const char *rest = at + strlen(COMPILED_SEGMENT);
            memmove(at, rest, strlen(rest) + 1);
        } else {
            at++;
        }
    }
}

sfit_status sfit_weights_add(sfit_weights *weights, sfit_weight weight, sfit_error *error) {
    if (weights->count == SFIT_WEIGHTS_MAX_TENSORS) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "it has more than %d tensors; save the state_dict alone",
                         SFIT_WEIGHTS_MAX_TENSORS);
    }
    sfit_weight *tensors = sfit_make_room(weights->hooks, weights->tensors, &weights->capacity,
                                          weights->count + 1, sizeof *tensors);
    weights->tensors = tensors ? tensors : weights->tensors;
    char *name = tensors ? sfit_text(weights->hooks, "%s", weight.stored.name) : NULL;
    if (!name) {
        return SFIT_FAIL_MEMORY(error);
    }
    drop_compiled_segments(name);
    weight.stored.name = name;
    tensors[weights->count++] = weight;
    return SFIT_OK;
}
