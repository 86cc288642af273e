/* A model after reading and checking: layers in the file's order, with every shape known. */
#ifndef SFIT_GRAPH_GRAPH_H
#define SFIT_GRAPH_GRAPH_H

#include "base/hooks.h"
#include "kernels/op.h"
#include "spikefit.h"

/* What a layer computes. Several types in a model file may share a kind. */
typedef enum sfit_layer_kind {
    SFIT_LAYER_CONV, /* a linear layer that acts on each position too */
    SFIT_LAYER_LINEAR,
    SFIT_LAYER_NORM,
    SFIT_LAYER_NEURON,
    SFIT_LAYER_EQUATIONS, /* elementwise, or a neuron that is written out */
    SFIT_LAYER_POOL,      /* global pooling too: a window of the whole frame, and a flat result */
    SFIT_LAYER_ADAPTIVE_POOL, /* one whose windows differ in size or spacing */
    SFIT_LAYER_FRAME_NORM,    /* group norm and layer norm */
    SFIT_LAYER_MIX,
    SFIT_LAYER_RESHAPE,
    SFIT_LAYER_DROPOUT,
    SFIT_LAYER_ADD,
    SFIT_LAYER_TRANSPOSED, /* a transposed convolution */
    SFIT_LAYER_CONCAT,
    SFIT_LAYER_PERMUTE,
    SFIT_LAYER_REDUCE,
    SFIT_LAYER_MATMUL,
    SFIT_LAYER_UPSAMPLE,
    SFIT_LAYER_PLACE, /* a slice or a pad */
    SFIT_LAYER_ACTIVATION,
    SFIT_LAYER_KINDS
} sfit_layer_kind;

/* One sample at one step: [channels, height, width]; if `line`, [channels, width], which is tokens
 * or a signal; if `flat`, [channels]. An axis that it lacks has extent 1. It has at most INT32_MAX
 * elements. */
typedef struct sfit_frame {
    int32_t channels, height, width;
    bool flat, line;
} sfit_frame;

static inline int32_t sfit_frame_rank(sfit_frame frame) {
    return 3 - 2 * frame.flat - frame.line;
}

#define SFIT_NETWORK_INPUT (-1)
#define SFIT_NO_TENSOR (-1)
#define SFIT_MAX_LAYER_INPUTS 16

typedef enum sfit_tensor_role {
    SFIT_ROLE_WEIGHT,
    SFIT_ROLE_BIAS,
    SFIT_ROLE_RUNNING_MEAN,
    SFIT_ROLE_RUNNING_VAR,
    SFIT_ROLE_LEARNED, /* a neuron's scalars, of rank 0, in the order of sfit_learned */
    SFIT_ROLE_PARAMETER = SFIT_ROLE_LEARNED + SFIT_LEARNED_KINDS, /* of equations, in their order */
    /* Each recurrent map's weight and then its bias. */
    SFIT_ROLE_FEEDBACK = SFIT_ROLE_PARAMETER + SFIT_FORMULA_PARAMETERS,
    SFIT_ROLES = SFIT_ROLE_FEEDBACK + 2 * SFIT_MOST_FEEDBACKS
} sfit_tensor_role;

#define SFIT_ROLE_BIT(role) (UINT64_C(1) << (unsigned)(role))

static inline int sfit_feedback_role(int32_t map) {
    return SFIT_ROLE_FEEDBACK + 2 * map;
}

static inline bool sfit_is_running_statistic(int role) {
    return role == SFIT_ROLE_RUNNING_MEAN || role == SFIT_ROLE_RUNNING_VAR;
}

/* A named tensor of the weights file. It starts at `centre`, give or take a uniform `spread`. */
typedef struct sfit_model_tensor_spec {
    char *name;
    sfit_shape shape; /* PyTorch's */
    int64_t elements;
    bool trained; /* false for running statistics and in a frozen layer */
    float centre, spread;
    double lr_factor, weight_decay; /* its own, which the optimizer's groups may have changed */
    float *values;                  /* if not NULL, a centre for each element */
} sfit_model_tensor_spec;

