/* Every neuron type, for every back end. With fixed constants and one state, it is the recurrence
 *
 *     h = u + gain * x        the membrane that is compared with the threshold
 *     s = h >= fire_at
 *     u = decay * (hard_reset and s ? v_reset : h) + rest - s * subtract
 *
 * which folds a step's reset and the next step's decay into `u`. The rest are `unfolded`: see
 * sfit_neuron_state. Forward and replay must round alike, so kernels that use these are compiled
 * without floating-point contraction. */
#ifndef SFIT_EQUATIONS_NEURON_H
#define SFIT_EQUATIONS_NEURON_H

#include "kernels/equations/value.h"

#include <math.h>

typedef enum sfit_learned {
    SFIT_LEARNED_DECAY,   /* snnTorch's beta, or SpikingJelly's w */
    SFIT_LEARNED_SYNAPSE, /* snnTorch's alpha */
    SFIT_LEARNED_THRESHOLD,
    SFIT_LEARNED_KINDS
} sfit_learned;

typedef enum sfit_surrogate {
    SFIT_SURROGATE_ATAN,
    SFIT_SURROGATE_FAST_SIGMOID,
    SFIT_SURROGATE_SIGMOID,
    SFIT_SURROGATE_TRIANGLE,
    SFIT_SURROGATE_RECTANGLE
} sfit_surrogate;

typedef struct sfit_neuron {
    float gain, decay, rest;
    float initial; /* u or, if unfolded, v before the first step */
    float threshold;
    float fire_at; /* the threshold for a neuron that fires on >=, the next float for one on > */
    float subtract, v_reset;
    float hard_reset;     /* 1 or 0 */
    float reset_gradient; /* 1, or 0 if the reset is detached */
    float alpha;          /* how sharp the surrogate is: its alpha, its slope, or 1 / its width */
    sfit_surrogate surrogate;

    bool unfolded; /* what follows matters only then */
    bool has_synapse;
    bool resets_late;    /* by a v that is above the threshold when a step begins; detached */
    bool resets_at_once; /* by a spike, unless the step began with a late reset */
    bool silences;       /* a late reset makes h zero, input and all */
    bool subtracts;      /* `subtract` is the threshold */
    bool learns_leak;    /* the learned value is the logit of 1 - decay, not the decay */
    bool decays_input;   /* `gain` is 1 - decay; never with a synapse */
    float synapse;       /* the current's decay */
} sfit_neuron;

/* The floats that one neuron hands from step to step. */
SFIT_INLINE int32_t sfit_neuron_states(const sfit_neuron *n) {
    return n->has_synapse ? 2 : 1;
}

SFIT_EQUATION sfit_value sfit_neuron_charge(const sfit_neuron *n, sfit_value u, sfit_value x) {
    return u + n->gain * x;
}

SFIT_EQUATION sfit_mask sfit_neuron_fire(const sfit_neuron *n, sfit_value h) {
    return sfit_at_least(h, sfit_all(n->fire_at));
}

/* `reset` where a spike makes a hard reset, and `otherwise` elsewhere. */
SFIT_EQUATION sfit_value sfit_neuron_if_hard(const sfit_neuron *n, sfit_mask s, float reset,
                                             sfit_value otherwise) {
    return sfit_choose(sfit_both(s, sfit_every(n->hard_reset != 0.0F)), sfit_all(reset), otherwise);
}

SFIT_EQUATION sfit_value sfit_neuron_leak(const sfit_neuron *n, sfit_value h, sfit_mask s) {
    const sfit_value u = n->decay * sfit_neuron_if_hard(n, s, n->v_reset, h) + n->rest;
    return sfit_choose(s, u - n->subtract, u);
}

