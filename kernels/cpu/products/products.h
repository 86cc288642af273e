/* Convolutions and linear layers, by five methods. A linear layer is a 1x1 convolution of frames of
 * one pixel.
 *
 * A method cuts a pass into tasks that may run in any order, on any worker. Going forward, a
 * frame's bits depend on that frame and the layer alone, never on the tasks or on the other frames.
 */
#ifndef SFIT_KERNELS_CPU_PRODUCTS_H
#define SFIT_KERNELS_CPU_PRODUCTS_H

#include "kernels/cpu/split.h"

typedef enum sfit_product_pass {
    SFIT_FORWARD,
    SFIT_INPUT_GRADIENT,
    SFIT_WEIGHT_GRADIENT,
    SFIT_PASSES
} sfit_product_pass;

typedef enum sfit_method {
    SFIT_BY_SPIKES,   /* adds a row for each set bit of x */
    SFIT_BY_LISTS,    /* likewise for a window of one pixel, from lists of the spikes */
    SFIT_BY_LANES,    /* for groups that fit a vector, several side by side */
    SFIT_BY_WINOGRAD, /* F(4x4, 3x3), on pieces of the window */
    SFIT_BY_PATCHES,  /* a matrix product with the windows of x as rows */
    SFIT_METHODS
} sfit_method;

typedef struct sfit_product {
    sfit_product_pass pass;
    sfit_tensor x, y; /* y's data starts at the first of `out` channels in rows of y.channels */
    float *weight, *bias;
    int32_t in, out, taps; /* `in` and `out` are one group's channels */
    int32_t groups;
    int32_t first_bit; /* of x's channels, in the word at which its data starts */
    int32_t lanes;     /* of the instruction set's vectors */
    sfit_window window;
    int32_t dilation[2];
    bool accumulate;
    bool bf16_pairs;       /* patches are multiplied with AVX-512's bf16 dot product */
    int64_t frames;        /* how many to do */
    const int64_t *chosen; /* which; NULL for the first ones */
} sfit_product;

sfit_product sfit_product_of(const sfit_op *op, int32_t lanes);
/* One group as a layer of its own, which is what every method but SFIT_BY_LANES takes. */
sfit_product sfit_group_of(const sfit_product *p, int32_t group);
bool sfit_method_serves(sfit_method method, const sfit_product *p);

static inline int64_t sfit_chosen_frame(const sfit_product *p, int64_t index) {
    return p->chosen ? p->chosen[index] : index;
}

static inline int64_t sfit_whole_lines(int64_t floats) {
    return sfit_ceil_to(floats, SFIT_LINE_FLOATS);
}

/* ---- Tasks --------------------------------------------------------------------------------- */

#define SFIT_TASK_BUFFERS 4

/* A pass has units (a method's pieces of frames), columns (the channels of its result, or the
 * weight's rows) and depth (the other channels). A task has a band of the units, a panel of the
 * columns and, for a weight gradient, a panel of the depth. */
typedef struct sfit_division {
    int64_t units, columns, depth;
    int64_t block, column_panel, depth_panel; /* the most that a task holds at once */
    int64_t grain;                            /* bands are cut at its multiples */
    int64_t bands, column_panels, depth_panels;
    int64_t own_floats[SFIT_TASK_BUFFERS]; /* of each worker */
    /* Winograd's filters for one panel of columns, or the gradients of all bands but the first. */
    int64_t shared_floats;
} sfit_division;

sfit_division sfit_divide(sfit_method method, const sfit_product *p, int32_t workers);

/* Enough for these frames and workers, and for all fewer. */
int64_t sfit_division_bytes(const sfit_division *d, int32_t workers);

typedef struct sfit_task {
    const sfit_product *product;
    const sfit_division *division;
    sfit_range units, columns, depth;
    float *shared, *own[SFIT_TASK_BUFFERS];
    float *weight, *bias; /* where the band's gradients go */
    bool accumulate;
} sfit_task;

/* Tasks are numbered with the panel of columns slowest. */
sfit_task sfit_task_at(const sfit_product *p, const sfit_division *d, int64_t index, void *scratch,
                       int32_t worker);

/* Adds the later bands' gradients to the first's. */
void sfit_join_bands(const sfit_product *p, const sfit_division *d, const void *scratch,
                     sfit_cpu_part part);

/* ---- The methods' shapes ------------------------------------------------------------------- */

#define SFIT_WINOGRAD_TILE 4
#define SFIT_WINOGRAD_POINTS 36
#define SFIT_WINOGRAD_MOST_CHANNELS 4096
#define SFIT_WINOGRAD_MOST_PIECES 4 /* along an axis */
#define SFIT_GEMM_ROWS 6
#define SFIT_GEMM_COLUMNS 64 /* a multiple of every instruction set's strip */
#define SFIT_PATCH_DEPTH 384
#define SFIT_PATCH_RUN 24 /* rows that are gathered and multiplied together */
#define SFIT_GRADIENT_RUN                                                                          \
    144 /* likewise channels of y, for a weight gradient: an odd number of lines */
