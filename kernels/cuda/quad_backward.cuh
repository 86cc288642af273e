/* The fast CELL_SUMS and CELL_BACKWARD kernels: the way back through time. See quad.cuh.
 *
 * As in the general kernels, a long sequence is first run forward to find each segment's starting
 * state. A segment's z and membranes then stay in registers from its replay to its way back. What
 * becomes of dL/dh is up to one of the classes in quad_uses.cuh. */
#ifndef SFIT_KERNELS_CUDA_QUAD_BACKWARD_CUH
#define SFIT_KERNELS_CUDA_QUAD_BACKWARD_CUH

#include "kernels/cuda/quad_uses.cuh"

/* Each surrogate around one fast reciprocal, which is off by one unit in the last place at most.
 * No spike depends on it, so a replay is not touched.
 *
 * With x = |h - threshold|, atan's and the fast sigmoid's are both 1 / (a x^2 + b x + c). The
 * sigmoid's is alpha (r - r^2) with r = 1 / (1 + exp(alpha x)), in which nothing cancels since r is
 * at most a half. That alpha is left out here: gradients are carried back in units of it. */
struct quick_surrogate {
    float offset, a, b, c;

    [[nodiscard]] SFIT_DEVICE_FUNCTION float rational(float h) const {
        const float x = fabsf(h + offset);
        return fast_reciprocal(fmaf(fmaf(a, x, b), x, c));
    }

    /* Here a turns h into a power of 2. */
    [[nodiscard]] SFIT_DEVICE_FUNCTION float sigmoid(float h) const {
        const float r = fast_reciprocal(1.0F + fast_exp2(fabsf(fmaf(h, a, offset))));
        return fmaf(-r, r, r);
    }
};

static inline quick_surrogate quick_surrogate_of(const sfit_neuron &n) {
    if (n.surrogate == SFIT_SURROGATE_ATAN) {
        const float half_pi_squared = 4.93480220054F;
        return {-n.threshold, half_pi_squared * n.alpha, 0.0F, 2.0F / n.alpha};
    }
    if (n.surrogate == SFIT_SURROGATE_FAST_SIGMOID) {
        return {-n.threshold, n.alpha * n.alpha, 2.0F * n.alpha, 1.0F};
    }
    const float steepness = 1.44269504089F * n.alpha;
    return {-steepness * n.threshold, steepness, 0.0F, 0.0F};
}

struct fused_derivatives {
    quick_surrogate surrogate;
    affine du_ds;     /* from h: what a spike does to the next u, unless that is detached */
    float forgets_at; /* the h from which a hard reset cuts u off from it, or a NaN */
    bool is_sigmoid;
    float one = 1.0F;
};

struct quad_backward_args : quad_use_args {
    fused_derivatives derivatives;
    raw_vector *checkpoints;  /* [segments - 2][2][threads in the grid] */
    int last_cut, cut_period; /* the steps that truncation cuts off from the next; -1: none */
};

/* What the way back carries from step to step. */
struct quad_gradient {
    quad_values du;
    int next_cut;
};

/* The first place that fired takes its window's gradient or, if none did, the first place. */
template <typename F>
SFIT_DEVICE_FUNCTION quad_values spike_gradients(const fused_neuron &n, const quad_values &h,
                                                 const raw_pairs<F::outputs> &dy) {
    quad_values ds;
    if constexpr (F::pools) {
        SFIT_UNROLLED(c, PAIR) {
            float left = half_of<F>(dy.at[0], c);
            const bool first_fired = n.fires(h.at[0][c]);
            SFIT_UNROLLED(later, PLACES - 1) {
                const bool takes = !first_fired && n.fires(h.at[later + 1][c]);
                ds.at[later + 1][c] = takes ? left : 0.0F;
                left = takes ? 0.0F : left;
            }
            ds.at[0][c] = left;
        }
    } else {
        SFIT_FOR_NEURONS(p, c) {
            ds.at[p][c] = half_of<F>(dy.at[p], c);
        }
    }
    return ds;
}

