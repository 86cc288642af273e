/* PyTorch's SGD, Adam and AdamW, gradient clipping and dynamic loss scaling, for every back end. */
#ifndef SFIT_EQUATIONS_OPTIMIZER_H
#define SFIT_EQUATIONS_OPTIMIZER_H

#include "kernels/tensor.h"

#include <math.h>

typedef enum sfit_optimizer_type {
    SFIT_SGD,
    SFIT_ADAM,
    SFIT_ADAMW
} sfit_optimizer_type;

typedef struct sfit_optimizer {
    sfit_optimizer_type type;
    double lr, weight_decay;
    double momentum, dampening; /* SGD */
    double beta1, beta2, eps;   /* Adam */
    double clip_norm;           /* 0: no clipping */
    bool nesterov, amsgrad, maximize;
} sfit_optimizer;

/* Buffers of state for each weight: SGD's velocity; Adam's two moments and AMSGrad's maximum. */
SFIT_INLINE int sfit_optimizer_moments(const sfit_optimizer *o) {
    if (o->type == SFIT_SGD) {
        return o->momentum != 0.0 ? 1 : 0;
    }
    return o->amsgrad ? 3 : 2;
}

/* One step's constants. With m the first moment and v the second:
 * m = keep1 * m + take1 * g, and v = keep2 * v + take2 * g * g. */
typedef struct sfit_update_rule {
    float gradient_factor; /* undoes the loss scale, clips, and turns the sign to maximise */
    float l2, shrink;      /* weight decay: added to the gradient, or applied to the weight */
    float keep1, take1, keep2, take2;
    float step_size, eps;
    float second_correction; /* 1 / sqrt(1 - beta2^updates) */
    int32_t nesterov;
} sfit_update_rule;

/* Lives on the device, so that no decision of a step needs the host. Starts as zeros, with
 * `loss_scale` set. */
typedef struct sfit_control {
    double squares;  /* of all gradients so far in this step, as scaled */
    int64_t updates; /* steps that were not skipped */
    float loss_scale;
    int32_t clean_steps; /* since the loss scale last changed */
    int32_t skip;        /* this step's gradients overflowed: leave the weights alone */
    sfit_update_rule rule;
    int32_t not_finite; /* an update has left a NaN or an infinity in a weight; never cleared */
    double lr;          /* that the rule was made with */
} sfit_control;

/* As torch.amp.GradScaler. */
#define SFIT_INITIAL_LOSS_SCALE 65536.0F
#define SFIT_LOSS_SCALE_GROWTH_STEPS 2000

SFIT_INLINE sfit_update_rule sfit_optimizer_rule(const sfit_optimizer *o, int64_t updates,
                                                 double gradient_factor) {
    const bool sgd = o->type == SFIT_SGD;
    const bool decoupled = o->type == SFIT_ADAMW;
    const double sgd_take = updates == 1 ? 1.0 : 1.0 - o->dampening;
    sfit_update_rule rule;
    rule.gradient_factor = (float)(o->maximize ? -gradient_factor : gradient_factor);
    rule.l2 = decoupled ? 0.0F : (float)o->weight_decay;
    rule.shrink = decoupled ? (float)(1.0 - o->lr * o->weight_decay) : 1.0F;
    rule.keep1 = (float)(sgd ? o->momentum : o->beta1);
    rule.take1 = (float)(sgd ? sgd_take : 1.0 - o->beta1);
    rule.keep2 = (float)o->beta2;
    rule.take2 = (float)(1.0 - o->beta2);
    rule.step_size = (float)(sgd ? o->lr : o->lr / (1.0 - pow(o->beta1, (double)updates)));
    rule.eps = (float)o->eps;
    rule.second_correction = sgd ? 1.0F : (float)(1.0 / sqrt(1.0 - pow(o->beta2, (double)updates)));
    rule.nesterov = o->nesterov;
    return rule;
}

/* Once a step, before its first update; with clipping or scaling, after its last gradient. */
SFIT_INLINE void sfit_control_advance(sfit_control *c, const sfit_optimizer *o, bool dynamic_scale,
                                      double correction) {
    const double scale = (double)c->loss_scale / (1.0 + correction);
    const double norm = sqrt(c->squares) / scale;
    c->squares = 0.0;
    c->skip = dynamic_scale && !(norm < (double)INFINITY);
    if (c->skip) {
        c->loss_scale *= 0.5F;
        c->clean_steps = 0;
        return;
    }
    if (dynamic_scale && ++c->clean_steps == SFIT_LOSS_SCALE_GROWTH_STEPS) {
        c->loss_scale *= 2.0F;
        c->clean_steps = 0;
    }
    const double clip = o->clip_norm > 0.0 ? fmin(1.0, o->clip_norm / (norm + 1e-6)) : 1.0;
    c->rule = sfit_optimizer_rule(o, ++c->updates, clip / scale);
    c->lr = o->lr;
}

/* The step's rule, for tensors that have `lr_factor` times its rate, and the decay in `o`. */
SFIT_INLINE sfit_update_rule sfit_group_rule(const sfit_control *c, const sfit_optimizer *o,
                                             double lr_factor) {
    const bool decoupled = o->type == SFIT_ADAMW;
    sfit_update_rule rule = c->rule;
    rule.step_size = (float)((double)rule.step_size * lr_factor);
    rule.l2 = decoupled ? 0.0F : (float)o->weight_decay;
    rule.shrink = decoupled ? (float)(1.0 - c->lr * lr_factor * o->weight_decay) : 1.0F;
    return rule;
}

SFIT_INLINE bool sfit_is_finite(float weight) {
    return fabsf(weight) < INFINITY;
}

/* These return the new weight. `velocity` and `largest` may be NULL. */
SFIT_INLINE float sfit_sgd_update(const sfit_update_rule *r, float weight, float gradient,
                                  float *velocity) {
    float direction = r->gradient_factor * gradient + r->l2 * weight;
    if (velocity) {
        *velocity = r->keep1 * *velocity + r->take1 * direction;
        direction = r->nesterov ? direction + r->keep1 * *velocity : *velocity;
    }
    return weight - r->step_size * direction;
}

SFIT_INLINE float sfit_adam_update(const sfit_update_rule *r, float weight, float gradient,
                                   float *first, float *second, float *largest) {
    const float g = r->gradient_factor * gradient + r->l2 * weight;
    *first = r->keep1 * *first + r->take1 * g;
    *second = r->keep2 * *second + r->take2 * g * g;
    float v = *second;
    if (largest) {
        v = *largest > v ? *largest : v;
        *largest = v;
    }
    return r->shrink * weight - r->step_size * *first / (sqrtf(v) * r->second_correction + r->eps);
}

#endif
