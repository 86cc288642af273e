/* The layer types. A new one is a reader and a row in this table. */
#include "graph/reader.h"

static const sfit_layer_type layer_types[] = {
    {"conv2d", sfit_read_conv, SFIT_LAYER_CONV, false},
    {"conv_transpose2d", sfit_read_transposed, SFIT_LAYER_TRANSPOSED, false},
    {"linear", sfit_read_linear, SFIT_LAYER_LINEAR, false},
    {"batch_norm", sfit_read_batch_norm, SFIT_LAYER_NORM, false},
    {"group_norm", sfit_read_group_norm, SFIT_LAYER_FRAME_NORM, false},
    {"layer_norm", sfit_read_layer_norm, SFIT_LAYER_FRAME_NORM, false},
    {"mix_steps", sfit_read_mix, SFIT_LAYER_MIX, false},
    {"max_pool2d", sfit_read_max_pool, SFIT_LAYER_POOL, false},
    {"avg_pool2d", sfit_read_avg_pool, SFIT_LAYER_POOL, false},
    {"global_avg_pool", sfit_read_global_pool, SFIT_LAYER_POOL, false},
    {"conv1d", sfit_read_conv1d, SFIT_LAYER_CONV, false},
    {"max_pool1d", sfit_read_max_pool1d, SFIT_LAYER_POOL, false},
    {"avg_pool1d", sfit_read_avg_pool1d, SFIT_LAYER_POOL, false},
    {"adaptive_avg_pool2d", sfit_read_adaptive_avg_pool, SFIT_LAYER_POOL, false},
    {"adaptive_max_pool2d", sfit_read_adaptive_max_pool, SFIT_LAYER_POOL, false},
    {"adaptive_avg_pool1d", sfit_read_adaptive_avg_pool1d, SFIT_LAYER_POOL, false},
    {"adaptive_max_pool1d", sfit_read_adaptive_max_pool1d, SFIT_LAYER_POOL, false},
    {"flatten", sfit_read_flatten, SFIT_LAYER_RESHAPE, false},
    {"unflatten", sfit_read_unflatten, SFIT_LAYER_RESHAPE, false},
    {"reshape", sfit_read_unflatten, SFIT_LAYER_RESHAPE, false},
    {"dropout", sfit_read_dropout, SFIT_LAYER_DROPOUT, false},
    {"add", sfit_read_add, SFIT_LAYER_ADD, true},
    {"concat", sfit_read_concat, SFIT_LAYER_CONCAT, true},
    {"slice", sfit_read_slice, SFIT_LAYER_PLACE, false},
    {"permute", sfit_read_permute, SFIT_LAYER_PERMUTE, false},
    {"reduce", sfit_read_reduce, SFIT_LAYER_REDUCE, false},
    {"matmul", sfit_read_matmul, SFIT_LAYER_MATMUL, true},
    {"upsample", sfit_read_upsample, SFIT_LAYER_UPSAMPLE, false},
    {"zero_pad2d", sfit_read_pad, SFIT_LAYER_PLACE, false},
    {"relu", sfit_read_relu, SFIT_LAYER_ACTIVATION, false},
    {"leaky_relu", sfit_read_leaky_relu, SFIT_LAYER_ACTIVATION, false},
    {"sigmoid", sfit_read_sigmoid, SFIT_LAYER_ACTIVATION, false},
    {"leaky", sfit_read_leaky, SFIT_LAYER_NEURON, false},
    {"synaptic", sfit_read_synaptic, SFIT_LAYER_NEURON, false},
    {"if", sfit_read_if, SFIT_LAYER_NEURON, false},
    {"lif", sfit_read_lif, SFIT_LAYER_NEURON, false},
    {"plif", sfit_read_plif, SFIT_LAYER_NEURON, false},
    {"li_box", sfit_read_li_box, SFIT_LAYER_NEURON, false},
    {"neuron", sfit_read_neuron, SFIT_LAYER_EQUATIONS, false},
    {"elementwise", sfit_read_written, SFIT_LAYER_EQUATIONS, false},
};

const sfit_layer_type *sfit_read_layer_type(sfit_fields *fields) {
    enum {
        TYPES = sizeof layer_types / sizeof *layer_types
    };
    const char *names[TYPES + 1] = {NULL};
    for (int i = 0; i < TYPES; i++) {
        names[i] = layer_types[i].name;
    }
    sfit_field_require(fields, "type");
    const int index = sfit_field_choice(fields, "type", names);
    return fields->status == SFIT_OK ? &layer_types[index] : NULL;
}
