/* A net: a plan, its arena, and the device that runs it. */
#ifndef SFIT_TRAIN_NET_H
#define SFIT_TRAIN_NET_H

#include "comm/comm.h"
#include "compile/plan.h"
#include "data/safetensors.h"
#include "memplan/walk.h"

/* What a step leaves on the host. */
typedef struct sfit_outcome {
    int64_t samples; /* this rank's */
    bool labelled, updated, observed, penalized;
    double sample_steps, weight; /* of the whole batch */
    double own_sample_steps;
    double correction; /* as in sfit_update_args */
    sfit_observation *observations;
    int32_t *labels;      /* or masks */
    int32_t *predictions; /* NULL without masks */
    sfit_sample_result *results;
    sfit_control control;
} sfit_outcome;

/* What was predicted for element `at` of `labels`. */
static inline int32_t sfit_predicted_at(const sfit_outcome *outcome, int64_t at) {
    return outcome->predictions ? outcome->predictions[at] : outcome->results[at].predicted;
}

/* The caller's arrays beside the batch's, by sfit_port. Any may be NULL. */
typedef struct sfit_arrays {
    float *const *outputs;
    const float *const *output_gradients;
    float *rates;
    const float *rate_gradients;
    float *input_gradient;
    float *const *gradients;
} sfit_arrays;

/* How much of an executable one run covers. The caller's loss divides it in two. */
typedef enum sfit_run_part {
    SFIT_RUN_ALL,
    SFIT_RUN_FORWARD,
    SFIT_RUN_BACKWARD
} sfit_run_part;

typedef struct sfit_run {
    const sfit_executable *executable;
    sfit_run_part part;
    int32_t slot;
    bool training;
    sfit_batch batch; /* has lengths if any rank's has, and its masks as `labels` */
    bool counts;      /* spikes and operations: to observe, to penalise or for `activity` */
    double weight;    /* of the whole batch: what its samples' losses are divided by */
    sfit_arrays arrays;
    bool keeps_statistics, adds_to_gradients;
    float loss_scale; /* that the caller's gradients are multiplied by; 0 counts as 1 */
    uint64_t seed;    /* with these, a sample's random draws: */
    int64_t draw_step, draw_offset;
    double sample_steps, own_sample_steps;
    /* The whole batch: the samples of the ranks before this one, of all, and of the fullest. */
    int64_t samples_before, all_samples, most_samples;
} sfit_run;

/* What the loss depends on. Each list is as long as the model's. */
typedef struct sfit_reach {
    bool *tensors;                          /* in any batch of this step */
    bool *batch_tensors, *layers, *outputs; /* in the last batch */
} sfit_reach;

#define SFIT_RANK_WORDS 5

struct sfit_net {
    const sfit_plan *plan;
    const sfit_runtime *runtime;
    void *device;
    char *arena;       /* the device's: not to be dereferenced here */
    char *pinned;      /* offloaded moments */
    sfit_world *world; /* NULL on one rank */
    const sfit_collectives *collectives;
    void *channel;
    int64_t *rank_words;    /* room for SFIT_RANK_WORDS from each rank */
    unsigned char *scratch; /* SFIT_PIECE_BYTES, with several ranks or a stream */
    uint64_t exchanged_bytes;
    uint64_t seed;
    int64_t training_steps;
    int64_t pending_samples; /* in the batches of a step that has not had its last */
    double pending_weight;
    /* For sequences: every rank's lengths, and sfit_norm_args's `alive`. */
    int32_t *own_lengths, *all_lengths;
    double *alive;
    sfit_observation *all_observations; /* every rank's */

    int64_t submitted, collected; /* steps of either kind; each takes the next slot in turn */
    sfit_outcome outcomes[SFIT_MAX_QUEUE_DEPTH];
    bool broken; /* a step failed part-way, so the weights are in no known state */

    sfit_reach reached;
    float **tensors; /* the caller's, as last given */
    bool *channels_last;
    sfit_run forward; /* which awaits its backward pass if `ticket` is not 0 */
    uint64_t ticket, tickets_given;

