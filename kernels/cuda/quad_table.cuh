/* The fast cell kernels' constants for each channel, and the step forward that uses them.
 *
 * A block works the constants out once, into a table in shared memory with a row for each tick. A
 * step then gets them in one instruction, whether they came from a norm, a bias or neither. The
 * table has room for a *page* of two segments. Only a longer sequence with statistics for each step
 * has to turn pages, and so pay for barriers. */
#ifndef SFIT_KERNELS_CUDA_QUAD_TABLE_CUH
#define SFIT_KERNELS_CUDA_QUAD_TABLE_CUH

#include "kernels/cuda/quad.cuh"

constexpr int PAGE = 2 * SEGMENT;

/* One access of shared memory. */
struct alignas(16) affine_pair {
    affine of[PAIR];
};

struct pair_norm {
    float mean[PAIR], inverse_deviation[PAIR], gamma[PAIR], beta[PAIR];
};

/* Some rows of the table that share a group of statistics. */
struct table_rows {
    int first, count, group;
};

/* Pages are counted from the end of time, like segments. */
static SFIT_DEVICE_FUNCTION int page_of(const quad_args &args, int segments_after) {
    return (segments_after >> 1) * args.per_step;
}

static SFIT_DEVICE_FUNCTION int first_row_of(const quad_args &args, int segments_after,
                                             const time_span &span) {
    return (PAGE - (segments_after & 1) * SEGMENT - span.count) * args.per_step;
}

/* Shares a page's rows among the block's levels: calls take(table_rows). */
template <typename Take>
SFIT_DEVICE_FUNCTION void for_my_rows(const quad_args &args, const quad_thread &me, int page,
                                      const Take &take) {
    const int begin = args.per_step ? args.cell.y.steps - (page + 1) * PAGE : 0;
    const int end = !me.has_channels ? 0 : (args.per_step ? PAGE : 1);
#pragma unroll 1
    for (int row = (begin < 0 ? -begin : 0) + me.level; row < end; row += me.depth) {
        take(table_rows{row, args.per_step ? 1 : SEGMENT, begin + row});
    }
}

/* Into one thread's column of a table. */
template <typename T>
SFIT_DEVICE_FUNCTION void fill_rows(T *column, const table_rows &rows, const T &value) {
    column[rows.first * SFIT_CUDA_WARP] = value;
    if (rows.count > 1) {
        SFIT_UNROLLED(row, SEGMENT - 1) {
            column[(row + 1) * SFIT_CUDA_WARP] = value;
        }
    }
}

/* The index of the thread's first channel in a [groups][2][channels]. */
static SFIT_DEVICE_FUNCTION int64_t in_group(const quad_args &args, const quad_thread &me,
                                             int group) {
    return int64_t{2 * group} * args.cell.z.channels + me.channel;
}

static SFIT_DEVICE_FUNCTION void load_statistics(const quad_args &args, const quad_thread &me,
                                                 int group, pair_norm &norm) {
    const float *first =
        static_cast<const float *>(args.cell.statistics.data) + in_group(args, me, group);
    const auto mean = load_aligned<words<PAIR>>(first);
    const auto inverse = load_aligned<words<PAIR>>(first + args.cell.z.channels);
    SFIT_UNROLLED(c, PAIR) {
        norm.mean[c] = __uint_as_float(mean.at[c]);
        norm.inverse_deviation[c] = __uint_as_float(inverse.at[c]);
    }
}

class drive_table {
  public:
    SFIT_DEVICE_FUNCTION explicit drive_table(const quad_thread &me) {
        __shared__ affine_pair table[PAGE * SFIT_CUDA_WARP];
        column = in_register(&table[me.lane]);
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION const affine_pair &at(int row) const {
        return column[row * SFIT_CUDA_WARP];
    }

    /* If it has to fill the table, it also calls more(table_rows, pair_norm). The whole block must
     * call this. */
    template <typename More>
    SFIT_DEVICE_FUNCTION void turn_to(const quad_args &args, const quad_thread &me, int wanted,
                                      const More &more) {
        if (page == wanted) {
            return;
        }
        page = wanted;
        pair_norm norm = norm_without_statistics(args.cell, me);
        __syncthreads(); /* other warps may still be reading the last page */
        for_my_rows(args, me, page, [&](const table_rows &rows) {
            if (args.cell.has_norm) {
                load_statistics(args, me, rows.group, norm);
            }
            affine_pair drives;
            SFIT_UNROLLED(c, PAIR) {
                drives.of[c] = drive_of(args.cell.neuron.gain, norm.mean[c],
                                        norm.inverse_deviation[c], norm.gamma[c], norm.beta[c]);
            }
            fill_rows(column, rows, drives);
            more(rows, norm);
        });
        __syncthreads();
    }

  private:
    static SFIT_DEVICE_FUNCTION pair_norm norm_without_statistics(const sfit_cell_args &cell,
                                                                  const quad_thread &me) {
        const auto *gamma = static_cast<const float *>(cell.gamma.data);
        const auto *beta =
            static_cast<const float *>(cell.has_norm ? cell.beta.data : cell.bias.data);
        const int64_t channel = me.has_channels ? me.channel : 0;
        pair_norm norm;
        SFIT_UNROLLED(c, PAIR) {
            norm.mean[c] = 0.0F;
            norm.inverse_deviation[c] = 1.0F;
            norm.gamma[c] = cell.has_norm ? gamma[channel + c] : 1.0F;
            norm.beta[c] = beta ? beta[channel + c] : 0.0F;
        }
        return norm;
    }

    affine_pair *column;
    int page = -1;
};

/* Takes u through one step. Returns the membranes. */
template <typename F>
SFIT_DEVICE_FUNCTION quad_values advance_quad(const fused_neuron &n, const affine_pair drive,
                                              const raw_pairs<PLACES> &z, quad_values &u) {
    quad_values h;
    SFIT_FOR_NEURONS(p, c) {
        h.at[p][c] = u.at[p][c] + drive.of[c](half_of<F>(z.at[p], c));
        u.at[p][c] = n.leak(h.at[p][c]);
    }
    return h;
}

#endif
