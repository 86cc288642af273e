/* spikefit: train spiking networks inside a memory budget, with exact BPTT gradients.
 *
 *     model --plan--> plan --allocate--> net <--batches-- loader <-- dataset
 *
 * Conventions
 * - A call that can fail returns a status and, if `error` is not NULL, writes a message there.
 *   The library never prints or exits.
 * - A struct that begins with `struct_size` may grow. Start from SFIT_INIT(type): every zero
 *   field means its default.
 * - Arrays are fp32 in PyTorch's layout, and borrowed for the call only.
 * - A handle must outlive the handles made from it. Strings belong to the handle they came from.
 * - One thread uses a net or a loader at a time. Every *_destroy accepts NULL.
 */
#ifndef SPIKEFIT_H
#define SPIKEFIT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define SFIT_API __attribute__((visibility("default")))
#else
#define SFIT_API
#endif

/* `sfit_plan_options options = SFIT_INIT(sfit_plan_options);` */
#ifdef __cplusplus
#define SFIT_INIT(type)                                                                            \
    [] {                                                                                           \
        type value{};                                                                              \
        value.struct_size = sizeof value;                                                          \
        return value;                                                                              \
    }()
#else
#define SFIT_INIT(type)                                                                            \
    { .struct_size = sizeof(type) }
#endif

/* ---- Errors and sizes ---------------------------------------------------------------------- */

typedef enum sfit_status {
    SFIT_OK = 0,
    SFIT_INVALID,      /* a bad argument, model, weights file or data set */
    SFIT_UNSUPPORTED,  /* valid, but not with this build, version or device */
    SFIT_DOES_NOT_FIT, /* no plan fits the budget, or the device has less free than planned */
    SFIT_NO_MEMORY,
    SFIT_IO,
    SFIT_DEVICE,       /* a device or one of its libraries failed */
    SFIT_INTERNAL,     /* a bug in spikefit, such as a plan that fails its check */
    SFIT_RANK_LOST,    /* another rank died, stalled or failed */
    SFIT_RANKS_DIFFER, /* ranks disagree about what they must share */
    SFIT_CANCELLED,    /* by sfit_net_cancel */
    SFIT_STALE         /* a backward pass whose forward pass the net no longer holds */
} sfit_status;

typedef struct sfit_error {
    char message[1024]; /* the cause and, where there is one, the fix */
} sfit_error;

SFIT_API const char *sfit_version(void);

/* Reads `3GiB`, `3G`, `3 gb`, `31.74GiB` or `500MiB`. Every unit is a power of 1024. */
SFIT_API sfit_status sfit_size_parse(const char *text, uint64_t *bytes, sfit_error *error);

typedef struct sfit_size_text {
    char text[24];
} sfit_size_text;

/* Rounds up, so the text, read back as a budget, is never less than `bytes`. */
SFIT_API sfit_size_text sfit_size_format(uint64_t bytes);

/* How far a mistyped name is from a known one, from 0 for the same letters; SIZE_MAX if it is too
 * far to have meant it. The library's own suggestions are the nearest by this measure. */
SFIT_API size_t sfit_name_distance(const char *typed, const char *known);

/* ---- Hooks --------------------------------------------------------------------------------- */

typedef enum sfit_log_level {
    SFIT_LOG_INFO,   /* a plan was chosen, a file written, and the like */
    SFIT_LOG_WARNING /* something went wrong and was got round */
} sfit_log_level;

/* Takes a line for the user about something that is no failure. It must not call the library. */
typedef void (*sfit_remark_callback)(void *context, sfit_log_level level, const char *line);

/* A model, a world or a checkpoint is given these, and copies them; all that is made from it uses
 * them too. Any thread may call them, and they must not call the library. */
typedef struct sfit_hooks {
    size_t struct_size;
    /* Both or neither. They serve the library's own host memory, but not the arena, nor what the
     * libraries beneath it take. `allocate` aligns as malloc does, and may return NULL. */
    void *(*allocate)(void *context, size_t bytes);
    void (*release)(void *context, void *memory, size_t bytes);
    void (*log)(void *context, sfit_log_level level, const char *line); /* may be NULL */
    void *context;
} sfit_hooks;

/* ---- Models -------------------------------------------------------------------------------- */

typedef struct sfit_model sfit_model;

#define SFIT_MAX_RANK 4

typedef struct sfit_shape {
    int32_t rank;
    int64_t dims[SFIT_MAX_RANK];
} sfit_shape;

typedef enum sfit_encoding {
    SFIT_ENCODING_DIRECT,   /* one frame, shown at every step */
    SFIT_ENCODING_SEQUENCE, /* the data has a time axis */
    SFIT_ENCODING_RATE      /* one frame, whose values are each step's probabilities of a spike */
} sfit_encoding;

typedef struct sfit_model_options {
    size_t struct_size;
    /* NULL, or a NULL-terminated list such as {"optimizer.lr=1e-4", NULL}. */
    const char *const *overrides;
    const sfit_hooks *hooks; /* may be NULL */
} sfit_model_options;

/* `options` may be NULL. */
SFIT_API sfit_status sfit_model_load(const char *path, const sfit_model_options *options,
                                     sfit_model **model, sfit_error *error);
SFIT_API sfit_status sfit_model_parse(const char *json, size_t length,
                                      const sfit_model_options *options, sfit_model **model,
                                      sfit_error *error);
SFIT_API void sfit_model_destroy(sfit_model *model);

/* Builds a model by calls, with the keys of a model file. A mistake is kept for
 * sfit_builder_finish to report. */
typedef struct sfit_builder sfit_builder;

/* `hooks` may be NULL. */
SFIT_API sfit_status sfit_builder_create(const sfit_hooks *hooks, sfit_builder **builder,
                                         sfit_error *error);
SFIT_API void sfit_builder_destroy(sfit_builder *builder);
/* Adds a layer, which the keys that follow belong to. `name` may be NULL. */
SFIT_API void sfit_builder_layer(sfit_builder *builder, const char *type, const char *name);
/* The keys that follow belong to the model itself, as they do at the start. */
SFIT_API void sfit_builder_top(sfit_builder *builder);
/* A key may have dots: "input.shape", "surrogate.alpha". A NULL text is JSON's null. */
SFIT_API void sfit_builder_number(sfit_builder *builder, const char *key, double value);
SFIT_API void sfit_builder_numbers(sfit_builder *builder, const char *key, const double *values,
                                   size_t count);
SFIT_API void sfit_builder_flag(sfit_builder *builder, const char *key, bool value);
SFIT_API void sfit_builder_text(sfit_builder *builder, const char *key, const char *value);
SFIT_API void sfit_builder_texts(sfit_builder *builder, const char *key, const char *const *values,
                                 size_t count);
/* The model does not need the builder, which may go on to make another. */
SFIT_API sfit_status sfit_builder_finish(const sfit_builder *builder, sfit_model **model,
                                         sfit_error *error);