/* A recurrent map. */
typedef struct sfit_layer_feedback {
    sfit_feedback_form form;
    int32_t group_channels; /* that one output reads */
    int32_t largest_count;  /* if not 0, what it reads is `unit` times a count up to this */
    float unit;
    bool holds_diagonal; /* those weights get no gradient */
} sfit_layer_feedback;

typedef struct sfit_layer {
    char *name;
    const char *type; /* as in a model file */
    sfit_layer_kind kind;
    int32_t input_count;
    int32_t inputs[SFIT_MAX_LAYER_INPUTS]; /* earlier layers, or SFIT_NETWORK_INPUT */
    sfit_frame output;
    int32_t tensors[SFIT_ROLES]; /* indices into the model's, or SFIT_NO_TENSOR */
    bool frozen;
    /* A bit for each role whose tensor is an earlier layer's, and for each that is never learned.
     */
    uint64_t borrowed, buffers;
    bool spikes; /* a neuron that fires; the output of one that does not is its membrane */
    const struct sfit_equations *equations; /* NULL unless it is written as equations, and then: */
    struct {
        const char *prefix; /* of its tensors' names */
        int32_t states;
        bool has_membrane, membrane_apart; /* the second: it is not the output */
        bool by_step;                      /* a parameter has a value for each step */
    } written;
    int32_t feedbacks;
    sfit_layer_feedback feedback[SFIT_MOST_FEEDBACKS];
    union {
        /* The groups show in the weight's shape. A transposed one has the window of the
         * convolution that takes its output's shape to its input's. */
        struct {
            sfit_window window;
            int32_t gaps[2]; /* dilation less 1 */
        } conv;
        int32_t origin[3];   /* of a slice or a pad: where the input begins in the output */
        int32_t concat_axis; /* like that, 0 to 2: channels, height or width, whatever the rank */
        struct {
            sfit_permutation forward, backward;
        } permute;
        struct {
            sfit_reduction how;
            sfit_frame kept; /* the output with all of the input's axes */
        } reduce;
        sfit_multiplication matmul;
        sfit_resampling upsample;
        struct {
            sfit_activation type;
            float negative_slope;
        } activation;
        struct {
            double eps, momentum;
            bool per_step;
            bool running; /* it normalises by its running statistics in training too */
            bool once;    /* an input that is the same at every step counts as one step */
        } norm;
        sfit_neuron neuron;
        struct {
            sfit_pooling pooling;
            sfit_window window;
        } pool;
        struct {
            float p;
            bool per_step;
            sfit_dropped over;
        } dropout;
        sfit_norm_sets frame_norm;
        sfit_mixing mix;
    };
} sfit_layer;

/* The modes of F.interpolate. */
typedef enum sfit_resize_mode {
    SFIT_RESAMPLE_NEVER,
    SFIT_RESAMPLE_BILINEAR,
    SFIT_RESAMPLE_NEAREST,
    SFIT_RESAMPLE_AREA
} sfit_resize_mode;

typedef struct sfit_input_spec {
    sfit_frame frame;
    sfit_encoding encoding;
    float scale;             /* integer arrays are multiplied by it */
    float *mean, *std;       /* one for each channel, for images; both NULL if neither is given */
    bool normalizes_arrays;  /* the mean and std apply to arrays too */
    sfit_resize_mode resize; /* of arrays that have another height or width */
    sfit_storage storage;    /* of a batch: fp32 or, for a sequence, counts or bits of `scale` */
} sfit_input_spec;

static inline const char *sfit_input_dtype(sfit_storage storage) {
    if (storage == SFIT_F32) {
        return "float32";
    }
    return storage == SFIT_BITS ? "bits" : "uint8";
}

typedef struct sfit_loss_spec {
    sfit_loss_type type;
    bool targets_input; /* the output then has the input's shape; a sequence needs EACH */
    bool on_membrane;   /* the last layer is then a neuron */
    sfit_over_time over_time;
    float label_smoothing;
    sfit_loss_variant variant;
    bool needs_labels;   /* one for each sample; dense targets and masks will not do */
    bool counts_samples; /* as snnTorch: divides by the samples, not by their classes' weights */
} sfit_loss_spec;

