/* Loss and accuracy over many batches, each by its weight. */
#ifndef SFIT_TOOL_SCORES_H
#define SFIT_TOOL_SCORES_H

#include "spikefit.h"

typedef struct sfit_scores {
    int64_t samples;
    int64_t answers, correct; /* labels, or masks' pixels */
    double loss_sum, weight;
    double mean_iou;   /* of a whole pass over masks, with `has_iou` */
    bool has_accuracy; /* the loss is against labels or masks */
    bool has_iou;
} sfit_scores;

void sfit_scores_add(sfit_scores *scores, const sfit_result *result);

/* These are 0 if every pixel was ignored. */
double sfit_scores_loss(const sfit_scores *scores);
double sfit_scores_accuracy(const sfit_scores *scores);

/* By mean IoU or else accuracy and, where that is equal or there is none, by loss. */
bool sfit_scores_are_better(const sfit_scores *scores, const sfit_scores *other);

typedef struct sfit_scores_text {
    char text[96];
} sfit_scores_text;

/* Such as "  val_loss 0.31  val_acc 88.50%", for the `prefix` "val_". */
sfit_scores_text sfit_scores_format(const sfit_scores *scores, const char *prefix);

#endif
