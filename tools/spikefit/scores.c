#include "scores.h"

#include <stdio.h>
#include <string.h>

void sfit_scores_add(sfit_scores *scores, const sfit_result *result) {
    scores->samples += result->samples;
    scores->answers += result->answers;
    scores->correct += result->correct;
    scores->loss_sum += result->loss * result->weight;
    scores->weight += result->weight;
}

double sfit_scores_loss(const sfit_scores *scores) {
    return scores->weight > 0 ? scores->loss_sum / scores->weight : 0;
}

double sfit_scores_accuracy(const sfit_scores *scores) {
    return scores->answers > 0 ? (double)scores->correct / (double)scores->answers : 0;
}

bool sfit_scores_are_better(const sfit_scores *scores, const sfit_scores *other) {
    const double own = scores->has_iou ? scores->mean_iou : sfit_scores_accuracy(scores);
    const double theirs = scores->has_iou ? other->mean_iou : sfit_scores_accuracy(other);
    return own != theirs ? own > theirs : sfit_scores_loss(scores) < sfit_scores_loss(other);
}

static void add_share(sfit_scores_text *line, const char *prefix, const char *name, double share) {
    const size_t used = strlen(line->text);
    snprintf(line->text + used, sizeof line->text - used, "  %s%s %.2f%%", prefix, name,
             100 * share);
}

sfit_scores_text sfit_scores_format(const sfit_scores *scores, const char *prefix) {
    sfit_scores_text line;
    snprintf(line.text, sizeof line.text, "  %sloss %.4g", prefix, sfit_scores_loss(scores));
    if (scores->has_accuracy) {
        add_share(&line, prefix, "acc", sfit_scores_accuracy(scores));
    }
    if (scores->has_iou) {
        add_share(&line, prefix, "iou", scores->mean_iou);
    }
    return line;
}