typedef struct sfit_model_info {
    size_t struct_size;
    int64_t timesteps;
    sfit_encoding encoding;
    sfit_shape input, output; /* of one sample at one step */
    size_t layers, tensors;
    int64_t parameters; /* trained elements */
    const char *json;   /* the model file with the overrides applied */
    int64_t accumulate; /* batches to an update; at least 1 */
    bool targets_input; /* the loss is against the input, so data needs no labels or targets */
    int64_t truncate;   /* steps in a window of truncated BPTT; 0 for full BPTT */
    int64_t frozen_parameters;
    size_t outputs;  /* of sfit_net_forward; at least 1 */
    int64_t classes; /* that the loss tells apart: the output's channels, or their populations */
    const char *input_dtype; /* "float32", "uint8" or "bits": see sfit_batch.narrow_inputs */
} sfit_model_info;

typedef struct sfit_layer_info {
    size_t struct_size;
    const char *name, *type;
    sfit_shape output;
    int64_t parameters;
    bool spikes, trained; /* whether it has a firing rate, and a gradient */
    int64_t frozen_parameters;
} sfit_layer_info;

typedef struct sfit_tensor_info {
    size_t struct_size;
    const char *name; /* such as "conv1.weight" */
    sfit_shape shape;
    bool trained; /* false for running statistics and in a frozen layer */
} sfit_tensor_info;

/* One of the model's "outputs". A model without that key has one: what its loss reads. */
typedef struct sfit_output_info {
    size_t struct_size;
    size_t layer;     /* for sfit_model_layer */
    sfit_shape shape; /* of one sample at one step */
    bool membrane;    /* a neuron's potential before its reset, in place of its spikes */
    bool each_step;   /* the array is [samples, timesteps, ...shape], and not [samples, ...shape] */
} sfit_output_info;

SFIT_API void sfit_model_describe(const sfit_model *model, sfit_model_info *info);
/* These return false past the last index. */
SFIT_API bool sfit_model_layer(const sfit_model *model, size_t index, sfit_layer_info *info);
SFIT_API bool sfit_model_tensor(const sfit_model *model, size_t index, sfit_tensor_info *info);
SFIT_API bool sfit_model_output(const sfit_model *model, size_t index, sfit_output_info *info);

/* Finds the trained tensors that a loss depends on; PyTorch gives the others no gradient. `outputs`
 * says for each output whether the loss reads it, and `layers` for each layer whether it reads the
 * firing rate. On return `layers` and `tensors` mark all that the loss depends on. */
SFIT_API void sfit_model_reach(const sfit_model *model, const bool *outputs, bool *layers,
                               bool *tensors);

/* Warns of each setting that has no effect in this model. `timesteps` is 0 for the model's. */
SFIT_API sfit_status sfit_model_audit(const sfit_model *model, int64_t timesteps,
                                      sfit_remark_callback remark, void *context,
                                      sfit_error *error);

/* The model that sfit_net_save recorded in a weights file, with the timesteps that it ran for.
 * `*model` is NULL, and that is no error, if the file records none. `options` may be NULL. */
SFIT_API sfit_status sfit_model_of_weights(const char *path, const sfit_model_options *options,
                                           sfit_model **model, sfit_error *error);
/* Warns of each key in which `model`, run for `timesteps` (0 for its own), computes something else
 * than `earlier`. What only steers training, such as the optimizer, is left out. */
SFIT_API sfit_status sfit_model_compare(const sfit_model *earlier, const sfit_model *model,
                                        int64_t timesteps, sfit_remark_callback remark,
                                        void *context, sfit_error *error);

/* What the model's schedule gives after `step` updates, in a run of `total_steps`. */
SFIT_API double sfit_model_learning_rate(const sfit_model *model, int64_t step, int64_t epoch_steps,
                                         int64_t total_steps);

/* ---- Devices ------------------------------------------------------------------------------- */

typedef enum sfit_device {
    SFIT_DEVICE_CPU,
    SFIT_DEVICE_CUDA
} sfit_device;

typedef enum sfit_precision {
    SFIT_PRECISION_FP32,
    SFIT_PRECISION_BF16,
    SFIT_PRECISION_FP16
} sfit_precision;

typedef struct sfit_device_info {
    size_t struct_size;
    bool built;   /* this build has the back end */
    bool present; /* the machine has such a device, whether or not this build can use it */
    bool usable;
    int32_t count; /* usable cores, or visible GPUs */
    uint64_t total_bytes;
    uint64_t available_bytes; /* the most that a budget could be now; cgroup limits included */
    char name[128];
    char details[512]; /* instruction set or compute capability, and library versions */
    char problem[512]; /* when not usable: what is missing, and the remedy */
    int32_t threads;   /* a CPU's default: OMP_NUM_THREADS, or one for each physical core */
} sfit_device_info;

SFIT_API void sfit_device_describe(sfit_device device, sfit_device_info *info);

typedef struct sfit_card_info {
    size_t struct_size;
    const char *name; /* such as "v100-32gb" */
    uint64_t bytes;   /* usable memory */
    bool has_bf16;
} sfit_card_info;

/* The GPUs that the planner has figures for. Returns false past the last index. */
SFIT_API bool sfit_card(size_t index, sfit_card_info *info);

/* ---- Worlds: the ranks that train one model together --------------------------------------- */

/* Wherever a world is taken, NULL is a world of one. */
typedef struct sfit_world sfit_world;

/* Called once, on any thread, when the world breaks; it must not call the library. MPI cannot
 * recover, and the rank's own thread may be the one that hangs, so this is the place to end the
 * process. `found_here` is false on the ranks that were only told. */
typedef void (*sfit_lost_callback)(void *context, sfit_status status, const char *message,
                                   bool found_here);

typedef struct sfit_world_options {
    size_t struct_size;
    int32_t ranks;              /* a world of another size is refused; default: any */
    double timeout_seconds;     /* for a rank that is absent, silent or hung; default 60 */
    sfit_lost_callback on_lost; /* may be NULL */
    void *context;
    /* NULL, or the address of the MPI_Comm whose ranks join, in place of MPI_COMM_WORLD. The
     * library talks on a duplicate. */
    const void *mpi_communicator;
    const sfit_hooks *hooks; /* may be NULL */
} sfit_world_options;

/* Joins the ranks that mpirun or srun started, or those of an MPI that the caller has initialised
 * with MPI_THREAD_MULTIPLE. A process on its own gets NULL, and MPI is not started. `options` may
 * be NULL. After SFIT_RANK_LOST, here or from any later call, MPI must not be used again. */
SFIT_API sfit_status sfit_world_join(const sfit_world_options *options, sfit_world **world,
                                     sfit_error *error);
/* Waits for the other ranks, frees the world, and finalizes MPI if joining initialised it.
 * `status` and `error` say how this rank's work ended, and the result is as sfit_world_settle's.
 * A rank may leave alone: that breaks the world as soon as another needs it. */
SFIT_API sfit_status sfit_world_leave(sfit_world *world, sfit_status status, sfit_error *error);

typedef struct sfit_world_info {
    size_t struct_size;
    int32_t rank, size;
    int32_t local_rank, local_size; /* among the ranks on this machine */
    double timeout_seconds;
    bool built;        /* this build has MPI */
    bool launched;     /* a launcher started this process */
    char library[128]; /* MPI's name and version, or the remedy if it is not built in */
} sfit_world_info;

SFIT_API void sfit_world_describe(const sfit_world *world, sfit_world_info *info);
/* As sfit_device_describe, which touches the thread's current GPU, but of this rank's own. */
SFIT_API void sfit_world_describe_device(const sfit_world *world, sfit_device device,
                                         sfit_device_info *info);