/* One test keeps both of these out of the usual step. */
static SFIT_DEVICE_FUNCTION void add_irregularities(const quad_backward_args &args, int step,
                                                    quad_values &ds, quad_values &du,
                                                    quad_gradient &g) {
    if (step == g.next_cut) {
        du = {};
        g.next_cut -= args.cut_period;
    }
    const auto *of_rate = static_cast<const float *>(args.cell.rate_gradient.data);
    const float rate = of_rate ? *of_rate : 0.0F;
    SFIT_FOR_NEURONS(p, c) {
        ds.at[p][c] += rate;
    }
}

/* dL/dh, which is also this step's du: sfit_neuron_backward, fused. */
static SFIT_DEVICE_FUNCTION quad_values retreat_quad(const fused_derivatives &by, float decay,
                                                     const quad_values &h, const quad_values &ds,
                                                     const quad_values &du) {
    quad_values slope;
    if (by.is_sigmoid) {
        SFIT_FOR_NEURONS(p, c) {
            slope.at[p][c] = by.surrogate.sigmoid(h.at[p][c]);
        }
    } else {
        SFIT_FOR_NEURONS(p, c) {
            slope.at[p][c] = by.surrogate.rational(h.at[p][c]);
        }
    }
    quad_values dh;
    SFIT_FOR_NEURONS(p, c) {
        const float next = du.at[p][c];
        const float by_spike = fmaf(next, by.du_ds(h.at[p][c]), ds.at[p][c]) * slope.at[p][c];
        dh.at[p][c] = h.at[p][c] >= by.forgets_at ? by_spike : fmaf(next, decay, by_spike);
    }
    return dh;
}

/* Brings u to the start of a segment, or saves it there on the way out. */
static SFIT_DEVICE_FUNCTION void enter_quad_segment(const quad_backward_args &args, const quad &q,
                                                    int visit, int segment, quad_values &u) {
    if (segment == 0) {
        u = load_quad_state(args, q, args.cell.state_in, args.cell.neuron.initial);
    }
    if (segment == 0 || visit == 0) {
        return;
    }
    const int64_t threads = int64_t{args.tiles.value * args.stripes} * THREADS;
    SFIT_UNROLLED(half, 2) {
        raw_vector *saved =
            args.checkpoints + ((segment - 1) * 2 + half) * threads + thread_in_grid();
        raw_vector vector;
        if (visit < 0) {
            SFIT_UNROLLED(i, 4) {
                vector.at[i] = __float_as_uint(u.at[2 * half + i / PAIR][i % PAIR]);
            }
            store_aligned(saved, vector);
        } else {
            vector = load_aligned<raw_vector>(saved);
            SFIT_UNROLLED(i, 4) {
                u.at[2 * half + i / PAIR][i % PAIR] = __uint_as_float(vector.at[i]);
            }
        }
    }
}

/* One segment of one quad. */
template <typename F>
struct quad_segment {
    time_span span;
    int row; /* of its first tick, in the tables */
    segment_pairs<PLACES> z;
    segment_pairs<F::outputs> dy;
    quad_values h[SEGMENT];

    SFIT_DEVICE_FUNCTION void replay(const quad_thread &me, const drive_table &drives,
                                     quad_values &u) {
        for_ticks(span, [&](int tick) {
            h[tick] = advance_quad<F>(me.neuron, drives.at(row + tick), z.of[tick], u);
        });
    }

    template <typename Use>
    SFIT_DEVICE_FUNCTION void go_back(const quad_backward_args &args, const quad_thread &me,
                                      const fused_derivatives &by, quad_gradient &g,
                                      Use &use) const {
        const bool is_irregular = g.next_cut >= span.begin || args.cell.rate_gradient.data;
        /* A step reads one du and writes the other, which saves copying it. Either may be read
         * first. A product with 1 keeps the compiler from making the two into one again. */
        quad_values turns[2] = {g.du, {}};
        SFIT_FOR_NEURONS(p, c) {
            turns[1].at[p][c] = g.du.at[p][c] * by.one;
        }
        for_ticks_backward(span, [&](int tick) {
            quad_values &du = turns[(tick + 1) % 2];
            quad_values &dh = turns[tick % 2];
            quad_values ds = spike_gradients<F>(me.neuron, h[tick], dy.of[tick]);
            if (is_irregular) {
                add_irregularities(args, span.begin + tick, ds, du, g);
            }
            dh = retreat_quad(by, me.neuron.if_silent.scale, h[tick], ds, du);
            use.take(me, row + tick, z.of[tick], dh);
        });
        g.du = turns[0];
    }
};

