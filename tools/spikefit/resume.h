/* What a run keeps in its checkpoints beside the net, and how a later process goes on from it:
 *
 *     sfit_resume_find -> sfit_resume_check -> sfit_resume_plan -> sfit_resume_allocate
 *                      -> sfit_resume_encode ...
 *
 * These stand in for the session's own steps, and start afresh if there is no checkpoint. */
#ifndef SFIT_TOOL_RESUME_H
#define SFIT_TOOL_RESUME_H

#include "run_folder.h"
#include "session.h"

/* Where a run stands, between two steps. */
typedef struct sfit_standing {
    int64_t steps, epochs; /* completed */
    int64_t position;      /* in the next epoch's order; at its end, only validation is left */
    sfit_scores training, validation; /* of the latest epoch */
    int64_t best_epoch;               /* whose weights are kept; 0 for none */
    sfit_scores best;                 /* its validation */
    int64_t total_steps;              /* that the schedule takes the run to have */
} sfit_standing;

/* Start from {0}, and close it whatever happens. */
typedef struct sfit_resume {
    sfit_checkpoint *checkpoint; /* NULL if the run starts afresh */
    json_t *saved;               /* its state */
    const char *path;            /* borrowed */
    bool newest_is_damaged;
} sfit_resume;

/* Between the session's model and its data. Takes the folder's newest sound checkpoint, if it has
 * any, and has the session read the data, and an installed model, as that run did. */
sfit_status sfit_resume_find(sfit_resume *resume, sfit_session *session,
                             const sfit_run_folder *folder, sfit_error *error);
/* Once the data is open. Refuses a checkpoint of another run. */
sfit_status sfit_resume_check(const sfit_resume *resume, const sfit_session *session,
                              const sfit_run_folder *folder, sfit_standing *standing,
                              sfit_error *error);
/* Makes the checkpoint's plan again if that still fits, and otherwise a new one. */
sfit_status sfit_resume_plan(const sfit_resume *resume, sfit_session *session, sfit_error *error);
/* Makes the net, splits the data and numbers its classes. `val_split` is the flag's value. */
sfit_status sfit_resume_allocate(const sfit_resume *resume, sfit_session *session, double val_split,
                                 sfit_error *error);
void sfit_resume_close(sfit_resume *resume);

/* The `state` for sfit_net_checkpoint, to be freed; NULL if memory ran out. */
char *sfit_resume_encode(const sfit_session *session, const sfit_standing *standing);

#endif
