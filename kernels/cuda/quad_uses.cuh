/* What the fast backward kernels make of each step's dL/dh: a norm's sums, a norm's dz, or the dz
 * and the bias's gradient of a neuron without one. The neuron's gain, which turns dL/dh into the
 * gradient at the norm's output, is folded into constants or applied after summing. */
#ifndef SFIT_KERNELS_CUDA_QUAD_USES_CUH
#define SFIT_KERNELS_CUDA_QUAD_USES_CUH

#include "kernels/cuda/quad_table.cuh"
#include "kernels/cuda/totals.cuh"
#include "kernels/equations/norm.h"

struct quad_use_args : quad_args {
    double *partials;     /* [stripes][groups][2][channels], or for a bias [stripes][channels] */
    float unit, per_unit; /* of the gradients that are carried back: see quick_surrogate */
    float gain;           /* the neuron's, times the unit */
    float share;          /* sfit_norm_share, unless that depends on `alive` */
    bool accumulate;
};

/* The moments at which a use need not act. The whole block comes to those that end something. */
struct quad_use {
    SFIT_DEVICE_FUNCTION void prepare(const quad_use_args & /*args*/, const quad_thread & /*me*/,
                                      const table_rows & /*rows*/, const pair_norm & /*norm*/) {}
    SFIT_DEVICE_FUNCTION void end_segment(const quad_use_args & /*args*/,
                                          const quad_thread & /*me*/, int /*segments_after*/) {}
    SFIT_DEVICE_FUNCTION void end_block(const quad_use_args & /*args*/,
                                        const quad_thread & /*me*/) {}
};

/* CELL_SUMS. Each thread has sums of its own in shared memory, so a step needs no barrier. They are
 * of dh and dh * z: the mean and the deviation can wait until the block adds them up. */
template <typename F>
class quad_sums : public quad_use {
  public:
    SFIT_DEVICE_FUNCTION quad_sums(const quad_use_args & /*args*/, const quad_thread & /*me*/) {
        __shared__ sums table[PAGE * THREADS];
        column = in_register(&table[thread_in_block()]);
        SFIT_UNROLLED(row, PAGE) {
            column[row * THREADS] = {};
        }
    }

    SFIT_DEVICE_FUNCTION void begin_quad(const quad_use_args & /*args*/, const quad &q) {
        is_busy = q.is_busy;
    }

    SFIT_DEVICE_FUNCTION void take(const quad_thread & /*me*/, int row, const raw_pairs<PLACES> &z,
                                   const quad_values &dh) {
        if (is_busy) {
            sums mine = column[row * THREADS];
            SFIT_FOR_NEURONS(p, c) {
                mine.plain[c] += dh.at[p][c];
                mine.times_z[c] = fmaf(dh.at[p][c], half_of<F>(z.at[p], c), mine.times_z[c]);
            }
            column[row * THREADS] = mine;
        }
    }

    SFIT_DEVICE_FUNCTION void end_segment(const quad_use_args &args, const quad_thread &me,
                                          int segments_after) {
        const int page = page_of(args, segments_after);
        const bool is_last = segments_after == args.segments - 1;
        if (turns_pages(args) && (is_last || page_of(args, segments_after + 1) != page)) {
            add_up(args, me, page);
        }
    }

    SFIT_DEVICE_FUNCTION void end_quad(const quad_use_args &args, const quad_thread & /*me*/,
                                       const quad & /*q*/, const quad_values & /*du*/) {
        has_partials = turns_pages(args);
    }

    SFIT_DEVICE_FUNCTION void end_block(const quad_use_args &args, const quad_thread &me) {
        if (!turns_pages(args)) {
            add_up(args, me, 0);
        }
    }

  private:
    struct alignas(16) sums {
        float plain[PAIR], times_z[PAIR];
    };

    static SFIT_DEVICE_FUNCTION bool turns_pages(const quad_use_args &args) {
        return page_of(args, args.segments - 1) > 0;
    }