/* The derivative that stands in for the spike's. */
SFIT_EQUATION sfit_value sfit_neuron_surrogate(const sfit_neuron *n, sfit_value h) {
    if (n->surrogate == SFIT_SURROGATE_ATAN) {
        const sfit_value x = 1.57079632679F * n->alpha * (h - n->threshold);
        return 0.5F * n->alpha / (1.0F + x * x);
    }
    const sfit_value x = n->alpha * sfit_magnitude(h - n->threshold);
    if (n->surrogate == SFIT_SURROGATE_FAST_SIGMOID) {
        return 1.0F / ((1.0F + x) * (1.0F + x));
    }
    if (n->surrogate == SFIT_SURROGATE_SIGMOID) {
        const sfit_value e = sfit_exp_minus(x);
        return n->alpha * e / ((1.0F + e) * (1.0F + e));
    }
    if (n->surrogate == SFIT_SURROGATE_TRIANGLE) {
        return sfit_choose(sfit_at_least(x, sfit_all(1.0F)), sfit_all(0.0F), n->alpha * (1.0F - x));
    }
    return sfit_choose(sfit_at_least(x, sfit_all(0.5F)), sfit_all(0.0F), sfit_all(n->alpha));
}

/* dL/dh from dL/ds and the next step's dL/du. The result is also this step's dL/du, and `gain`
 * times it is dL/dx. `slope` is the surrogate at h. */
SFIT_EQUATION sfit_value sfit_neuron_backward_by(const sfit_neuron *n, sfit_value h,
                                                 sfit_value slope, sfit_value ds, sfit_value du) {
    const sfit_value du_ds = n->reset_gradient * n->hard_reset * n->decay * (n->v_reset - h) -
                             n->reset_gradient * n->subtract;
    const sfit_value du_dh =
        sfit_neuron_if_hard(n, sfit_neuron_fire(n, h), 0.0F, sfit_all(n->decay));
    return (ds + du * du_ds) * slope + du * du_dh;
}

SFIT_EQUATION sfit_value sfit_neuron_backward(const sfit_neuron *n, sfit_value h, sfit_value ds,
                                              sfit_value du) {
    return sfit_neuron_backward_by(n, h, sfit_neuron_surrogate(n, h), ds, du);
}

/* Whether truncation stops the gradient that would enter `step`, an index in the whole of time,
 * from the step after it. */
SFIT_INLINE bool sfit_neuron_is_cut_after(int64_t step, int64_t truncate) {
    return truncate > 0 && (step + 1) % truncate == 0;
}

/* ---- Unfolded neurons ---------------------------------------------------------------------- */

/* These keep what the libraries keep: the membrane before its decay, which a learned decay needs
 * for its gradient, and the synaptic current. Without a synapse `current` is ignored. */
typedef struct sfit_neuron_state {
    sfit_value v, current;
} sfit_neuron_state;

SFIT_EQUATION sfit_mask sfit_neuron_late(const sfit_neuron *n, sfit_value v) {
    return sfit_both(sfit_neuron_fire(n, v), sfit_every(n->resets_late));
}

SFIT_EQUATION sfit_value sfit_neuron_unless_silenced(const sfit_neuron *n, sfit_mask late,
                                                     sfit_value value) {
    return sfit_choose(sfit_both(late, sfit_every(n->silences)), sfit_all(0.0F), value);
}

/* How many resets follow at once. A late reset with no spike after it is taken back: -1. */
SFIT_EQUATION sfit_value sfit_neuron_resets(const sfit_neuron *n, sfit_value h, sfit_mask late) {
    const float one = n->resets_at_once ? 1.0F : 0.0F;
    return sfit_where(sfit_neuron_fire(n, h), one) - sfit_where(late, one);
}

/* What one of them adds to h. */
SFIT_EQUATION sfit_value sfit_neuron_jump(const sfit_neuron *n, sfit_value h) {
    return n->hard_reset * (n->v_reset - h) - n->subtract;
}

/* One step. Returns h. */
SFIT_EQUATION sfit_value sfit_neuron_advance(const sfit_neuron *n, sfit_neuron_state *state,
                                             sfit_value x) {
    const sfit_mask late = sfit_neuron_late(n, state->v);
    state->current = n->has_synapse ? n->synapse * state->current + x : x;
    const sfit_value h = sfit_neuron_unless_silenced(
        n, late, sfit_neuron_charge(n, sfit_neuron_leak(n, state->v, late), state->current));
    state->v = h + sfit_neuron_resets(n, h, late) * sfit_neuron_jump(n, h);
    return h;
}

/* What the way back needs of a step. */
typedef struct sfit_neuron_record {
    sfit_neuron_state before;
    sfit_value x, h;
} sfit_neuron_record;