/* Moves exchanges along and fails if the world is broken; cheap. A rank that computes or reads is
 * seen to be alive without it. One that sleeps for a whole time-out must call it meanwhile. */
SFIT_API sfit_status sfit_world_progress(sfit_world *world, sfit_error *error);

/* Call it with true before file I/O that may block for longer than the time-out, and with false
 * after it. In between, the rank is not taken to hang. Calls may nest. */
SFIT_API void sfit_world_await_files(sfit_world *world, bool waiting);

/* Fails on every rank, with SFIT_RANKS_DIFFER, unless all give the same bytes. The message names
 * `what` and a rank that differs. */
SFIT_API sfit_status sfit_world_agree(sfit_world *world, const void *data, size_t bytes,
                                      const char *what, sfit_error *error);
/* `all` gets `bytes` from each rank, in rank order. */
SFIT_API sfit_status sfit_world_gather(sfit_world *world, const void *mine, size_t bytes, void *all,
                                       const char *what, sfit_error *error);
/* Makes one rank's outcome everyone's: if `status` is a failure on any rank, every rank returns
 * that of the lowest, with its message. */
SFIT_API sfit_status sfit_world_settle(sfit_world *world, sfit_status status, const char *what,
                                       sfit_error *error);

/* ---- Plans --------------------------------------------------------------------------------- */

typedef struct sfit_plan sfit_plan;

#define SFIT_BUDGET_NONE UINT64_C(0) /* the fastest plan, whatever it takes */
#define SFIT_BUDGET_MIN UINT64_C(1)  /* the smallest plan of at most 8 forward passes */

/* What the ranks share out between them, as in ZeRO. Each stage includes those before it. */
typedef enum sfit_zero {
    SFIT_ZERO_AUTO, /* the fastest stage that fits */
    SFIT_ZERO_0,    /* nothing */
    SFIT_ZERO_1,    /* the optimizer's moments */
    SFIT_ZERO_2,    /* the weights' gradients */
    SFIT_ZERO_3     /* the weights */
} sfit_zero;

/* Whether a GPU's optimizer moments live in pinned host memory. */
typedef enum sfit_offload {
    SFIT_OFFLOAD_AUTO, /* only if nothing else fits */
    SFIT_OFFLOAD_ALWAYS,
    SFIT_OFFLOAD_NEVER
} sfit_offload;

/* How much of a training step the library does. */
typedef enum sfit_step {
    SFIT_STEP_WHOLE, /* all of it, in sfit_net_train */
    /* All but the loss, which the caller computes between sfit_net_forward and sfit_net_backward.
     * The backward pass updates the net's weights. */
    SFIT_STEP_SPLIT,
    /* The same two calls, on tensors in the caller's memory and on one rank. The net holds no
     * weights and has no optimizer: the backward pass hands over the gradients. */
    SFIT_STEP_GRADIENTS
} sfit_step;

typedef struct sfit_plan_options {
    size_t struct_size;
    uint64_t budget;   /* bytes, or one of SFIT_BUDGET_* */
    int64_t batch;     /* default 8 */
    int64_t timesteps; /* default: the model's */
    int32_t threads;   /* default: the CPU's, from sfit_device_describe */
    sfit_device device;
    sfit_precision precision;
    bool allow_tf32;
    const char *card; /* whose speeds to plan with, from sfit_card; default "v100-32gb" */
    /* Host memory that the caller takes beside the net. It is added to `host_peak_bytes` and, on
     * a CPU, held against the budget. */
    uint64_t process_bytes;
    bool inference;           /* no training: no gradients, no optimizer state */
    bool outputs;             /* sfit_result.outputs may be asked for */
    const char *output_layer; /* with both: this layer's output, not what the loss reads */
    int32_t ranks; /* default 1. They share `batch`; `budget` and every size are one rank's */
    sfit_zero zero;
    sfit_offload offload;
    bool own_loss; /* train on the gradient from sfit_net_options.loss; implies `outputs` */
    /* Each sfit_net_evaluate is one timestep, and the neurons keep their state from call to call.
     * Implies `inference` and `outputs`. */
    bool streaming;
    sfit_step step;
    bool input_gradient; /* sfit_backward.input_gradient may be asked for */
    bool firing_rates;   /* likewise sfit_forward.firing_rates, and their gradients be given */
    /* On a GPU, the float arrays of batches, results and passes lie in its memory, and are used
     * where they lie. SFIT_STEP_GRADIENTS implies it, and needs weights aligned to 16 bytes. */
    bool device_arrays;
    /* The caller has a CUDA context anyway, so the budget covers only what the net adds to it. */
    bool shared_context;
    /* Batches bring `masks` in place of labels or targets. A loss's "ignore_index" implies it. */
    bool masks;
    bool activity; /* with `inference`: count spikes and operations, for sfit_figures_layer */
} sfit_plan_options;

/* Needs no device. If nothing fits it still succeeds: the plan is then the smallest one, with
 * `fits` false, and sfit_net_create refuses it. */
SFIT_API sfit_status sfit_plan_create(const sfit_model *model, const sfit_plan_options *options,
                                      sfit_plan **plan, sfit_error *error);
SFIT_API void sfit_plan_destroy(sfit_plan *plan);

typedef enum sfit_memory_kind {
    SFIT_MEMORY_WEIGHTS,
    SFIT_MEMORY_OPTIMIZER,
    SFIT_MEMORY_WEIGHT_GRADIENTS,
    SFIT_MEMORY_SPIKES,      /* bits and small counts */
    SFIT_MEMORY_ACTIVATIONS, /* floating-point values, statistics included */
    SFIT_MEMORY_GRADIENTS,   /* of activations and membranes */
    SFIT_MEMORY_MEMBRANES,   /* checkpoints in time */
    SFIT_MEMORY_SCRATCH,     /* the kernels' and libraries' workspaces */
    SFIT_MEMORY_BATCH,       /* inputs, labels and results */
    SFIT_MEMORY_KINDS
} sfit_memory_kind;

SFIT_API const char *sfit_memory_kind_name(sfit_memory_kind kind);
/* Bytes of this kind that are alive at the plan's peak. The kinds add up to `live_bytes`. */
SFIT_API uint64_t sfit_plan_kind_bytes(const sfit_plan *plan, sfit_memory_kind kind);

