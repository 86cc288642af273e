/* The losses, a term at a time, for every back end; loss_terms.h says what a term is.
 *
 * Storage is the back end's business. Before it includes this, it defines SFIT_LOSS_FUNCTION as
 * the qualifiers that its functions need, and these two:
 *
 *     float read_value(const sfit_tensor *any, int64_t row, int32_t channel);
 *     void write_value(const sfit_tensor *real, int64_t element, float value, bool accumulate);
 */
#ifndef SFIT_EQUATIONS_LOSS_H
#define SFIT_EQUATIONS_LOSS_H

#include "kernels/equations/loss_terms.h"

#include <math.h>

/* ---- Time ---------------------------------------------------------------------------------- */

SFIT_LOSS_FUNCTION int64_t sfit_loss_length(const sfit_op *op, int64_t sample) {
    const int32_t *lengths = (const int32_t *)op->loss.lengths.data;
    return lengths ? sfit_min(lengths[sample], op->at.timesteps) : op->at.timesteps;
}

SFIT_LOSS_FUNCTION double sfit_loss_time_weight(const sfit_op *op, int64_t sample) {
    const bool mean = op->loss.over_time == SFIT_OVER_MEAN || op->loss.over_time == SFIT_OVER_EACH;
    return mean ? 1.0 / (double)sfit_max(sfit_loss_length(op, sample), 1) : 1.0;
}

/* LOSS_GATHER: folds the window's steps of one element of a sample's frame into `reduced` and
 * `when`. */
SFIT_LOSS_FUNCTION void sfit_loss_fold(const sfit_op *op, int64_t sample, int64_t pixel,
                                       int32_t channel) {
    const sfit_loss_args *a = &op->loss;
    const int64_t pixels = sfit_pixels(&a->x);
    const int64_t index = (sample * pixels + pixel) * a->x.channels + channel;
    const int64_t steps = sfit_min(a->x.steps, sfit_loss_length(op, sample) - op->at.first_step);
    double *reduced = (double *)a->reduced.data + index;
    double held = op->at.first_step == 0 ? 0.0 : *reduced;
    for (int64_t t = 0; t < steps; t++) {
        const int64_t step = op->at.first_step + t;
        const double value =
            (double)read_value(&a->x, (sample * a->x.steps + t) * pixels + pixel, channel);
        if (a->over_time != SFIT_OVER_MAX) {
            held = a->over_time == SFIT_OVER_LAST ? value : held + value;
        } else if (step == 0 || value > held || isnan(value)) {
            held = value;
            ((int32_t *)a->when.data)[index] = (int32_t)step;
        }
    }
    *reduced = held;
}

/* ---- One term ------------------------------------------------------------------------------ */

/* As a step: the frame after the reduction over time. */
#define SFIT_LOSS_REDUCED INT64_C(-1)

typedef struct sfit_loss_term {
    int32_t begin, end; /* classes */
    int64_t pixel, pixels;
    int64_t row;           /* of x, or of `reduced` */
    const double *reduced; /* the pixel's; NULL where the values are x's */
    const float *targets;  /* the pixel's first, if they are dense */
    const float *weights;
    int32_t label;
    double time_weight, kept, spread; /* a smoothed target is kept * target + spread */
} sfit_loss_term;

/* Sets how a term's one-hot or dense targets become those that the loss compares with. */
SFIT_LOSS_FUNCTION void sfit_loss_set_levels(const sfit_op *op, int64_t sample,
                                             sfit_loss_term *term) {
    const sfit_loss_args *a = &op->loss;
    const sfit_loss_variant *v = &a->variant;
    if (v->has_levels) {
        const double steps = (double)sfit_loss_length(op, sample);
        const double population = (double)sfit_loss_population(op);
        term->spread = v->counts ? floor(steps * v->off * population) : v->off;
        term->kept = (v->counts ? floor(steps * v->on * population) : v->on) - term->spread;
    } else if (v->ignores && a->labels.data && term->label == v->ignore_index) {
        term->kept = term->spread = 0.0;
    } else {
        const double smoothing = (double)a->label_smoothing;
        term->kept = 1.0 - smoothing;
        term->spread = smoothing > 0.0 ? smoothing / sfit_loss_classes(op) : 0.0;
    }
}