    sfit_net_options options;
    float *host_outputs, *host_gradients; /* for the caller's loss, if the arena is out of reach */
    int64_t streamed_steps;
    bool cancelled; /* accessed atomically, in cancel.c */
    unsigned char
        *undo; /* what a forward pass changes, as it was; NULL if a step cannot be undone */

    sfit_op_callback trace;
    void *trace_context;
    char **classes;
    sfit_split split;
    double learning_rate;
};

static inline const sfit_hooks *sfit_net_hooks(const sfit_net *net) {
    return net->plan->config.hooks;
}

/* One copy of a persistent buffer. */
static inline char *sfit_net_address(const sfit_net *net, int32_t buffer, int32_t copy) {
    const sfit_buffer *b = &net->plan->step.schedule.buffers.at[buffer];
    const sfit_buffer_note *note = &net->plan->step.notes.at[buffer];
    if (note->pinned) {
        return net->pinned + note->pinned_offset;
    }
    return net->arena + b->offset + b->bytes / (uint64_t)b->copies * (uint64_t)copy;
}

/* Of that many samples in a buffer of the batch. */
static inline size_t sfit_net_bytes(const sfit_net *net, int32_t buffer, int64_t samples) {
    return (size_t)(net->plan->step.schedule.buffers.at[buffer].unit_bytes * (uint64_t)samples);
}

/* ---- readiness.c --------------------------------------------------------------------------- */

/* Fails if an earlier step has failed part-way. */
sfit_status sfit_net_require_sound(const sfit_net *net, sfit_error *error);
/* The same, and if a step is in flight. */
sfit_status sfit_net_require_idle(const sfit_net *net, sfit_error *error);
/* The same, and if a gradient is half accumulated. */
sfit_status sfit_net_require_whole_step(const sfit_net *net, sfit_error *error);
sfit_status sfit_net_require_training(const sfit_net *net, sfit_error *error);

/* ---- step.c -------------------------------------------------------------------------------- */

/* Checks the run's batch with the other ranks, and gives the run its slot and its draws. */
sfit_status sfit_net_start_run(sfit_net *net, sfit_run *run, sfit_error *error);
/* Queues a run on the device. It leaves the net broken if the device fails, and as it was if the
 * caller cancels. */
sfit_status sfit_net_queue_run(sfit_net *net, const sfit_run *run, sfit_error *error);
/* Counts a training batch, and the step if it was the last of one. */
void sfit_net_count_batch(sfit_net *net, const sfit_run *run);
/* Waits for the run in a slot, and reports it. */
sfit_status sfit_net_finish_run(sfit_net *net, int32_t slot, sfit_result *result,
                                sfit_error *error);

/* ---- executor.c ---------------------------------------------------------------------------- */

/* A batch's gradient is divided by its samples or, if a step has several, by the planned batch.
 * This turns their sum into the mean by the whole step's weight, which is known only at its end. */
static inline double sfit_gradient_correction(const sfit_net *net, const sfit_run *run) {
    const sfit_target *target = &net->plan->target;
    const double weight = target->own_loss ? (double)(net->pending_samples + run->all_samples)
                                           : net->pending_weight + run->weight;
    const int64_t divisor = sfit_accumulates(target) ? net->plan->info.batch : run->all_samples;
    return weight > 0 && !sfit_step_is_split(target) ? (double)divisor / weight - 1 : 0;
}

sfit_status sfit_net_prepare(sfit_net *net, const sfit_executable *executable, sfit_error *error);
/* Launches every op of the run. Allocates nothing. */
sfit_status sfit_net_execute(sfit_net *net, const sfit_run *run, sfit_error *error);

/* ---- operands.c ---------------------------------------------------------------------------- */

/* The caller's array that a port's buffer stands for, or NULL. */
char *sfit_callers_array(const sfit_net *net, const sfit_run *run, const sfit_buffer_note *note,
                         int32_t tensor);
/* Points a call's operands at the cursor's tile. Returns false if it has nothing to do there. */
bool sfit_bind_operands(const sfit_net *net, const sfit_run *run, const sfit_cursor *cursor,
                        sfit_call *call);

/* ---- batch.c ------------------------------------------------------------------------------- */