typedef struct sfit_plan_info {
    size_t struct_size;
    bool fits;
    int64_t batch, timesteps; /* the options, with their defaults filled in */
    int32_t threads;
    uint64_t peak_bytes;    /* held against the budget: arena_bytes + reserve_bytes */
    uint64_t reserve_bytes; /* on a CPU `process_bytes`; on a GPU an estimate of the context */
    uint64_t arena_bytes;
    uint64_t live_bytes; /* the most bytes alive at once */
    uint64_t host_peak_bytes;
    uint64_t min_peak_bytes;  /* the smallest budget that fits */
    uint64_t keep_peak_bytes; /* the peak of the plan that recomputes and tiles nothing */
    double forward_passes;    /* forward arithmetic with recomputation, over that without */
    double seconds;           /* one step by the cost model: an estimate */
    double keep_seconds;
    int64_t chunk_steps; /* steps in a time chunk; `timesteps` if time is not split */
    int64_t checkpoints; /* sets of membranes held; 0 if time is not split */
    size_t blocks, ops, buffers;
    size_t peak_op;    /* the op at which `live_bytes` is reached */
    sfit_shape output; /* one sample and step of sfit_result.outputs */
    int32_t ranks, zero_stage;
    int64_t rank_batch;       /* the most samples that one rank takes */
    uint64_t offloaded_bytes; /* pinned on the host, and part of `host_peak_bytes` */
    /* By one rank in a step, counted as ZeRO does: a reduce-scatter or an all-gather moves its
     * whole tensor once, an all-reduce twice. */
    uint64_t exchanged_bytes;
    /* A GPU's step, counted from the plan: its kernels and library calls, the bytes that they read
     * and write, and those of them that only convert an operand or add a bias. 0 on a CPU. */
    double launches, moved_bytes, extra_bytes;
    /* The arithmetic of the gradients' products, with those that are made again, over that without.
     */
    double backward_passes;
} sfit_plan_info;

/* Consecutive layers that are planned as one. */
typedef struct sfit_block_info {
    size_t struct_size;
    const char *name;                /* its main layer's */
    size_t first_layer, layer_count; /* for sfit_model_layer */
    const char *choice;              /* "keep", "recompute", "stream backward" or "stream" */
    bool hoisted;                    /* does not vary in time, so runs once */
    int64_t tile_samples, chunk_steps;
    int64_t update_rows; /* weight rows updated at a time; 0 for all at once */
    uint64_t kept_bytes; /* made by its forward pass and held for the backward pass */
    uint64_t peak_bytes; /* the most alive while it runs */
    double forward_passes, seconds;
    double backward_passes;
    /* The run that it lies in; no blocks if there is none. A run's blocks share their `choice`,
     * which applies to all the floats that pass between them, gradients included. */
    size_t run_first, run_blocks;
} sfit_block_info;

/* Ops are numbered in schedule order. One inside a loop stands once and runs `calls` times. */
typedef struct sfit_op_info {
    size_t struct_size;
    const char *name;
    size_t block;
    bool backward;
    double calls, seconds; /* estimated seconds, all calls together */
    uint64_t live_bytes;
} sfit_op_info;

typedef struct sfit_buffer_info {
    size_t struct_size;
    const char *owner, *role; /* a layer's or tensor's name, and what the buffer holds for it */
    sfit_memory_kind kind;
    uint64_t offset, bytes;
    size_t first_op, last_op; /* alive from one through the other */
} sfit_buffer_info;

SFIT_API void sfit_plan_describe(const sfit_plan *plan, sfit_plan_info *info);
/* These return false past the last index. */
SFIT_API bool sfit_plan_block(const sfit_plan *plan, size_t index, sfit_block_info *info);
SFIT_API bool sfit_plan_op(const sfit_plan *plan, size_t index, sfit_op_info *info);
SFIT_API bool sfit_plan_buffer(const sfit_plan *plan, size_t index, sfit_buffer_info *info);

typedef struct sfit_tradeoff {
    uint64_t peak_bytes;
    double seconds, forward_passes;
} sfit_tradeoff;

/* Up to `capacity` plans for the same step, from the smallest to the fastest. */
SFIT_API sfit_status sfit_plan_curve(const sfit_plan *plan, sfit_tradeoff *points, size_t capacity,
                                     size_t *count, sfit_error *error);

/* ---- Reports: whether a step fits, why, and what to change --------------------------------- */

/* The card whose speeds stand for a GPU of this name and size: the nearest of its family, or else
 * the nearest that has bf16. With no name it is the default card. */
SFIT_API const char *sfit_card_nearest(const char *gpu_name, uint64_t total_bytes);

/* An estimate, from above, of the host memory that planning this model and running a net of it take
 * outside the arena: the tables of ops and, on a CPU, the kernels that oneDNN generates. A caller
 * that holds its whole process to a budget counts it in `process_bytes`. */
SFIT_API uint64_t sfit_model_host_bytes(const sfit_model *model, sfit_device device);

typedef struct sfit_budget_options {
    size_t struct_size;
    sfit_device device;
    const char *card;     /* start from all of this card's memory, not from what is free here */
    uint64_t free_bytes;  /* or from this, which the caller has found to be free */
    int32_t sharers;      /* processes that share that memory evenly; default 1 */
    uint64_t spare_bytes; /* to leave, in this process's share, for what the caller will need */
} sfit_budget_options;

/* The budget to take when the user names none. It is a size that sfit_size_format prints exactly.
 * SFIT_DOES_NOT_FIT if nothing is left. `options` may be NULL. */
SFIT_API sfit_status sfit_default_budget(const sfit_budget_options *options, uint64_t *budget,
                                         sfit_error *error);

typedef struct sfit_report sfit_report;

typedef struct sfit_report_options {
    size_t struct_size;
    const char *name;      /* what to call the model; default "The model" */
    const sfit_plan *plan; /* NULL, or the plan that these plan options have already given */
    /* The step is for the card that the plan options name, which lends more than its speeds: a
     * budget above its memory is lowered to that, and the report says so. */
    bool for_card;
    /* Find the largest that fits in at most 8 forward passes. If there is one search, and its plan
     * option is 0, the report is of the value found. */
    bool max_batch, max_timesteps;
    bool as_flags; /* write a setting as "--batch 4", not as "batch=4" */
    bool unicode;  /* draw bars with block characters, not with '#' */
    /* NULL, or a NULL-terminated list of the remedies' `change`s that the caller cannot make. */
    const char *const *fixed;
    /* NULL, or gives `process_bytes` for each set of options that is tried. */
    uint64_t (*process_bytes)(void *context, const sfit_plan_options *options);
    void *context;
} sfit_report_options;

/* Plans the step, and the remedies if it does not fit, which is no failure. Both structs are
 * copied, but what they point to must outlive the report. Either may be NULL. */
SFIT_API sfit_status sfit_report_create(const sfit_model *model,
                                        const sfit_plan_options *plan_options,
                                        const sfit_report_options *options, sfit_report **report,
                                        sfit_error *error);
SFIT_API void sfit_report_destroy(sfit_report *report);

typedef struct sfit_report_info {
    size_t struct_size;
    const sfit_plan *plan;            /* the one that is reported */
    const sfit_plan_options *options; /* that give it, with their defaults filled in */
    int64_t max_batch, max_timesteps; /* where asked for; 0 if not even 1 fits */
} sfit_report_info;

SFIT_API void sfit_report_describe(const sfit_report *report, sfit_report_info *info);

/* One change to a step that does not fit. */
typedef struct sfit_remedy {
    size_t struct_size;
    /* "zero", "budget", "threads", "offload", "batch", "timesteps", "precision", "card", "ranks",
     * "accumulate" or "statistics". The last two change the model too, as `setting` says. */
    const char *change;
    const char *value;                /* such as "4", "2.47GiB" or "bf16" */
    const char *setting;              /* the two together, as the report writes them */
    const char *note;                 /* may be empty */
    const sfit_plan_options *options; /* with the change made */
    const sfit_plan_info *plan;       /* that they give; without `fits` the change is not enough */
    bool changes_results;             /* by more than rounding */
} sfit_remedy;