/* Term `index` of a frame, at step `t` of the window or at SFIT_LOSS_REDUCED. */
SFIT_LOSS_FUNCTION sfit_loss_term sfit_loss_term_at(const sfit_op *op, int64_t sample, int64_t t,
                                                    int64_t index) {
    const sfit_loss_args *a = &op->loss;
    const sfit_tensor *shape = sfit_loss_shape(op);
    const int64_t across = sfit_loss_pixel_terms(op);
    const bool reduced = t == SFIT_LOSS_REDUCED;
    const int64_t step = reduced || a->targets.steps == 1 ? 0 : op->at.first_step + t;
    sfit_loss_term term;
    term.pixels = sfit_pixels(shape);
    term.pixel = across == 1 ? index : index / across;
    term.begin = (int32_t)(index - term.pixel * across) * sfit_loss_term_classes(op);
    term.end =
        (int32_t)sfit_min((int64_t)term.begin + sfit_loss_term_classes(op), sfit_loss_classes(op));
    term.row = (reduced ? sample : sample * shape->steps + t) * term.pixels + term.pixel;
    term.reduced = reduced ? (const double *)a->reduced.data + term.row * shape->channels : NULL;
    const int64_t plane = (sample * a->targets.steps + step) * shape->channels;
    term.targets =
        a->targets.data ? (const float *)a->targets.data + plane * term.pixels + term.pixel : NULL;
    const int32_t *labels = (const int32_t *)a->labels.data;
    term.label = labels ? labels[sample * term.pixels + term.pixel] : -1;
    term.weights = (const float *)a->weights.data;
    term.time_weight = reduced ? sfit_loss_time_weight(op, sample) : 1.0;
    sfit_loss_set_levels(op, sample, &term);
    return term;
}

SFIT_LOSS_FUNCTION double sfit_loss_channel(const sfit_op *op, const sfit_loss_term *term,
                                            int32_t channel) {
    return term->reduced ? term->reduced[channel] * term->time_weight
                         : (double)read_value(&op->loss.x, term->row, channel);
}

/* These two are of class `c`. */
SFIT_LOSS_FUNCTION double sfit_loss_value(const sfit_op *op, const sfit_loss_term *term,
                                          int32_t c) {
    const int32_t population = sfit_loss_population(op);
    double value = sfit_loss_channel(op, term, c * population);
    for (int32_t member = 1; member < population; member++) {
        value += sfit_loss_channel(op, term, c * population + member);
    }
    return value;
}

SFIT_LOSS_FUNCTION double sfit_loss_target(const sfit_loss_term *term, int32_t c) {
    const double one_hot = c == term->label ? 1.0 : 0.0;
    const double given = term->targets ? (double)term->targets[c * term->pixels] : one_hot;
    const double target = term->kept * given + term->spread;
    return term->weights ? target * (double)term->weights[c] : target;
}

/* What TET multiplies each class's (value - pull_to)^2 by. */
SFIT_LOSS_FUNCTION double sfit_loss_pull(const sfit_op *op) {
    return op->loss.variant.pull * op->loss.mean_weight / sfit_loss_classes(op);
}

typedef struct sfit_softmax {
    double largest;
    double sum;      /* of exp(logit - largest) */
    double mass;     /* the sum of the targets, which need not be 1 */
    double expected; /* the sum of target * logit */
    int32_t predicted;
} sfit_softmax;

/* Over all the classes of a term's pixel, in one pass. */
SFIT_LOSS_FUNCTION sfit_softmax sfit_loss_softmax(const sfit_op *op, const sfit_loss_term *term) {
    sfit_softmax s = {-(double)INFINITY, 0.0, 0.0, 0.0, 0};
    for (int32_t c = 0; c < sfit_loss_classes(op); c++) {
        const double logit = sfit_loss_value(op, term, c);
        const double target = sfit_loss_target(term, c);
        if (logit > s.largest) {
            s.sum *= exp(s.largest - logit);
            s.largest = logit;
            s.predicted = c;
        }
        s.sum += exp(logit - s.largest);
        s.mass += target;
        s.expected += target * logit;
    }
    return s;
}