/* What a caller's own loss can read. */
typedef struct sfit_output_spec {
    int32_t layer;
    bool membrane;            /* the layer is then a neuron */
    sfit_over_time over_time; /* never MAX */
} sfit_output_spec;

/* Of training samples, in this order. All zeros: none. */
typedef struct sfit_augmentation {
    double crop_scale[2], crop_ratio[2]; /* torchvision's RandomResizedCrop; crop_scale[1] 0: off */
    double flip;                         /* the probability of a left-right flip */
    int32_t
        shift; /* the most pixels, either way on both axes; what enters is 0 before normalising */
} sfit_augmentation;

typedef enum sfit_decay {
    SFIT_DECAY_NONE,
    SFIT_DECAY_COSINE,
    SFIT_DECAY_STEP
} sfit_decay;

/* See sfit_model_learning_rate. */
typedef struct sfit_rate_schedule {
    sfit_decay decay;
    bool in_epochs; /* the unit of the next three; otherwise steps */
    double warmup, length, step_size;
    double min_lr, gamma;
} sfit_rate_schedule;

#define SFIT_MAX_TIMESTEPS 100000000

/* There is at least one layer and one output. Every layer is read by a later one or is an output.
 */
struct sfit_model {
    sfit_hooks hooks;
    char *json;
    int64_t timesteps;
    sfit_input_spec input;
    sfit_layer *layers;
    size_t layer_count;
    sfit_model_tensor_spec *tensors;
    size_t tensor_count;
    sfit_output_spec *outputs;
    size_t output_count;
    sfit_loss_spec loss;
    float *class_weights; /* NULL, or one for each class */
    int32_t *mask_values; /* likewise: what stands for it in a stored mask */
    sfit_penalty penalty;
    bool *penalized; /* NULL, or for each layer: whether `penalty` is on its firing rate */
    sfit_optimizer optimizer;
    sfit_rate_schedule schedule;
    sfit_augmentation augmentation;
    int64_t accumulate; /* batches to an update; at least 1 */
    int64_t truncate;   /* steps in a window of truncated BPTT; 0 for full BPTT */
};

/* Whether dense targets may differ from step to step. Room for them is planned before any data is
 * seen, which a classifier of still images should not pay for. */
static inline bool sfit_takes_step_targets(const sfit_model *model) {
    return model->loss.over_time == SFIT_OVER_EACH && !model->loss.targets_input &&
           !model->loss.needs_labels &&
           (model->loss.type == SFIT_MSE || model->input.encoding == SFIT_ENCODING_SEQUENCE);
}

static inline int32_t sfit_class_count(const sfit_model *model) {
    return model->layers[model->layer_count - 1].output.channels /
           (int32_t)sfit_max(model->loss.variant.population, 1);
}

static inline bool sfit_is_ignored(const sfit_model *model, int32_t label) {
    return model->loss.variant.ignores && label == model->loss.variant.ignore_index;
}

/* A stored mask's pixel is a number below this, or this plus a colour. Grey is its level. */
#define SFIT_MASK_COLOUR (1 << 24)

static inline int32_t sfit_mask_colour(int32_t red, int32_t green, int32_t blue) {
    return red == green && red == blue ? red : SFIT_MASK_COLOUR + (red * 256 + green) * 256 + blue;
}

/* Whether the loss can be against a class for each pixel of the output. */
static inline bool sfit_takes_masks(const sfit_model *model) {
    return model->loss.type == SFIT_CROSS_ENTROPY && !model->loss.targets_input &&
           !model->layers[model->layer_count - 1].output.flat;
}

static inline sfit_frame sfit_frame_of(const sfit_model *model, int32_t layer) {
    return layer == SFIT_NETWORK_INPUT ? model->input.frame : model->layers[layer].output;
}