/* Those that fit come first, the least disruptive at the top. Returns false past the last. */
SFIT_API bool sfit_report_remedy(const sfit_report *report, size_t index, sfit_remedy *remedy);

/* Lists a setting that the user left out, such as "batch=8", with why it was taken. */
SFIT_API sfit_status sfit_report_assume(sfit_report *report, const char *setting, const char *why,
                                        sfit_error *error);
/* Adds a table of the caller's to the text. `rows` is lines of cells divided by tabs, and
 * `alignment` has an 'l' or an 'r' for each column. */
SFIT_API sfit_status sfit_report_add_table(sfit_report *report, const char *heading,
                                           const char *rows, const char *alignment,
                                           sfit_error *error);
/* An sfit_op_callback whose context is a report, which then shows measured times too. */
SFIT_API void sfit_report_record(void *report, size_t op, double start, double seconds);

/* What `memplan` and `memplan --json` print, without the command that trains; `schedule` adds
 * every op and buffer. The first call plans the curve and the stages. The result lasts until the
 * next call of either. */
SFIT_API sfit_status sfit_report_text(sfit_report *report, const char **text, sfit_error *error);
SFIT_API sfit_status sfit_report_json(sfit_report *report, bool schedule, const char **json,
                                      sfit_error *error);

/* ---- Nets: a plan with its memory and weights ---------------------------------------------- */

typedef struct sfit_net sfit_net;

#define SFIT_ARENA_ALIGNMENT 256

/* A net's callbacks run on the thread that called it, and may call nothing on it but
 * sfit_net_cancel.
 *
 * This one runs between a batch's forward and backward passes. Both arrays are
 * [samples, timesteps, ...output]. `gradients` starts as zeros and takes the derivative of each
 * sample's own loss; the step minimises the mean of those losses over all ranks' samples. */
typedef void (*sfit_loss_callback)(void *context, int64_t samples, const float *outputs,
                                   float *gradients);
/* After each op: the estimated fraction of the batch's work that is done or, on a GPU, queued. */
typedef void (*sfit_progress_callback)(void *context, double fraction);

typedef struct sfit_net_options {
    size_t struct_size;
    uint64_t seed; /* for the initial weights and for dropout */
    /* As many ranks as were planned for. Every call on the net but sfit_net_describe, _trace,
     * _classes, _cancel and _reset is then made by all of them together; files are written by rank
     * 0. */
    sfit_world *world;
    /* NULL, or the caller's memory for the arena, which the net uses until it is destroyed: on the
     * plan's device, aligned to SFIT_ARENA_ALIGNMENT, and of at least the plan's `arena_bytes`. */
    void *arena;
    uint64_t arena_bytes;
    /* NULL, or the caller's cudaStream_t to compute on, and ncclComm_t of the world's ranks in
     * their order. The net destroys neither. Given either, or an arena, it runs on the calling
     * thread's current GPU; otherwise on the one that its rank picks. */
    void *cuda_stream, *nccl_communicator;
    sfit_loss_callback loss;            /* for a plan with `own_loss` */
    sfit_progress_callback on_progress; /* may be NULL */
    void *context;                      /* for both */
} sfit_net_options;

/* Allocates all that a step needs and draws PyTorch's initial weights. `options` may be NULL. */
SFIT_API sfit_status sfit_net_create(const sfit_plan *plan, const sfit_net_options *options,
                                     sfit_net **net, sfit_error *error);
SFIT_API void sfit_net_destroy(sfit_net *net);

typedef struct sfit_net_info {
    size_t struct_size;
    int64_t steps;            /* updates submitted so far */
    int32_t queue_depth;      /* steps that may be submitted and not yet collected */
    uint64_t device_bytes;    /* measured: the arena on a CPU, card memory in use on a GPU */
    uint64_t exchanged_bytes; /* counted, by all training steps so far; see sfit_plan_info */
} sfit_net_info;

SFIT_API void sfit_net_describe(const sfit_net *net, sfit_net_info *info);

/* How a GPU does one pass of the convolutions of one shape. */
typedef struct sfit_algorithm_info {
    size_t struct_size;
    const char *pass; /* "forward", "input gradient" or "weight gradient" */
    const char *name; /* cuDNN's for the algorithm, or "plain" for spikefit's own slow kernel */
    char shape[128];
    char note[160]; /* empty, or why a better algorithm is not used */
    bool tensor_cores;
    int64_t frames, frames_per_call; /* samples times steps: of the op, and of each of its calls */
    uint64_t workspace_bytes;
} sfit_algorithm_info;

/* The card's memory that a net had taken after one stage of its start. */
typedef struct sfit_memory_stage_info {
    size_t struct_size;
    const char *name;
    bool per_process; /* if not, what other programs took meanwhile is counted too */
    uint64_t bytes;
} sfit_memory_stage_info;

/* These return false past the last index. A net on the CPU has none. */
SFIT_API bool sfit_net_algorithm(const sfit_net *net, size_t index, sfit_algorithm_info *info);
SFIT_API bool sfit_net_memory_stage(const sfit_net *net, size_t index,
                                    sfit_memory_stage_info *info);

/* With several ranks each gives its own samples, possibly none: the batch is all of theirs, in
 * rank order. A result's `samples`, `correct` and `loss` are the whole batch's, its arrays this
 * rank's. */
typedef struct sfit_batch {
    size_t struct_size;
    int64_t samples;     /* at most the plan's `rank_batch` */
    const float *inputs; /* [samples, ...shape], or [samples, timesteps, ...shape] */
    /* Training needs one of the next two, unless the loss is against the input or the caller's. */
    const int32_t *labels; /* [samples] */
    const float *targets;  /* [samples, ...output], or [samples, timesteps, ...output] with: */
    bool targets_per_step;
    const int32_t *lengths; /* NULL, or [samples]: sequences' steps, after which all is ignored */
    /* Outside training: the samples before this batch, which rate encoding's draws depend on. */
    int64_t position;
    /* In training. With `more_follow`, the gradient is only added up; the next batch without it
     * ends the step, whose gradient is the mean over all its samples. The model must have an
     * `accumulate` above 1. */
    bool more_follow;
    bool observe; /* fill in the result's `firing_rates` and `gradient_norms` */
    /* For a plan with `masks`: [samples, height, width], each pixel's class or "ignore_index". */
    const int32_t *masks;
    /* In place of `inputs`, if the model's input has a "dtype" of "uint8", which is a byte for each
     * element, or of "bits": element i of a frame is then bit i % 32 of its uint32_t i / 32, and
     * each frame begins a new word. On a GPU, `device_arrays` must be aligned to 16 bytes. */
    const void *narrow_inputs;
} sfit_batch;

typedef struct sfit_figures sfit_figures;

