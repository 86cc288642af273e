/* How kernels divide their work and their scratch among parts. */
#ifndef SFIT_KERNELS_CPU_SPLIT_H
#define SFIT_KERNELS_CPU_SPLIT_H

#include "kernels/cpu/kernels.h"

#define SFIT_LINE_FLOATS 16 /* in a cache line */

typedef struct sfit_range {
    int64_t begin, end;
} sfit_range;

/* A part's share of [0, total), cut at multiples of `unit`. */
sfit_range sfit_share(int64_t total, int64_t unit, sfit_cpu_part part);

/* A part's share of an op that walks through time. Sites are the pixels of all samples. Parts with
 * different sites need sums of their own, so where sites are few the channels are divided instead.
 * Band b holds the parts that have the b-th share of the sites. */
typedef struct sfit_territory {
    sfit_range sites, channels;
    int32_t band;
} sfit_territory;

sfit_territory sfit_territory_of(const sfit_tensor *t, sfit_cpu_part part);

/* For NORM_SUMS and CELL_SUMS: the sums that a part adds to. Band 0 gets the op's own, and the
 * others zeroed copies at the start of the scratch, which the join adds in. */
double *sfit_channel_sums_begin(const sfit_op *op, const sfit_territory *territory);
void sfit_channel_sums_join(const sfit_op *op, int32_t parts);

/* For CELL_BACKWARD: where a part leaves the sums of sfit_neuron_retreat, its band's zeroed sums
 * for the bias, and the join that turns both into gradients. */
double *sfit_learned_sums_of(const sfit_op *op, sfit_cpu_part part);
double *sfit_bias_sums_begin(const sfit_op *op, const sfit_territory *territory, int32_t parts);
void sfit_cell_gradients_join(const sfit_op *op, int32_t parts);

/* A cell takes a tile of neurons through all of time before it starts on the next. A tile is
 * `pixels` of y, with their windows of z, by `width` channels. */
#define SFIT_TILE_MAX_ROWS 64
#define SFIT_TILE_MAX_WIDTH 512
#define SFIT_STRIP_ROWS 4 /* without a pool, so many pixels are worked on together */

typedef struct sfit_cell_layout {
    int32_t pixels, width;
    /* In these, a tile's width is padded to whole cache lines. */
    float *state;     /* two tiles */
    float *over_time; /* one tile */
    float *history;   /* going backward, sfit_history_planes tiles for each step */
} sfit_cell_layout;

/* The membrane and, if the neuron is unfolded, the state that the step began with. */
static inline int32_t sfit_history_planes(const sfit_neuron *n) {
    return n->unfolded ? 1 + sfit_neuron_states(n) : 1;
}

sfit_cell_layout sfit_cell_layout_of(const sfit_op *op, sfit_cpu_part part);

#endif