SFIT_LOSS_FUNCTION double sfit_loss_of_term(const sfit_op *op, const sfit_loss_term *term) {
    if (op->loss.type == SFIT_CROSS_ENTROPY) {
        const sfit_softmax s = sfit_loss_softmax(op, term);
        const sfit_loss_variant *v = &op->loss.variant;
        double loss = (1.0 - v->pull) * (s.mass * (s.largest + log(s.sum)) - s.expected);
        for (int32_t c = term->begin; v->pull > 0.0 && c < term->end; c++) {
            const double distance = sfit_loss_value(op, term, c) - v->pull_to;
            loss += sfit_loss_pull(op) * distance * distance;
        }
        return loss;
    }
    double sum = 0.0;
    for (int32_t c = term->begin; c < term->end; c++) {
        const double error = sfit_loss_value(op, term, c) - sfit_loss_target(term, c);
        sum += error * error;
    }
    return sum;
}

/* What the sum of the terms of a sample's frame is divided by. */
SFIT_LOSS_FUNCTION double sfit_loss_frame_divisor(const sfit_op *op, int64_t sample) {
    const int64_t classes = op->loss.type == SFIT_MSE ? sfit_loss_classes(op) : 1;
    const int64_t steps = op->loss.variant.counts ? sfit_max(sfit_loss_length(op, sample), 1) : 1;
    return (double)(sfit_pixels(sfit_loss_shape(op)) * classes) * (double)steps;
}

/* ---- LOSS_GATHER and LOSS ------------------------------------------------------------------ */

SFIT_LOSS_FUNCTION bool sfit_loss_has_targets(const sfit_op *op) {
    return op->loss.labels.data || op->loss.targets.data;
}

/* A stripe is shared by `lanes` callers. This is the sum of one's terms. */
SFIT_LOSS_FUNCTION double sfit_loss_sum_stripe(const sfit_op *op, int64_t sample, int64_t stripe,
                                               int32_t lane, int32_t lanes) {
    if (!sfit_loss_has_targets(op)) {
        return 0.0;
    }
    const bool each = op->loss.over_time == SFIT_OVER_EACH;
    const int64_t in_frame = sfit_loss_frame_terms(op);
    const int64_t terms = sfit_loss_summed_terms(op);
    const int64_t alive = each ? sfit_loss_length(op, sample) - op->at.first_step : 1;
    const int64_t in_stripe = sfit_ceil_div(terms, sfit_loss_stripes(op));
    const int64_t end = sfit_min(sfit_min((stripe + 1) * in_stripe, terms), alive * in_frame);
    double sum = 0.0;
    int64_t t = 0;
    for (int64_t i = stripe * in_stripe + lane; i < end; i += lanes) {
        if (i >= (t + 1) * in_frame) {
            t = i / in_frame;
        }
        const sfit_loss_term term =
            sfit_loss_term_at(op, sample, each ? t : SFIT_LOSS_REDUCED, i - t * in_frame);
        sum += sfit_loss_of_term(op, &term);
    }
    return sum;
}

/* Once every stripe's sum is in the scratch: brings a sample's loss up to date. Until LOSS, that
 * of EACH is the sum over the steps so far. */
SFIT_LOSS_FUNCTION void sfit_loss_join(const sfit_op *op, int64_t sample) {
    double *loss = &((sfit_sample_result *)op->loss.results.data)[sample].loss;
    const int64_t stripes = sfit_loss_stripes(op);
    double sum = 0.0;
    for (int64_t stripe = 0; stripe < stripes; stripe++) {
        sum += ((const double *)op->scratch.data)[sample * stripes + stripe];
    }
    sum /= sfit_loss_frame_divisor(op, sample);
    if (op->kind == SFIT_OP_LOSS) {
        const bool gathered = op->loss.over_time == SFIT_OVER_EACH && sfit_loss_has_targets(op);
        *loss = gathered ? *loss * sfit_loss_time_weight(op, sample) : sum;
    } else if (stripes > 0) {
        *loss = op->at.first_step == 0 ? sum : *loss + sum;
    }
}

SFIT_LOSS_FUNCTION int64_t sfit_loss_place(const sfit_op *op, const sfit_loss_term *term) {
    const double own = sfit_loss_value(op, term, term->label);
    int64_t place = 0;
    for (int32_t c = 0; c < sfit_loss_classes(op); c++) {
        const double value = sfit_loss_value(op, term, c);
        place += value > own || (value == own && c < term->label) ? 1 : 0;
    }
    return place;
}