#define SFIT_ELEMENT_COPY 10 /* multiply-adds in the time of one copy to or from the scratch */
#define SFIT_LIST_DEPTH 192  /* rows of a table, which fills most of the first-level cache */
#define SFIT_LIST_COLUMNS 32
#define SFIT_LIST_ROOM (SFIT_LIST_DEPTH + 8) /* the most entries that making a list writes */
#define SFIT_SPIKE_CHUNK 64                  /* bits in a mask */
#define SFIT_SPIKE_ADDENDS 9                 /* vectors that one spike adds at once */
#define SFIT_SPIKE_PLANES 8                  /* bits in a count */
#define SFIT_SPIKE_MOST_TAPS 49

/* The tables whose lists SFIT_BY_LISTS holds at once, going forward: all, if they are small. */
static inline int64_t sfit_listed_tables(const sfit_product *p) {
    const int64_t tables = sfit_ceil_div(p->in, SFIT_LIST_DEPTH);
    return tables <= 4 && p->x.storage == SFIT_BITS ? tables : 1;
}

/* What a forward pass or an input gradient writes. */
static inline const sfit_tensor *sfit_result_of(const sfit_product *p) {
    return p->pass == SFIT_INPUT_GRADIENT ? &p->x : &p->y;
}

/* What a forward pass or an input gradient reads, or a weight gradient's windows. */
static inline const sfit_tensor *sfit_source_of(const sfit_product *p) {
    return p->pass == SFIT_INPUT_GRADIENT ? &p->y : &p->x;
}

/* An input gradient with stride s is s convolutions along each axis, its phases, each with some of
 * the taps. Pixel `cell` * s + `phase` of the result belongs to one. Other passes have one phase.
 */
static inline int32_t sfit_phases(const sfit_product *p, int axis) {
    return p->pass == SFIT_INPUT_GRADIENT ? p->window.stride[axis] : 1;
}

static inline int64_t sfit_cells(const sfit_product *p, int axis) {
    const sfit_tensor *result = sfit_result_of(p);
    return sfit_ceil_div(axis ? result->width : result->height, sfit_phases(p, axis));
}

/* One phase along one axis. Its i-th tap is the filter's `first` + i * `every`, and reads the
 * source's pixel cell * `stride` + `offset` + i * `step`. */
typedef struct sfit_phase_taps {
    int32_t count, first, every;
    int32_t stride, offset, step;
} sfit_phase_taps;

sfit_phase_taps sfit_phase_taps_of(const sfit_product *p, int axis, int32_t phase);

/* An input gradient by patches may fold its phases into the columns of one product, whose row is
 * then a whole cell of pixels. The cells are shifted by the padding, so that all of a cell's pixels
 * lie under the same pixels of y. That suits a few channels, and a window of whole strides. */
bool sfit_folds_phases(const sfit_product *p);

static inline int32_t sfit_folded_taps(const sfit_product *p, int axis) {
    return (int32_t)sfit_ceil_div(p->window.size[axis], p->window.stride[axis]);
}

/* The pixels of the first cell that lie before the result. */
static inline int32_t sfit_folded_lead(const sfit_product *p, int axis) {
    return p->window.padding[axis] % p->window.stride[axis];
}

static inline int64_t sfit_folded_cells(const sfit_product *p, int axis) {
    const int64_t pixels = axis ? p->x.width : p->x.height;
    return sfit_ceil_div(sfit_folded_lead(p, axis) + pixels, p->window.stride[axis]);
}

/* The multiply-adds of a frame by patches are the product of these. */
typedef struct sfit_patch_shape {
    int64_t cells, depth, columns; /* the depth is that of all phases together */
} sfit_patch_shape;

sfit_patch_shape sfit_patch_shape_of(const sfit_product *p, bool folded);

/* Between rows that are read down a column. An odd number of lines uses every set of a cache. */
static inline int64_t sfit_odd_lines(int64_t floats) {
    return sfit_whole_lines(floats) | SFIT_LINE_FLOATS;
}

/* Between patches, which leaves room to write a whole vector from their last element on. */
static inline int64_t sfit_patch_pitch(int64_t depth) {
    return sfit_odd_lines(depth + SFIT_LINE_FLOATS);
}

/* How SFIT_BY_LANES sees a layer. A vector has whole groups. The source is kept as a ring of rows
 * with zeros on both sides, in which a pixel has `stored` vectors for each of the result's. */
typedef struct sfit_ring {
    int32_t groups;          /* in a vector */
    int32_t copies, results; /* a group's channels in the source and in the result */
    int32_t rounds;          /* of the taps: `copies` if the sums move from lane to lane, or 1 */
    int32_t stored;          /* `copies`, or 1 with rounds or if a vector has only one group */
    int64_t rows, columns;
    int64_t margin; /* columns before the source's first */
} sfit_ring;

sfit_ring sfit_ring_of(const sfit_product *p);

/* Winograd's method cuts a window into pieces of three taps by three, whose products add up. The
 * taps of a piece lie a stride apart, so each piece is a convolution with stride 1 of some of the
 * source's pixels. This is one axis of that. */
