#include "weights_cost.h"

#include "spikefit.h"

#include <stdlib.h>

#define RESERVED_BYTES (UINT64_C(2) << 20)

typedef struct meter {
    uint64_t bytes, most;
} meter;

static void *allocate(void *context, size_t bytes) {
    meter *self = context;
    void *memory = malloc(bytes);
    self->bytes += memory ? bytes : 0;
    self->most = self->bytes > self->most ? self->bytes : self->most;
    return memory;
}

static void release(void *context, void *memory, size_t bytes) {
    ((meter *)context)->bytes -= bytes;
    free(memory);
}

/* The hooks see the list of tensors and a pickle's objects, but not a safetensors header's JSON. */
uint64_t sfit_weights_cost(const char *path) {
    meter used = {0};
    const sfit_hooks hooks = {sizeof hooks, allocate, release, NULL, &used};
    const sfit_model_options options = {.struct_size = sizeof options, .hooks = &hooks};
    sfit_model *model = NULL;
    (void)sfit_model_of_weights(path, &options, &model, NULL);
    sfit_model_destroy(model);
    return sfit_header_bytes(path) + (used.most > RESERVED_BYTES ? used.most - RESERVED_BYTES : 0);
}
