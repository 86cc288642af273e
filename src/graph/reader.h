/* What the readers of a model file's sections share. */
#ifndef SFIT_GRAPH_READER_H
#define SFIT_GRAPH_READER_H

#include "graph/fields.h"
#include "graph/graph.h"

#define SFIT_MAX_LAYERS 4096
#define SFIT_MAX_NAME_BYTES 200
#define SFIT_MAX_TENSOR_ELEMENTS (UINT64_C(1) << 40U)

/* Reads and checks a whole model. `hooks` is not NULL. */
sfit_status sfit_model_from_json(json_t *root, const sfit_hooks *hooks, sfit_model **model,
                                 sfit_error *error);

/* The sections, in the order in which they are read. `section` is NULL for an absent one. */
sfit_status sfit_read_input(sfit_model *model, json_t *section, sfit_error *error);
sfit_status sfit_read_layers(sfit_model *model, json_t *section, sfit_error *error);
sfit_status sfit_read_loss(sfit_model *model, json_t *section, sfit_error *error);
sfit_status sfit_read_outputs(sfit_model *model, json_t *section, sfit_error *error);
sfit_status sfit_read_optimizer(sfit_model *model, json_t *section, sfit_error *error);
sfit_status sfit_read_schedule(sfit_model *model, json_t *section, sfit_error *error);
sfit_status sfit_read_augmentation(sfit_model *model, json_t *section, sfit_error *error);

/* By sfit_over_time, and then NULL. */
extern const char *const sfit_over_time_names[];

/* Its "name", or else its index. The layers before it have theirs. */
sfit_status sfit_read_layer_name(sfit_model *model, size_t index, json_t *object,
                                 sfit_error *error);
/* `source` is the name or the index of a layer before `reader`, or "input". */
sfit_status sfit_find_source(const sfit_model *model, int32_t reader, const json_t *source,
                             int32_t *index, sfit_error *error);
/* Once the outputs are known: refuses a layer that leads to none of them. */
sfit_status sfit_check_layers_are_read(sfit_model *model, json_t *layers, sfit_error *error);

/* A layer being read. Its name, type, kind and inputs are known, and its output starts as `input`.
 * Its type's reader takes the arguments, finishes `fields`, and adds the layer's tensors. */
typedef struct sfit_layer_reader {
    sfit_model *model;
    sfit_layer *layer;
    sfit_fields fields;
    sfit_frame input; /* the first */
    sfit_error *error;
} sfit_layer_reader;

typedef sfit_status sfit_read_layer(sfit_layer_reader *reader);

typedef struct sfit_layer_type {
    const char *name;
    sfit_read_layer *read;
    sfit_layer_kind kind;
    bool joins; /* reads two layers or more */
} sfit_layer_type;

/* Reads the key "type". Returns NULL, with the failure in `fields`, if it is unknown. */
const sfit_layer_type *sfit_read_layer_type(sfit_fields *fields);

/* weighted_layers.c */
sfit_read_layer sfit_read_conv, sfit_read_transposed, sfit_read_linear, sfit_read_batch_norm;
sfit_read_layer sfit_read_conv1d;
/* plain_layers.c */
sfit_read_layer sfit_read_max_pool1d, sfit_read_avg_pool1d;
sfit_read_layer sfit_read_max_pool, sfit_read_avg_pool, sfit_read_global_pool;
sfit_read_layer sfit_read_flatten, sfit_read_unflatten, sfit_read_upsample, sfit_read_pad;
sfit_read_layer sfit_read_dropout, sfit_read_add;
sfit_read_layer sfit_read_relu, sfit_read_leaky_relu, sfit_read_sigmoid;
/* axis_layers.c */
sfit_read_layer sfit_read_slice, sfit_read_concat, sfit_read_permute, sfit_read_reduce;
sfit_read_layer sfit_read_matmul;
/* frame_layers.c */
sfit_read_layer sfit_read_group_norm, sfit_read_layer_norm, sfit_read_mix;
sfit_read_layer sfit_read_adaptive_avg_pool, sfit_read_adaptive_max_pool;
sfit_read_layer sfit_read_adaptive_avg_pool1d, sfit_read_adaptive_max_pool1d;
/* neurons.c */
sfit_read_layer sfit_read_leaky, sfit_read_synaptic, sfit_read_if, sfit_read_lif, sfit_read_plif;
sfit_read_layer sfit_read_li_box;
/* equation_layers.c */
sfit_read_layer sfit_read_written;
/* recurrence.c: the same, with its "recurrent" maps */
sfit_read_layer sfit_read_neuron;

/* Once all layers are read: refuses a parameter that has the name of a later layer's tensor. */
sfit_status sfit_check_tensor_names(const sfit_model *model, sfit_error *error);

/* ---- tensors.c ----------------------------------------------------------------------------- */

sfit_status sfit_add_tensor(sfit_layer_reader *reader, sfit_tensor_role role, sfit_shape shape,
                            float centre, float spread);
/* Gives a layer that has just been read `owner`'s tensors in place of its own. */
sfit_status sfit_share_tensors(sfit_model *model, sfit_layer *layer, const sfit_layer *owner,
                               sfit_error *error);
/* A neuron's learned parameter. */
sfit_status sfit_add_scalar(sfit_layer_reader *reader, sfit_learned which, const char *name,
                            float value);

/* ---- shapes.c ------------------------------------------------------------------------------ */

/* The pixels from a filter's first tap through its last. */
static inline int64_t sfit_reach(int32_t size, int32_t gap) {
    return size + (int64_t)(size - 1) * gap;
}

/* Or, if `fields.one_axis` is set, a line. */
sfit_status sfit_require_image(const sfit_layer_reader *reader);
/* `extents` are a height and a width; if one is below 1, the message blames `key`. */
sfit_status sfit_set_output(sfit_layer_reader *reader, int32_t channels, const int64_t extents[2],
                            const char *key);
/* `shape` must have as many elements as the input. */
sfit_status sfit_set_reshaped_output(sfit_layer_reader *reader, sfit_shape shape);
/* That they have one shape, but for the extent along `free_axis`, which may be -1 for none. */
sfit_status sfit_check_inputs_agree(const sfit_layer_reader *reader, int32_t free_axis);
/* Sets the output to `channels` at each place where the window fits. */
sfit_status sfit_slide(sfit_layer_reader *reader, const sfit_window *window, const int32_t gaps[2],
                       int32_t channels);

/* Reads the key "shape". */
sfit_shape sfit_read_shape(sfit_fields *fields);
/* The frame of a shape of rank 1 to 3, if it is not too large. */
sfit_status sfit_frame_of_shape(sfit_shape shape, sfit_frame *frame, sfit_error *error);

/* Checks that a frame of this size can be described, and makes it. */
sfit_status sfit_frame_make(int64_t channels, int64_t height, int64_t width, sfit_frame *frame,
                            sfit_error *error);

typedef struct sfit_frame_text {
    char text[48];
} sfit_frame_text;

/* Such as "[64, 28, 28]". */
sfit_frame_text sfit_frame_format(sfit_frame frame);

#endif