typedef struct sfit_result {
    size_t struct_size;
    /* In: NULL, or where to put more. */
    int32_t *classes; /* [samples] */
    float *scores;    /* [samples]: the softmax probability of each predicted class */
    float *outputs;   /* [samples, timesteps, ...output]; needs sfit_plan_options.outputs */
    /* Out. */
    int64_t samples, correct;
    double loss; /* the model's, as a mean over the samples; 0 with nothing to compare with */
    bool update_skipped; /* an fp16 gradient overflowed, and the loss scale was lowered */
    /* In: NULL, or room for a value for each layer, after a training batch with `observe`. A layer
     * that has no such thing gets 0. Norms are before clipping, and only from a step's last batch.
     */
    double *firing_rates, *gradient_norms;
    bool weights_not_finite; /* out: an update has made a weight NaN or infinite, on any rank */
    /* In: NULL, or where to put more. */
    int32_t *masks;        /* [samples, height, width], as predicted; needs a plan with `masks` */
    sfit_figures *figures; /* the batch is added to them */
    /* Out. To average many batches, divide all their `correct` by all their `answers`, and weigh
     * each one's `loss` by its `weight`. */
    int64_t answers; /* the labels, or the masks' pixels that are not ignored */
    double weight;   /* `samples`, but for class weights and ignored pixels */
} sfit_result;

/* One step: forward, loss, backward and the optimizer's update. */
SFIT_API sfit_status sfit_net_train(sfit_net *net, const sfit_batch *batch, sfit_result *result,
                                    sfit_error *error);
/* For the steps submitted from now on. It starts as the optimizer's `lr`. */
SFIT_API sfit_status sfit_net_set_learning_rate(sfit_net *net, double rate, sfit_error *error);
/* sfit_net_train in two halves, so that a GPU can copy one batch while it trains on another.
 * Results come back in order, without `outputs`. Collect them all before any other call on the net.
 */
SFIT_API sfit_status sfit_net_submit(sfit_net *net, const sfit_batch *batch, sfit_error *error);
SFIT_API sfit_status sfit_net_collect(sfit_net *net, sfit_result *result, sfit_error *error);

/* Forward only, with running statistics and without dropout. */
SFIT_API sfit_status sfit_net_evaluate(sfit_net *net, const sfit_batch *batch, sfit_result *result,
                                       sfit_error *error);

/* A step in two calls, for a plan whose `step` is not SFIT_STEP_WHOLE. With several ranks the
 * arrays and the firing rates are this rank's own. */
typedef struct sfit_forward {
    size_t struct_size;
    /* The inputs, the lengths and the tensors are borrowed until the backward pass has ended, and
     * must not change before then, because it may run parts of the forward pass again. */
    int64_t samples;
    const float *inputs; /* as in sfit_batch */
    const int32_t *lengths;
    /* With SFIT_STEP_GRADIENTS: the values of each of the model's tensors, in sfit_model_tensor's
     * order. Only running statistics are written. `channels_last` is NULL, or marks the filters,
     * and so their gradients, that are stored as [out, height, width, in]. */
    float *const *tensors;
    const bool *channels_last;
    float *const *outputs; /* one array for each output, as sfit_output_info says; NULL: unwanted */
    float *firing_rates;   /* NULL, or [layers]: mean spikes of a neuron in a step, or 0 */
    /* For dropout and rate encoding. 0: drawn from the net's seed, anew for each step. */
    uint64_t seed;
    /* With `device_arrays`: the cudaStream_t, NULL for the default one, on which the arrays are
     * used. The pass follows what is queued there, and what is queued later follows the pass. */
    void *cuda_stream;
    bool evaluate;        /* as sfit_net_evaluate; no backward pass can follow */
    bool keep_statistics; /* the running statistics stay as they are: for repeating a pass */
} sfit_forward;

/* Each gradient is that of the caller's loss, as it is: nothing is divided by the batch. The ranks'
 * gradients are added up, and so are those of a step's batches. */
typedef struct sfit_backward {
    size_t struct_size;
    uint64_t ticket;                      /* from sfit_net_forward */
    const float *const *output_gradients; /* for each output; NULL: the loss does not read it */
    const float *rate_gradients;          /* NULL, or [layers] */
    float *input_gradient;                /* NULL, or room of the inputs' shape */
    /* With SFIT_STEP_GRADIENTS: where each tensor's gradient goes; NULL for those not wanted. */
    float *const *gradients;
    void *cuda_stream;          /* as in sfit_forward */
    bool accumulate;            /* add to `gradients`, and do not overwrite them */
    bool more_follow;           /* with SFIT_STEP_SPLIT: as in sfit_batch */
    bool update_skipped;        /* out: as in sfit_result */
    int64_t weights_not_finite; /* likewise, 0 or 1 */
} sfit_backward;

/* `ticket` may be NULL. With `device_arrays` this only queues the work, as a kernel launch does. */
SFIT_API sfit_status sfit_net_forward(sfit_net *net, const sfit_forward *forward, uint64_t *ticket,
                                      sfit_error *error);
/* A net holds one forward pass, for one backward pass. Another forward pass, an evaluation or a
 * change of the net's weights ends it, and its ticket is then refused with SFIT_STALE. A backward
 * pass that is cancelled ends it too, and leaves the caller's gradients unfinished. */
SFIT_API sfit_status sfit_net_backward(sfit_net *net, sfit_backward *backward, sfit_error *error);

#define SFIT_ALL_SAMPLES INT64_C(-1)
/* Starts a stream afresh: the neurons of one place in the batch, or of all. */
SFIT_API sfit_status sfit_net_reset(sfit_net *net, int64_t sample, sfit_error *error);

/* Makes one batch fail with SFIT_CANCELLED and leave the net as it was before it. On one CPU that
 * is the batch that is running, unless it has begun to change weights or a stream's state;
 * otherwise it is the next, on every rank. Safe in any thread and in a signal handler. */
SFIT_API void sfit_net_cancel(sfit_net *net);

/* Called after each run of an op, with its index for sfit_plan_op; `start` counts from the
 * start of the step. While one is set the device is waited for after every op. */
typedef void (*sfit_op_callback)(void *context, size_t op, double start, double seconds);
SFIT_API void sfit_net_trace(sfit_net *net, sfit_op_callback callback, void *context);

/* `count` must be the number of elements in the named tensor. */
SFIT_API sfit_status sfit_net_read(sfit_net *net, const char *name, float *values, size_t count,
                                   sfit_error *error);
SFIT_API sfit_status sfit_net_write(sfit_net *net, const char *name, const float *values,
                                    size_t count, sfit_error *error);

/* Writes a safetensors file, replacing `path` only once the new one is whole. `classes` is NULL
 * or a NULL-terminated list of names. Weights that are not finite are refused: SFIT_INVALID. */
SFIT_API sfit_status sfit_net_save(sfit_net *net, const char *path, const char *const *classes,
                                   sfit_error *error);
/* `path` is a safetensors file, a file from torch.save, of which nothing is run, or the folder or
 * index of either kind's shards. With `partial`, a tensor that it lacks, or has in another shape,
 * keeps its values. */
SFIT_API sfit_status sfit_net_load(sfit_net *net, const char *path, bool partial,
                                   sfit_error *error);

typedef struct sfit_load_options {
    size_t struct_size;
    /* Where the weights are, in a file that has several sets: "ema", or "state_dict.student"; "."
     * is the top. By default they are looked for, and a choice is refused. */
    const char *key;
    sfit_remark_callback remark; /* told what was not loaded; by default the model's log is */
    void *context;
    bool partial;
} sfit_load_options;