static inline sfit_frame sfit_flattened(sfit_frame frame) {
    const sfit_frame flat = {frame.channels * frame.height * frame.width, 1, 1, true, false};
    return flat;
}

static inline bool sfit_extents_equal(sfit_frame a, sfit_frame b) {
    return a.channels == b.channels && a.height == b.height && a.width == b.width;
}

static inline bool sfit_frames_equal(sfit_frame a, sfit_frame b) {
    return sfit_extents_equal(a, b) && sfit_frame_rank(a) == sfit_frame_rank(b);
}

static inline bool sfit_layer_is_weighted(const sfit_layer *layer) {
    return layer->kind == SFIT_LAYER_CONV || layer->kind == SFIT_LAYER_TRANSPOSED ||
           layer->kind == SFIT_LAYER_LINEAR;
}

static inline bool sfit_is_feedback_weight(const sfit_layer *layer, int32_t tensor) {
    bool is = false;
    for (int32_t map = 0; map < layer->feedbacks; map++) {
        is |= layer->tensors[sfit_feedback_role(map)] == tensor;
    }
    return is;
}

/* The roles from this one on are empty. */
static inline int sfit_layer_roles(const sfit_layer *layer) {
    return layer->equations ? SFIT_ROLES : SFIT_ROLE_PARAMETER;
}

static inline bool sfit_layer_has_parameters(const sfit_layer *layer) {
    bool any = false;
    for (int role = 0; role < sfit_layer_roles(layer); role++) {
        any |= layer->tensors[role] != SFIT_NO_TENSOR && !(layer->buffers & SFIT_ROLE_BIT(role));
    }
    return any;
}

static inline bool sfit_layer_has_membrane(const sfit_layer *layer) {
    return layer->kind == SFIT_LAYER_NEURON || layer->written.has_membrane;
}

/* The floats that each of its neurons hands from step to step. */
static inline int32_t sfit_layer_states(const sfit_layer *layer) {
    return layer->kind == SFIT_LAYER_NEURON ? sfit_neuron_states(&layer->neuron)
                                            : layer->written.states;
}

static inline bool sfit_layer_is_trained(const sfit_layer *layer) {
    return layer && !layer->frozen && sfit_layer_has_parameters(layer);
}

static inline int64_t sfit_frame_elements(sfit_frame frame) {
    return (int64_t)frame.channels * frame.height * frame.width;
}

typedef struct sfit_matrix {
    int32_t rows, columns;
} sfit_matrix;

/* One head of a frame, as a matmul layer sees it. */
static inline sfit_matrix sfit_matrix_of(sfit_frame frame, int32_t heads, bool transposed) {
    const int32_t sides[2] = {frame.channels / heads, frame.height * frame.width};
    const sfit_matrix matrix = {sides[transposed], sides[!transposed]};
    return matrix;
}

/* Whether a norm takes its statistics from the batch while the net trains. */
static inline bool sfit_takes_batch_statistics(const sfit_layer *layer) {
    return layer && layer->kind == SFIT_LAYER_NORM && !layer->norm.running;
}

/* What the model's own loss reads. */
static inline sfit_output_spec sfit_loss_output(const sfit_model *model) {
    const sfit_output_spec output = {(int32_t)model->layer_count - 1, model->loss.on_membrane,
                                     SFIT_OVER_EACH};
    return output;
}

/* Whether a layer after `after` has `layer` among its inputs. */
bool sfit_layer_is_read_after(const sfit_model *model, int32_t layer, int32_t after);
/* sfit_model_reach for any outputs. A NULL `read` stands for all of them. */
void sfit_reach_from(const sfit_model *model, const sfit_output_spec *outputs, size_t count,
                     const bool *read, bool *layers, bool *tensors);

sfit_shape sfit_frame_shape(sfit_frame frame);

/* These fail with a message that suggests the nearest name. */
sfit_status sfit_model_find_layer(const sfit_model *model, const char *name, int32_t *index,
                                  sfit_error *error);
sfit_status sfit_model_find_tensor(const sfit_model *model, const char *name, int32_t *index,
                                   sfit_error *error);

#endif
