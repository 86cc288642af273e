/* Progress on standard error: a bar on a terminal, and otherwise a plain line now and then. */
#ifndef SFIT_TOOL_PROGRESS_H
#define SFIT_TOOL_PROGRESS_H

#include "base/clock.h"
#include "scores.h"

typedef struct sfit_progress {
    char label[64];
    int64_t total;  /* samples in this pass */
    double beyond;  /* the caller's to set: samples in later passes, for the time left */
    int64_t before; /* likewise: samples of this pass that an earlier process dealt with */
    double started, shown;
    bool silent; /* the caller's to set, once */
    bool on_terminal;
    bool bar_is_drawn;
} sfit_progress;

void sfit_progress_begin(sfit_progress *progress, const char *label, int64_t total);
/* `scores` is NULL where there is no loss to show. */
void sfit_progress_update(sfit_progress *progress, int64_t done, const sfit_scores *scores);
/* Takes the bar away, before a message or for good. The next update draws it again. */
void sfit_progress_clear(sfit_progress *progress);

#endif