    /* Those of every level, which it clears. There are always at least four levels. */
    [[nodiscard]] SFIT_DEVICE_FUNCTION sums collect(const quad_use_args &args,
                                                    const quad_thread &me,
                                                    const table_rows &rows) const {
        sums *part = column - me.level * args.lanes + rows.first * THREADS;
        sums total = {};
#pragma unroll 1
        for (int left = rows.count * me.depth; left > 0; left -= 4) {
            SFIT_UNROLLED(level, 4) {
                SFIT_UNROLLED(c, PAIR) {
                    total.plain[c] += part->plain[c];
                    total.times_z[c] += part->times_z[c];
                }
                *part = {};
                part += args.lanes;
            }
        }
        return total;
    }

    /* Before it sums again the block turns a page, so it needs no second barrier here. */
    SFIT_DEVICE_FUNCTION void add_up(const quad_use_args &args, const quad_thread &me, int page) {
        const int channels = args.cell.z.channels;
        const float gain = args.gain;
        double *stripe =
            args.partials + me.stripe * sfit_cuda_cell_groups(&args.cell) * 2 * channels;
        __syncthreads();
        for_my_rows(args, me, page, [&](const table_rows &rows) {
            const sums total = collect(args, me, rows);
            pair_norm norm;
            load_statistics(args, me, rows.group, norm);
            double *of_d = stripe + in_group(args, me, rows.group);
            double *of_d_xhat = of_d + channels;
            SFIT_UNROLLED(c, PAIR) {
                const float centred = fmaf(-norm.mean[c], total.plain[c], total.times_z[c]);
                of_d[c] = (has_partials ? of_d[c] : 0.0) + gain * total.plain[c];
                of_d_xhat[c] = (has_partials ? of_d_xhat[c] : 0.0) +
                               gain * norm.inverse_deviation[c] * centred;
            }
        });
    }

    sums *column;
    bool is_busy = false, has_partials = false;
};

/* What CELL_BACKWARD's two uses share. They write dz from the last step to the first. */
template <typename F>
class quad_writer : public quad_use {
  public:
    SFIT_DEVICE_FUNCTION void begin_quad(const quad_use_args &args, const quad &q) {
        char *first = args.z.first(args.cell.dz.data, q, q.channel * sizeof(uint16_t));
        last_written =
            first + uint64_t{args.z.reach.step} * static_cast<unsigned>(args.cell.y.steps);
        is_busy = q.is_busy;
    }

    SFIT_DEVICE_FUNCTION void end_quad(const quad_use_args &args, const quad_thread & /*me*/,
                                       const quad &q, const quad_values &du) {
        store_quad_state(args, q, args.cell.carry, du, args.unit);
    }

  protected:
    SFIT_DEVICE_FUNCTION void write(const quad_thread &me, const quad_values &dz) {
        last_written -= me.z.step;
        SFIT_UNROLLED(p, PLACES) {
            const float *pair = dz.at[p];
            store_if(is_busy, me.z.beside(last_written, p),
                     F::storage == SFIT_F16 ? f16_pair(pair[0], pair[1])
                                            : bf16_pair(pair[0], pair[1]));
        }
    }

    char *last_written = nullptr;
    bool is_busy = false;
};

/* With a norm, sfit_norm_backward comes to dh times a scale, plus a line in z. */
template <typename F>
class quad_norm_writer : public quad_writer<F> {
  public:
    SFIT_DEVICE_FUNCTION quad_norm_writer(const quad_use_args & /*args*/, const quad_thread &me) {
        __shared__ affine_pair all_lines[PAGE * SFIT_CUDA_WARP];
        __shared__ scale_pair all_scales[PAGE * SFIT_CUDA_WARP];
        lines = in_register(&all_lines[me.lane]);
        scales = in_register(&all_scales[me.lane]);
    }