/* Visits below 0 run forward through every segment but the last; the rest come back. */
template <typename F, template <typename> class Use>
static SFIT_KERNEL quad_backward_kernel(const quad_backward_args args) {
    const quad_thread me = this_quad_thread(args);
    const quick_surrogate &s = args.derivatives.surrogate;
    const fused_derivatives by = {
        {in_register(s.offset), in_register(s.a), in_register(s.b), in_register(s.c)},
        in_register(args.derivatives.du_ds),
        in_register(args.derivatives.forgets_at),
        args.derivatives.is_sigmoid,
        in_register(args.derivatives.one)};
    drive_table drives(me);
    Use<F> use(args, me);
    for_quads(args, me, [&](const quad &q) {
        char *z =
            global_in_register(args.z.first(args.cell.z.data, q, q.channel * sizeof(uint16_t)));
        char *dy =
            global_in_register(args.y.first(args.cell.y.data, q, q.channel * sizeof(uint16_t)));
        quad_gradient g = {load_quad_state(args, q, args.cell.carry, 0.0F, args.per_unit),
                           args.last_cut};
        quad_values u = {};
        use.begin_quad(args, q);
#pragma unroll 1
        for (int visit = 1 - args.segments; visit < args.segments; visit++) {
            const int after = visit < 0 ? -visit : visit;
            quad_segment<F> segment;
            segment.span = span_of(args, after);
            segment.row = first_row_of(args, after, segment.span);
            segment.z.load(me.z, z, segment.span);
            if (visit >= 0) {
                segment.dy.load(me.y, dy, segment.span);
            }
            enter_quad_segment(args, q, visit, args.segments - 1 - after, u);
            drives.turn_to(args, me, page_of(args, after),
                           [&](const table_rows &rows, const pair_norm &norm) {
                               if (visit > -PAGE / SEGMENT ||
                                   !args.per_step) { /* the page stays for the way back */
                                   use.prepare(args, me, rows, norm);
                               }
                           });
            segment.replay(me, drives, u);
            if (visit >= 0) {
                segment.go_back(args, me, by, g, use);
                use.end_segment(args, me, after);
            }
        }
        use.end_quad(args, me, q, g.du);
    });
    use.end_block(args, me);
}

static inline quad_backward_args quad_backward_args_for(const sfit_op *op) {
    const sfit_cell_args &cell = op->cell;
    const sfit_neuron &n = cell.neuron;
    const float unit = n.surrogate == SFIT_SURROGATE_SIGMOID ? n.alpha : 1.0F;
    const float of_reset = unit * n.reset_gradient * n.hard_reset * n.decay;
    const int64_t steps = cell.y.steps;
    const int64_t last_cut =
        cell.truncate > 0 ? sfit_max(steps - 1 - (op->at.first_step + steps) % cell.truncate, -1)
                          : -1;
    const double share = cell.alive.data ? 0.0 : sfit_norm_share(&cell, &op->at, 0);
    char *scratch = static_cast<char *>(op->scratch.data);
    return {{quad_args_for(op), reinterpret_cast<double *>(scratch), unit, 1.0F / unit,
             unit * n.gain, static_cast<float>(share), op->accumulate},
            {quick_surrogate_of(n),
             {-of_reset, of_reset * n.v_reset - unit * n.reset_gradient * n.subtract},
             n.hard_reset != 0.0F ? n.fire_at : NAN,
             n.surrogate == SFIT_SURROGATE_SIGMOID},
            reinterpret_cast<raw_vector *>(scratch + sfit_cuda_quad_scratch_for(op).checkpoints),
            static_cast<int>(last_cut),
            static_cast<int>(sfit_min(cell.truncate, steps))};
}

template <template <typename> class Use>
static cudaError_t launch_quad_backward(const sfit_op *op, cudaStream_t stream) {
    const quad_backward_args args = quad_backward_args_for(op);
    return with_quad_form(op->cell, [&](auto form) {
        return launch_blocks(quad_backward_kernel<decltype(form), Use>, quad_blocks(args), stream,
                             args);
    });
}

#endif
