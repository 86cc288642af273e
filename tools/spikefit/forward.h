/* One forward pass over a part of the data: validation, eval and predict. */
#ifndef SFIT_TOOL_FORWARD_H
#define SFIT_TOOL_FORWARD_H

#include "session.h"
#include "stop.h"

typedef struct sfit_forward_pass {
    const char *label; /* for the progress bar */
    sfit_part part;
    double deadline;       /* by sfit_seconds; 0 for none */
    sfit_result result;    /* where classes, scores and outputs go, if they are wanted */
    bool counts, confuses; /* the figures, which masks always get; with the confusion matrix */
    /* NULL, or called after each batch. */
    sfit_status (*on_batch)(void *context, const sfit_batch *batch, const sfit_loaded *loaded,
                            sfit_error *error);
    void *context;

    /* Out. */
    sfit_scores scores;
    sfit_figures_info figures; /* its arrays are the session's */
    sfit_pause pause;          /* what stopped it before the end, if anything */
} sfit_forward_pass;

/* A part without one readable sample is an error. A loss that is not finite ends the pass and has
 * its batch named; the caller finds it in the scores. */
sfit_status sfit_forward_run(sfit_session *session, sfit_forward_pass *forward, sfit_error *error);

/* The flags that eval and predict share, for sfit_command.groups. */
sfit_flag_group sfit_forward_flags(sfit_session *session);

/* Before their session is opened: takes MODEL's own weights, if no others were given. */
sfit_status sfit_forward_find_weights(sfit_session *session, sfit_error *error);

/* Takes their open session up to its loader, and finds the part to read. `use` is as for
 * sfit_session_plan. */
sfit_status sfit_forward_prepare(sfit_session *session, sfit_plan_options use, sfit_part *part,
                                 sfit_error *error);

#endif