/* LOSS: all of a sample's result but the loss. */
SFIT_LOSS_FUNCTION void sfit_loss_classify(const sfit_op *op, int64_t sample) {
    sfit_sample_result *result = (sfit_sample_result *)op->loss.results.data + sample;
    result->score = 0.0F;
    result->predicted = 0;
    result->place = 0;
    if (sfit_pixels(&op->loss.x) == 1 && op->loss.reduced.data) {
        const sfit_loss_term term = sfit_loss_term_at(op, sample, SFIT_LOSS_REDUCED, 0);
        const sfit_softmax softmax = sfit_loss_softmax(op, &term);
        result->score = (float)(1.0 / softmax.sum);
        result->predicted = softmax.predicted;
        if (term.label >= 0 && term.label < sfit_loss_classes(op)) {
            result->place = sfit_loss_place(op, &term);
        }
    }
}

/* LOSS: one element of `predictions`. */
SFIT_LOSS_FUNCTION void sfit_loss_predict(const sfit_op *op, int64_t row) {
    const int32_t channels = op->loss.x.channels;
    const double *values = (const double *)op->loss.reduced.data + row * channels;
    int32_t best = 0;
    for (int32_t c = 1; c < channels; c++) {
        best = values[c] > values[best] ? c : best;
    }
    ((int32_t *)op->loss.predictions.data)[row] = best;
}

/* ---- LOSS_BACKWARD ------------------------------------------------------------------------- */

/* What the derivative of any of a sample's terms is multiplied by. */
SFIT_LOSS_FUNCTION double sfit_loss_gradient_factor(const sfit_op *op, int64_t sample) {
    const double scale = (double)((const sfit_control *)op->loss.control.data)->loss_scale;
    return sfit_loss_time_weight(op, sample) * scale /
           (sfit_loss_divisor(op) * sfit_loss_frame_divisor(op, sample));
}

/* Whether an element's gradient goes to a step of the whole of time. */
SFIT_LOSS_FUNCTION bool sfit_loss_reaches(const sfit_loss_args *a, int64_t element, int64_t step,
                                          int64_t length) {
    if (step >= length) {
        return false;
    }
    if (a->over_time == SFIT_OVER_MAX) {
        return step == ((const int32_t *)a->when.data)[element];
    }
    return a->over_time != SFIT_OVER_LAST || step == length - 1;
}

/* The derivative of a term by the value of class `c`. MSE needs no softmax. */
SFIT_LOSS_FUNCTION double sfit_loss_slope(const sfit_op *op, const sfit_loss_term *term,
                                          const sfit_softmax *s, int32_t c) {
    const sfit_loss_variant *v = &op->loss.variant;
    const double value = sfit_loss_value(op, term, c);
    const double target = sfit_loss_target(term, c);
    if (op->loss.type == SFIT_MSE) {
        return 2.0 * (value - target);
    }
    const double slope = s->mass * exp(value - s->largest) / s->sum - target;
    return v->pull > 0.0 ? (1.0 - v->pull) * slope + 2.0 * sfit_loss_pull(op) * (value - v->pull_to)
                         : slope;
}

/* One term's part of dx, for `steps` of the window from `first` on. EACH takes one at a time. */
SFIT_LOSS_FUNCTION void sfit_loss_backward(const sfit_op *op, int64_t sample, int64_t index,
                                           int64_t first, int64_t steps, double factor) {
    const sfit_loss_args *a = &op->loss;
    const int64_t length = sfit_loss_length(op, sample);
    const sfit_loss_term term = sfit_loss_term_at(
        op, sample, a->over_time == SFIT_OVER_EACH ? first : SFIT_LOSS_REDUCED, index);
    const bool mse = a->type == SFIT_MSE;
    const sfit_softmax unused = {0.0, 1.0, 0.0, 0.0, 0};
    const sfit_softmax s = mse ? unused : sfit_loss_softmax(op, &term);
    const int64_t channels = a->dx.channels;
    const int64_t population = sfit_loss_population(op);
    for (int32_t c = term.begin; c < term.end; c++) {
        const float gradient = (float)(sfit_loss_slope(op, &term, &s, c) * factor);
        for (int64_t channel = c * population; channel < (c + 1) * population; channel++) {
            for (int64_t t = first; t < first + steps; t++) {
                const int64_t row = (sample * a->dx.steps + t) * term.pixels + term.pixel;
                const bool reached = sfit_loss_reaches(a, term.row * channels + channel,
                                                       op->at.first_step + t, length);
                write_value(&a->dx, row * channels + channel, reached ? gradient : 0.0F,
                            op->accumulate);
            }
        }
    }
}

#endif
