/* Saving a run, and telling when a save or a stop is due. */
#ifndef SFIT_TOOL_SAVER_H
#define SFIT_TOOL_SAVER_H

#include "metrics.h"
#include "resume.h"

typedef struct sfit_saver {
    sfit_session *session;
    const sfit_run_folder *folder;
    sfit_metrics *metrics;
    int64_t every_steps; /* 0: after each epoch, and every 15 minutes */
    double max_seconds;  /* 0: no limit */
    double started;      /* the process, by sfit_seconds */

    bool has_checkpoint, has_weights; /* on disk, for `saved` */
    bool keep_newest;                 /* it is sound, so the next save makes it the previous one */
    sfit_standing saved;
    double saved_at, save_seconds;
} sfit_saver;

/* Call it just before training. */
void sfit_saver_begin(sfit_saver *saver, const sfit_resume *resume, const sfit_standing *standing);

/* Writes the checkpoint and the weights, unless they are there already. No step may be in flight.
 * Weights that are not finite are SFIT_INVALID. */
sfit_status sfit_saver_save(sfit_saver *saver, const sfit_standing *standing, sfit_error *error);

/* After a validation: keeps the weights, and notes that in `standing`, if none before were as good.
 * They are written before any checkpoint that counts on them, so a killed run never loses them. */
sfit_status sfit_saver_keep_best(const sfit_saver *saver, sfit_standing *standing,
                                 sfit_error *error);

/* These go by this rank's clock, so the ranks must agree on the answer. */
bool sfit_saver_is_overdue(const sfit_saver *saver);
/* The moment by which the last step must end, to leave time for a save; infinite if none. */
double sfit_saver_deadline(const sfit_saver *saver);

#endif