/* Takes `d`, the state's gradient, one step back, given those of the step's spike and of its h as
 * outputs. Returns dL/dx, and adds to `sums` the gradients of the constants that this step used. */
SFIT_EQUATION sfit_value sfit_neuron_retreat(const sfit_neuron *n, sfit_neuron_record step,
                                             sfit_value ds, sfit_value dh, sfit_neuron_state *d,
                                             sfit_value sums[SFIT_LEARNED_KINDS]) {
    const sfit_mask late = sfit_neuron_late(n, step.before.v);
    const sfit_value resets = sfit_neuron_resets(n, step.h, late);
    const float through_reset = n->resets_at_once ? n->reset_gradient : 0.0F;
    const sfit_value by_spike = (ds + through_reset * d->v * sfit_neuron_jump(n, step.h)) *
                                sfit_neuron_surrogate(n, step.h);
    dh = sfit_neuron_unless_silenced(n, late,
                                     dh + by_spike + d->v * (1.0F - n->hard_reset * resets));

    const sfit_value decayed = sfit_neuron_if_hard(n, late, n->v_reset, step.before.v) - n->v_reset;
    const sfit_value by_subtraction = resets * d->v + sfit_where(late, 1.0F) * dh;
    sums[SFIT_LEARNED_DECAY] += dh * (n->decays_input ? decayed - step.x : decayed);
    sums[SFIT_LEARNED_THRESHOLD] -= n->subtracts ? by_spike + by_subtraction : by_spike;
    d->v = dh * sfit_neuron_if_hard(n, late, 0.0F, sfit_all(n->decay));

    sfit_value dx = n->gain * dh;
    if (n->has_synapse) {
        dx += d->current;
        sums[SFIT_LEARNED_SYNAPSE] += dx * step.before.current;
        d->current = n->synapse * dx;
    }
    return dx;
}

/* ---- Learned constants --------------------------------------------------------------------- */

SFIT_INLINE float sfit_neuron_clamp(float decay) {
    return decay < 0.0F ? 0.0F : (decay > 1.0F ? 1.0F : decay);
}

SFIT_INLINE float sfit_neuron_logistic(float w) {
    return 1.0F / (1.0F + expf(-w));
}

/* The neuron with those of `learned` that are given in place of its constants. */
SFIT_INLINE sfit_neuron sfit_neuron_with(sfit_neuron n,
                                         const sfit_tensor learned[SFIT_LEARNED_KINDS]) {
    const float *decay = (const float *)learned[SFIT_LEARNED_DECAY].data;
    const float *synapse = (const float *)learned[SFIT_LEARNED_SYNAPSE].data;
    const float *threshold = (const float *)learned[SFIT_LEARNED_THRESHOLD].data;
    if (decay && n.learns_leak) {
        const float leak = sfit_neuron_logistic(*decay);
        n.decay = 1.0F - leak;
        n.rest = leak * n.v_reset;
        n.gain = n.decays_input ? leak : n.gain;
    } else if (decay) {
        n.decay = sfit_neuron_clamp(*decay);
    }
    if (synapse) {
        n.synapse = sfit_neuron_clamp(*synapse);
    }
    if (threshold) { /* only snnTorch learns it, and fires on > */
        n.threshold = *threshold;
        n.fire_at = nextafterf(*threshold, INFINITY);
        n.subtract = n.subtracts ? *threshold : 0.0F;
    }
    return n;
}

/* Adds the total of one of sfit_neuron_retreat's sums to the gradient of what is learned. */
SFIT_INLINE void sfit_neuron_add_gradient(const sfit_neuron *n, int kind,
                                          const sfit_tensor *learned, double sum,
                                          const sfit_tensor *gradient) {
    const float value = *(const float *)learned->data;
    if (kind == SFIT_LEARNED_DECAY && n->learns_leak) {
        sum *= -(double)(sfit_neuron_logistic(value) * sfit_neuron_logistic(-value));
    } else if (kind != SFIT_LEARNED_THRESHOLD && sfit_neuron_clamp(value) != value) {
        return;
    }
    *(float *)gradient->data += (float)sum;
}

#endif