/* `options` may be NULL. */
SFIT_API sfit_status sfit_net_load_with(sfit_net *net, const char *path,
                                        const sfit_load_options *options, sfit_error *error);
/* The class names in the file last loaded, NULL-terminated; NULL if it had none. */
SFIT_API const char *const *sfit_net_classes(const sfit_net *net);

typedef struct sfit_fingerprint {
    char text[136];
} sfit_fingerprint;

/* How a data set without a validation part was given one: a seeded share of each class. */
typedef struct sfit_split {
    double fraction; /* 0: no split */
    uint64_t seed;
    sfit_fingerprint data; /* the caller's to set: of the data before the split; may be empty */
} sfit_split;

/* sfit_net_save records the split with the weights, and sfit_net_load sets it from the file. */
SFIT_API void sfit_net_set_split(sfit_net *net, sfit_split split);
SFIT_API sfit_split sfit_net_split(const sfit_net *net);

/* ---- Figures: what a paper's table says of a net on many batches --------------------------- */

typedef struct sfit_figures_options {
    size_t struct_size;
    bool confusion; /* keep the confusion matrix, which takes 8 * classes * classes bytes */
} sfit_figures_options;

/* The host memory that figures take; UINT64_MAX if that overflows. `options` may be NULL. */
SFIT_API uint64_t sfit_figures_bytes(const sfit_model *model, const sfit_figures_options *options);
/* Give them to the net as each batch's sfit_result.figures, and then finish them. */
SFIT_API sfit_status sfit_figures_create(sfit_net *net, const sfit_figures_options *options,
                                         sfit_figures **figures, sfit_error *error);
SFIT_API void sfit_figures_destroy(sfit_figures *figures);

/* A figure that the batches do not give is NaN. The arrays belong to the figures. */
typedef struct sfit_figures_info {
    size_t struct_size;
    int64_t samples, classes;
    double loss;
    double accuracy;      /* of the labels, or of the masks' pixels */
    double top5_accuracy; /* of the labels */
    double mean_iou;      /* of the masks: over the classes that are in them or were predicted */
    /* [classes]: the share of a class's labels or pixels that were predicted, and its intersection
     * over union. */
    const double *class_accuracy, *class_iou;
    const uint64_t *confusion; /* NULL, or [true class, predicted class] */
    /* With a plan made with `activity`: the sums of the layers' operations, and their energy at
     * 0.9 pJ for a synaptic operation and 4.6 pJ for a multiply-accumulate. */
    double synops, macs, energy_joules;
} sfit_figures_info;

/* Adds up the ranks' counts, so all ranks call it together. No batch can be added afterwards. */
SFIT_API sfit_status sfit_figures_finish(sfit_figures *figures, sfit_figures_info *info,
                                         sfit_error *error);

/* An operation is an input that is not 0 meeting a weight; padding meets none. They are `synops` if
 * the layer saw no inputs but 0, 1 and -1, and otherwise `macs`. */
typedef struct sfit_activity_info {
    size_t struct_size;
    bool has_weights;
    double synops, macs, energy_joules; /* means for a sample, over all its steps */
    double firing_rate;                 /* of a layer that spikes; otherwise NaN */
} sfit_activity_info;

/* For finished figures of a plan with `activity`. Returns false otherwise, and past the last of the
 * model's layers. */
SFIT_API bool sfit_figures_layer(const sfit_figures *figures, size_t index,
                                 sfit_activity_info *info);

/* ---- Checkpoints: all that training needs to go on ----------------------------------------- */

/* Writes the weights, the optimizer's state, the step and the seed, in a form that depends on no
 * plan, device or number of ranks. `path` is replaced only once the new file is whole; the old one
 * is then moved to `previous`, unless that is NULL. `state` is NULL, or UTF-8 text of the caller's
 * to keep with it. Weights that are not finite are refused: SFIT_INVALID. */
SFIT_API sfit_status sfit_net_checkpoint(sfit_net *net, const char *path, const char *previous,
                                         const char *state, sfit_error *error);

typedef struct sfit_checkpoint sfit_checkpoint;

typedef struct sfit_checkpoint_options {
    size_t struct_size;
    sfit_world *world; /* whose ranks all open it together */
    const sfit_hooks *hooks;
} sfit_checkpoint_options;

/* Reads the whole file to verify it. A missing or damaged file is SFIT_INVALID, and one of a newer
 * format SFIT_UNSUPPORTED. `options` may be NULL. */
SFIT_API sfit_status sfit_checkpoint_open(const char *path, const sfit_checkpoint_options *options,
                                          sfit_checkpoint **checkpoint, sfit_error *error);
SFIT_API void sfit_checkpoint_destroy(sfit_checkpoint *checkpoint);

typedef struct sfit_checkpoint_info {
    size_t struct_size;
    int64_t steps;
    uint64_t seed;
    const char *state; /* "" if none was given */
    const char *model; /* as in sfit_model_info.json */
} sfit_checkpoint_info;

SFIT_API void sfit_checkpoint_describe(const sfit_checkpoint *checkpoint,
                                       sfit_checkpoint_info *info);
/* SFIT_INVALID, naming what has changed, unless the checkpoint is of this model. */
SFIT_API sfit_status sfit_checkpoint_check(const sfit_checkpoint *checkpoint,
                                           const sfit_model *model, sfit_error *error);
/* A checkpoint that is refused leaves the net as it was. After a failure to read, the net can only
 * be destroyed. */
SFIT_API sfit_status sfit_net_restore(sfit_net *net, const sfit_checkpoint *checkpoint,
                                      sfit_error *error);

/* ---- Data ---------------------------------------------------------------------------------- */

typedef struct sfit_dataset sfit_dataset;

/* The rules that turn files into samples. A run must go on under those that it began with, so keep
 * sfit_dataset_info.rules with a checkpoint; one that lacks them began with release 0.1.0. */
#define SFIT_DATA_RULES_0_1_0 1
#define SFIT_DATA_RULES_NEWEST 2

typedef struct sfit_dataset_options {
    size_t struct_size;
    int64_t timesteps;  /* the most that a sequence may have; default: the model's */
    bool ignore_labels; /* for prediction: no labels or targets, whatever the files hold */
    bool crop_time;     /* a longer sequence loses its end, and is no error */
    int64_t rules;      /* default: SFIT_DATA_RULES_NEWEST */
    bool need_labels;   /* refuse data that lacks the labels or targets that the loss needs */
} sfit_dataset_options;

/* Lists the samples at `path` and checks their shape and classes against the model; it decodes
 * no image. `path` is an image folder, one image, an IDX folder, a frame folder, a safetensors or
 * .npz file, or a folder of them. `options` may be NULL. */
SFIT_API sfit_status sfit_dataset_open(const sfit_model *model, const char *path,
                                       const sfit_dataset_options *options, sfit_dataset **dataset,
                                       sfit_error *error);
SFIT_API void sfit_dataset_destroy(sfit_dataset *dataset);

/* Moves a share of each class to the validation part. Data that has one already is refused. Call
 * it before sfit_dataset_map_classes and before making a loader. */
SFIT_API sfit_status sfit_dataset_split(sfit_dataset *dataset, sfit_split split, sfit_error *error);

/* Samples are numbered from 0, the training part first. Data that is not divided is all training
 * data. */