/* Checks every rank's part of the batch, and finds this one's place in the whole. */
sfit_status sfit_net_place_batch(sfit_net *net, sfit_run *run, sfit_error *error);
/* Begins a step on the device with the batch. */
sfit_status sfit_net_upload(sfit_net *net, const sfit_run *run, sfit_error *error);

/* ---- labels.c ------------------------------------------------------------------------------ */

/* Of a batch that has samples: its labels or masks, and whether the loss takes its targets. */
sfit_status sfit_check_labels(const sfit_target *target, const sfit_batch *batch,
                              sfit_error *error);
/* The samples' weight in the loss: 1 each, but for class weights and ignored pixels. */
double sfit_weigh_labels(const sfit_target *target, const sfit_batch *batch);

/* ---- own_loss.c ---------------------------------------------------------------------------- */

/* Hands the outputs to the caller's loss, and its gradient, over `divisor`, to the arena. */
sfit_status sfit_net_ask_for_gradient(sfit_net *net, int64_t samples, double divisor,
                                      sfit_error *error);

/* ---- cancel.c ------------------------------------------------------------------------------ */

/* Sets `undo` if the net's steps can be cancelled part-way. Returns false if memory ran out. */
bool sfit_net_allocate_undo(sfit_net *net);
void sfit_net_remember(sfit_net *net);
void sfit_net_undo(sfit_net *net);
/* Whether the caller has cancelled since this was last asked. */
bool sfit_net_take_cancellation(sfit_net *net);
#define SFIT_FAIL_CANCELLED(error)                                                                 \
    SFIT_FAIL(error, SFIT_CANCELLED, "the batch was cancelled, and has changed nothing")

/* ---- results.c ----------------------------------------------------------------------------- */

/* Fills in a finished step's result, with the other ranks. */
sfit_status sfit_net_report(sfit_net *net, const sfit_outcome *outcome, sfit_result *result,
                            sfit_error *error);

/* ---- tensors.c ----------------------------------------------------------------------------- */

/* About the most that passes through the host at a time. */
#define SFIT_PIECE_BYTES (INT64_C(1) << 20U)

/* Supplies or takes elements [first, first + count) of a tensor, in PyTorch's order. */
typedef sfit_status (*sfit_piece_callback)(void *context, int64_t first, size_t count,
                                           float *values, sfit_error *error);

/* One of the model's tensors, or one of its moments. */
typedef struct sfit_tensor_part {
    int32_t tensor;
    int32_t moment; /* SFIT_NONE for its values */
} sfit_tensor_part;

/* These move it in pieces, so that no rank ever holds it whole. Each rank is asked only for the
 * pieces that it holds some of, but is given every piece. A failure on one rank is everyone's. */
sfit_status sfit_net_fill(sfit_net *net, sfit_tensor_part part, sfit_piece_callback supply,
                          void *context, sfit_error *error);
sfit_status sfit_net_drain(sfit_net *net, sfit_tensor_part part, sfit_piece_callback take,
                           void *context, sfit_error *error);

/* Copies to or from `offset` bytes into a persistent buffer, wherever that lies. */
sfit_status sfit_net_put(sfit_net *net, int32_t buffer, int64_t offset, const void *from,
                         size_t bytes, sfit_error *error);
sfit_status sfit_net_get(sfit_net *net, int32_t buffer, int64_t offset, void *to, size_t bytes,
                         sfit_error *error);

/* ---- initial_weights.c --------------------------------------------------------------------- */

/* Draws the weights and clears the optimizer. */
sfit_status sfit_net_initialise(sfit_net *net, sfit_error *error);

/* ---- agreement.c --------------------------------------------------------------------------- */

/* These fail on every rank, naming one, unless all have the same: */
sfit_status sfit_net_agree_on_plan(const sfit_net *net, sfit_error *error);
sfit_status sfit_net_agree_on_replicas(sfit_net *net, sfit_error *error);

/* ---- weights_file.c ------------------------------------------------------------------------ */

void sfit_class_names_free(char **classes);
sfit_status sfit_require_finite_weights(const float *values, size_t count, sfit_error *error);
/* From the file's tensor of that name, if it has one. Its shape must have been checked. */
sfit_status sfit_net_fill_from(sfit_net *net, sfit_tensor_part part, const sfit_safetensors *file,
                               const char *name, sfit_error *error);

#endif