    SFIT_DEVICE_FUNCTION void prepare(const quad_use_args &args, const quad_thread &me,
                                      const table_rows &rows, const pair_norm &norm) {
        const sfit_cell_args &cell = args.cell;
        scale_pair slope;
        SFIT_UNROLLED(c, PAIR) {
            slope.of[c] = norm.gamma[c] * norm.inverse_deviation[c];
        }
        affine_pair line = {};
        if (cell.sums.data) {
            const double *of_d =
                static_cast<const double *>(cell.sums.data) + in_group(args, me, rows.group);
            const double *of_d_xhat = of_d + cell.z.channels;
            const float share = cell.alive.data ? share_of(args, rows.group) : args.share;
            SFIT_UNROLLED(c, PAIR) {
                const float factor = -share * slope.of[c];
                const float scale =
                    factor * norm.inverse_deviation[c] * static_cast<float>(of_d_xhat[c]);
                line.of[c] = {scale,
                              fmaf(-norm.mean[c], scale, factor * static_cast<float>(of_d[c]))};
            }
        }
        fill_rows(lines, rows, line);
        fill_rows(scales, rows, scale_pair{{args.gain * slope.of[0], args.gain * slope.of[1]}});
    }

    SFIT_DEVICE_FUNCTION void take(const quad_thread &me, int row, const raw_pairs<PLACES> &z,
                                   const quad_values &dh) {
        const scale_pair scale = scales[row * SFIT_CUDA_WARP];
        const affine_pair line = lines[row * SFIT_CUDA_WARP];
        quad_values dz;
        SFIT_FOR_NEURONS(p, c) {
            dz.at[p][c] = fmaf(dh.at[p][c], scale.of[c], line.of[c](half_of<F>(z.at[p], c)));
        }
        this->write(me, dz);
    }

  private:
    struct alignas(8) scale_pair {
        float of[PAIR];
    };

    static SFIT_DEVICE_FUNCTION float share_of(const quad_use_args &args, int group) {
        const sfit_cell_args &cell = args.cell;
        const auto count = static_cast<float>(
            sfit_norm_count(&cell.z, cell.per_step, &cell.alive, &args.at, group));
        return count > 0.0F ? fast_reciprocal(count) : 0.0F;
    }

    affine_pair *lines;
    scale_pair *scales;
};

/* Without one, the sum of dz over time serves both a z of one step and the bias. */
template <typename F>
class quad_plain_writer : public quad_writer<F> {
  public:
    SFIT_DEVICE_FUNCTION quad_plain_writer(const quad_use_args &args, const quad_thread & /*me*/)
        : gain(in_register(args.gain)) {}

    SFIT_DEVICE_FUNCTION void take(const quad_thread &me, int /*row*/,
                                   const raw_pairs<PLACES> & /*z*/, const quad_values &dh) {
        quad_values dz;
        SFIT_FOR_NEURONS(p, c) {
            dz.at[p][c] = gain * dh.at[p][c];
            over_time.at[p][c] += dz.at[p][c];
        }
        if (me.z.step != 0) {
            this->write(me, dz);
        }
    }

    SFIT_DEVICE_FUNCTION void end_quad(const quad_use_args &args, const quad_thread &me,
                                       const quad &q, const quad_values &du) {
        quad_writer<F>::end_quad(args, me, q, du);
        SFIT_FOR_NEURONS(p, c) {
            of_bias[c] += q.is_busy ? over_time.at[p][c] : 0.0F;
        }
        if (args.accumulate && q.is_busy) { /* only a z of one step comes here with that */
            const raw_pairs<PLACES> before = load_pairs<PLACES>(me.z, this->last_written);
            SFIT_FOR_NEURONS(p, c) {
                over_time.at[p][c] += half_of<F>(before.at[p], c);
            }
        }
        if (me.z.step == 0) {
            this->write(me, over_time);
        }
        over_time = {};
    }

    SFIT_DEVICE_FUNCTION void end_block(const quad_use_args &args, const quad_thread &me) {
        if (!args.cell.bias_gradient.data) {
            return;
        }
        SFIT_UNROLLED(c, PAIR) {
            const double sum = sum_in_block(of_bias[c], args.lanes);
            if (me.level == 0 && me.has_channels) {
                args.partials[int64_t{me.stripe} * args.cell.z.channels + me.channel + c] = sum;
            }
        }
    }

  private:
    float gain;
    quad_values over_time = {};
    float of_bias[PAIR] = {};
};

#endif