typedef enum sfit_part {
    SFIT_PART_ALL,
    SFIT_PART_TRAIN,
    SFIT_PART_VALIDATION
} sfit_part;

typedef struct sfit_dataset_info {
    size_t struct_size;
    const char *kind;                          /* "images", "idx", "frames", "safetensors", "npz" */
    int64_t train_samples, validation_samples; /* files that will be skipped count too */
    bool labelled;
    size_t class_count;
    /* By label, NULL-terminated; "0", "1", ... for integer labels; NULL if not labelled. */
    const char *const *classes;
    /* Host memory that this data takes beyond sfit_loader_bytes: a long list of samples and a split
     * of it, many class names and saving them, large headers, and decoding WebP or TIFF. */
    uint64_t extra_bytes;
    bool has_targets; /* dense ones, in place of labels */
    int64_t rules;    /* that it is read by */
    /* Of `extra_bytes`, those that only saving the class names with weights takes. */
    uint64_t saving_bytes;
    bool has_masks; /* in place of labels: plan with `masks` */
} sfit_dataset_info;

SFIT_API void sfit_dataset_describe(const sfit_dataset *dataset, sfit_dataset_info *info);

typedef struct sfit_dataset_text {
    char text[1024];
} sfit_dataset_text;

/* What was understood, in one line: the layout, the parts and the first classes. */
SFIT_API void sfit_dataset_summary(const sfit_dataset *dataset, sfit_dataset_text *summary);
/* What may not be as the user meant it, such as a setting of the model that does not apply to this
 * data. Ask after sfit_dataset_map_classes. Returns false past the last index. */
SFIT_API bool sfit_dataset_warning(const sfit_dataset *dataset, size_t index,
                                   sfit_dataset_text *warning);

/* The host memory that a safetensors file's header and the class names in it take when it is loaded
 * as weights, beyond what any process is allowed. 0 for a usual header, or any other file. */
SFIT_API uint64_t sfit_header_bytes(const char *path);

typedef struct sfit_sample_name {
    char text[4096];
} sfit_sample_name;

/* A sample's path, or "path[row]" for a row of an array, or "path:key[row]" if the keys of a .npz
 * file name its parts. Returns false past the last index. */
SFIT_API bool sfit_dataset_sample(const sfit_dataset *dataset, int64_t index,
                                  sfit_sample_name *name);

/* Sums up the samples' number, names and labels, and some of their content, but not where the data
 * set lies. Compare two with sfit_fingerprints_match, which overlooks a few damaged images. */
SFIT_API sfit_status sfit_dataset_fingerprint(const sfit_dataset *dataset,
                                              sfit_fingerprint *fingerprint, sfit_error *error);
SFIT_API bool sfit_fingerprints_match(const sfit_fingerprint *a, const sfit_fingerprint *b);

/* Renumbers the labels to follow `classes`, the names from sfit_net_classes, which then become
 * the data set's. A class that is not among them is an error. Does nothing if `classes` is NULL
 * or the data is unlabelled. Call it before making a loader. */
SFIT_API sfit_status sfit_dataset_map_classes(sfit_dataset *dataset, const char *const *classes,
                                              sfit_error *error);

typedef struct sfit_loader sfit_loader;

/* Called inside sfit_loader_next, in the samples' order, once in a loader's life for each file
 * whose content cannot be decoded. */
typedef void (*sfit_skip_callback)(void *context, const char *path, const char *reason);

typedef struct sfit_loader_options {
    size_t struct_size;
    int64_t batch;   /* default 8 */
    int32_t threads; /* the most that may decode at once; default 1 */
    uint64_t seed;
    sfit_skip_callback on_skip; /* may be NULL */
    void *context;
    /* With `limit_skipped`, sfit_loader_next fails with SFIT_INVALID once more than ten files and
     * more than the fraction `max_skipped` of a part's files have been skipped. */
    bool limit_skipped;
    double max_skipped;
    /* Each rank gets a contiguous slice of every batch, as even as can be and possibly empty. All
     * of them create, start and read the loader together, and see the same skipped files
     * and errors. */
    sfit_world *world;
} sfit_loader_options;

/* The most host memory that one data set and one loader take, whatever the data; UINT64_MAX if
 * that overflows. Zero arguments mean the defaults above. One loader can read every part. With
 * several ranks, `batch` is the most that one of them takes. */
SFIT_API uint64_t sfit_loader_bytes(const sfit_model *model, int64_t batch, int64_t timesteps,
                                    int32_t threads);

/* Allocates the buffers and starts the threads. `options` may be NULL. */
SFIT_API sfit_status sfit_loader_create(const sfit_dataset *dataset,
                                        const sfit_loader_options *options, sfit_loader **loader,
                                        sfit_error *error);
SFIT_API void sfit_loader_destroy(sfit_loader *loader);

/* One reading of a part. Its batches depend only on these fields, the seed and the batch size. */
typedef struct sfit_pass {
    size_t struct_size;
    sfit_part part;
    bool shuffle; /* in the order that the seed gives for `epoch` */
    int64_t epoch;
    int64_t position; /* samples of the order to pass over, from sfit_loaded.position */
    bool augment;     /* as the model says, seeded by `epoch` and the sample */
} sfit_pass;

/* Drops what is left of the last pass and starts decoding this one ahead. */
SFIT_API sfit_status sfit_loader_start(sfit_loader *loader, const sfit_pass *pass,
                                       sfit_error *error);

typedef struct sfit_loaded {
    size_t struct_size;
    const int64_t *indices; /* of the batch's samples, for sfit_dataset_sample */
    int64_t position;       /* samples of the pass dealt with so far, skipped ones included */
    int64_t samples;        /* in the batch on all ranks together; 0 once the pass is over */
} sfit_loaded;

/* Fills in this rank's batch, for sfit_net_train and the like. The arrays belong to the loader and
 * last until the next call on it. A skipped file leaves its batch one sample short, and a batch
 * left empty is passed over. A sample with a value that is not finite is SFIT_INVALID. */
SFIT_API sfit_status sfit_loader_next(sfit_loader *loader, sfit_batch *batch, sfit_loaded *loaded,
                                      sfit_error *error);

/* Writes a safetensors file with the fp32 tensor `outputs` [N, timesteps, ...output], a batch at a
 * time. `path` is replaced only by sfit_outputs_commit; destroying without it leaves nothing. */
typedef struct sfit_outputs sfit_outputs;

SFIT_API sfit_status sfit_outputs_create(const sfit_plan *plan, const char *path,
                                         sfit_outputs **outputs, sfit_error *error);
SFIT_API sfit_status sfit_outputs_append(sfit_outputs *outputs, const float *values,
                                         int64_t samples, sfit_error *error);
/* Says which sample the next row is; call it for every row or for none. The file then also has the
 * tensors `indices`, int64 [N], and `names`, uint8: the names' bytes, with a 0 between two. */
SFIT_API sfit_status sfit_outputs_identify(sfit_outputs *outputs, int64_t index, const char *name,
                                           sfit_error *error);
SFIT_API sfit_status sfit_outputs_commit(sfit_outputs *outputs, sfit_error *error);
SFIT_API void sfit_outputs_destroy(sfit_outputs *outputs);

#ifdef __cplusplus
}
#endif

#endif