typedef struct sfit_pieces {
    int32_t count;
    int32_t step; /* between the pixels under a piece */
    /* A piece's first pixel is this far from pixel `step` * cell. */
    int32_t origin[SFIT_WINOGRAD_MOST_PIECES];
} sfit_pieces;

/* The count may be too large, and only the first origins are then given. */
sfit_pieces sfit_pieces_of(const sfit_product *p, int axis);

/* The filter's tap in one of the three places of the piece at `origin`, or -1 if it has none. */
static inline int32_t sfit_piece_tap(const sfit_product *p, int axis, int32_t origin, int32_t phase,
                                     int32_t place) {
    const int64_t stride = p->window.stride[axis];
    const int64_t tap = p->window.padding[axis] + (p->pass == SFIT_INPUT_GRADIENT
                                                       ? phase - (origin + place) * stride
                                                       : origin + place * stride);
    return tap >= 0 && tap < p->window.size[axis] ? (int32_t)tap : -1;
}

/* A bit for each of the six points at which a piece is not 0. The first point is its first place
 * alone, and the last its last, so a shorter piece needs fewer products. */
uint32_t sfit_live_points(const sfit_product *p, int axis, int32_t origin, int32_t phase);

/* For one tile of cells and one pair of channels, over all pieces and phases. */
int64_t sfit_winograd_products(const sfit_product *p);

/* In one phase of one frame of the result. */
static inline int64_t sfit_winograd_tiles(const sfit_product *p) {
    return sfit_ceil_div(sfit_cells(p, 0), SFIT_WINOGRAD_TILE) *
           sfit_ceil_div(sfit_cells(p, 1), SFIT_WINOGRAD_TILE);
}

static inline int64_t sfit_source_channels(const sfit_product *p) {
    return p->pass == SFIT_INPUT_GRADIENT ? p->out : p->in;
}

static inline int64_t sfit_result_channels(const sfit_product *p) {
    return p->pass == SFIT_INPUT_GRADIENT ? p->in : p->out;
}

/* Winograd's depth has the source's channels for each piece, and its columns the result's for each
 * phase. These are the distances from one to the next. */
static inline int64_t sfit_piece_depth(const sfit_product *p) {
    return sfit_ceil_to(sfit_source_channels(p), p->lanes);
}

static inline int64_t sfit_phase_columns(const sfit_product *p) {
    return sfit_ceil_to(sfit_result_channels(p), SFIT_GEMM_COLUMNS);
}

/* Between Winograd's matrices. The odd line keeps a tile's 36 values out of one cache set. */
static inline int64_t sfit_point_floats(int64_t rows, int64_t columns) {
    return (rows * sfit_whole_lines(columns)) | SFIT_LINE_FLOATS;
}

/* How the spike-driven kernels see a layer.
 *
 * With stride s, x is s phases along each axis, and each tap reads one phase at a fixed shift from
 * the output. A piece is a rectangle of y. Pieces lie one under another on a grid of positions,
 * each with a gutter as wide as the shifts' spread, so a tap is one constant distance on the grid
 * and whatever falls outside a piece lands in a gutter. */
typedef struct sfit_spike_grid {
    int32_t least_shift[2], gutter[2];
    int32_t size[2], pieces[2]; /* of a piece; in a frame */
    int32_t pitch, positions;   /* of a piece with its gutter */
    int32_t margin;             /* positions before the first piece that a tap may reach */
} sfit_spike_grid;

sfit_spike_grid sfit_spike_grid_of(const sfit_product *p);

static inline int32_t sfit_tap_shift(const sfit_product *p, int axis, int32_t tap) {
    const int32_t reach = tap * p->dilation[axis] - p->window.padding[axis];
    const int32_t stride = p->window.stride[axis];
    return (reach - (reach < 0 ? stride - 1 : 0)) / stride;
}

/* The positions of a block of pieces, in whole masks. */
static inline int64_t sfit_grid_positions(const sfit_spike_grid *g, int64_t pieces) {
    return sfit_ceil_to(pieces * g->positions, SFIT_SPIKE_CHUNK);
}

/* Between the grids of two vectors of channels; odd, like sfit_point_floats. */
static inline int64_t sfit_grid_spacing(const sfit_spike_grid *g, int64_t pieces) {
    return (g->margin + sfit_grid_positions(g, pieces)) | 1;
}

/* ---- Kernels ------------------------------------------------------------------------------- */

struct sfit_resident; /* resident.h */

typedef struct sfit_product_kernels {
    void (*run[SFIT_METHODS][SFIT_PASSES])(const sfit_task *task);
    /* Before Winograd's tasks for a panel of columns, but for weight gradients. */
    void (*transform_filters)(const sfit_task *task, sfit_cpu_part part);
    int64_t (*count_set_bits)(const void *data, int64_t bytes);
    void (*pack_resident)(const struct sfit_resident *r, sfit_cpu_part part);
    void (*resident)(const struct sfit_resident *r, sfit_cpu_part part);
    int32_t lanes;
} sfit_product_kernels;

extern const sfit_product_kernels sfit_portable_products;
extern const sfit_product_kernels sfit_avx2_products;
extern const sfit_product_kernels sfit_avx512_products;

#endif
