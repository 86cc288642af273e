/* 3x3 convolutions by Winograd's F(4x4, 3x3): 36 multiplications for 16 outputs in place of 144.
 *
 * Filters and tiles are taken as polynomials and evaluated at 0, +-NEAR, +-FAR and infinity, where
 * a convolution is a product at each point: over the channels, 36 matrix products. These points
 * round several times less than the usual 1 and 2. An input gradient is a convolution with the
 * filters turned around, and a weight gradient runs the transforms of y and of the filters
 * transposed. */
#include "kernels/cpu/products/vectors.h"

#define NEAR 0.625F
#define FAR 1.5F
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)
/* Lagrange's denominators, which the filters carry. */
#define AT_ZERO (1.0F / (NEAR2 * FAR2))
#define AT_NEAR (1.0F / (2 * NEAR2 * (NEAR2 - FAR2)))
#define AT_FAR (1.0F / (2 * FAR2 * (FAR2 - NEAR2)))

enum {
    TILE = SFIT_WINOGRAD_TILE,
    SIDE = 6,
    POINTS = SFIT_WINOGRAD_POINTS,
    TAPS = 9
};

/* ---- The transforms along one axis --------------------------------------------------------- */

typedef void transform(const sfit_value *from, sfit_value *to);

LANEWISE sfit_value plus(sfit_value a, float factor, sfit_value b) {
    return multiply_add(sfit_all(factor), b, a);
}

LANEWISE void input_to_points(const sfit_value *d, sfit_value *to) {
    const sfit_value even[2] = {plus(d[4], -FAR2, d[2]), plus(d[4], -NEAR2, d[2])};
    const sfit_value odd[2] = {plus(d[3], -FAR2, d[1]), plus(d[3], -NEAR2, d[1])};
    to[0] = plus(plus(d[4], -(NEAR2 + FAR2), d[2]), NEAR2 * FAR2, d[0]);
    to[1] = plus(even[0], NEAR, odd[0]);
    to[2] = plus(even[0], -NEAR, odd[0]);
    to[3] = plus(even[1], FAR, odd[1]);
    to[4] = plus(even[1], -FAR, odd[1]);
    to[5] = plus(plus(d[5], -(NEAR2 + FAR2), d[3]), NEAR2 * FAR2, d[1]);
}

LANEWISE void points_to_output(const sfit_value *m, sfit_value *to) {
    const sfit_value sum[2] = {m[1] + m[2], m[3] + m[4]};
    const sfit_value difference[2] = {m[1] - m[2], m[3] - m[4]};
    to[0] = m[0] + sum[0] + sum[1];
    to[1] = plus(NEAR * difference[0], FAR, difference[1]);
    to[2] = plus(NEAR2 * sum[0], FAR2, sum[1]);
    to[3] = plus(plus(m[5], NEAR2 * NEAR, difference[0]), FAR2 * FAR, difference[1]);
}

LANEWISE void output_to_points(const sfit_value *y, sfit_value *to) {
    const sfit_value even[2] = {plus(y[0], NEAR2, y[2]), plus(y[0], FAR2, y[2])};
    const sfit_value odd[2] = {plus(y[1], NEAR2, y[3]), plus(y[1], FAR2, y[3])};
    to[0] = y[0];
    to[1] = plus(even[0], NEAR, odd[0]);
    to[2] = plus(even[0], -NEAR, odd[0]);
    to[3] = plus(even[1], FAR, odd[1]);
    to[4] = plus(even[1], -FAR, odd[1]);
    to[5] = y[3];
}

LANEWISE void filter_to_points(const sfit_value *g, sfit_value *to) {
    const sfit_value even[2] = {plus(g[0], NEAR2, g[2]), plus(g[0], FAR2, g[2])};
    to[0] = AT_ZERO * g[0];
    to[1] = AT_NEAR * plus(even[0], NEAR, g[1]);
    to[2] = AT_NEAR * plus(even[0], -NEAR, g[1]);
    to[3] = AT_FAR * plus(even[1], FAR, g[1]);
    to[4] = AT_FAR * plus(even[1], -FAR, g[1]);
    to[5] = g[2];
}

LANEWISE void points_to_filter(const sfit_value *u, sfit_value *to) {
    const sfit_value sum[2] = {AT_NEAR * (u[1] + u[2]), AT_FAR * (u[3] + u[4])};
    to[0] = plus(sum[0] + sum[1], AT_ZERO, u[0]);
    to[1] = plus(AT_NEAR * NEAR * (u[1] - u[2]), AT_FAR * FAR, u[3] - u[4]);
    to[2] = plus(plus(u[5], NEAR2, sum[0]), FAR2, sum[1]);
}

/* A square of vectors in memory. */
typedef struct square {
    float *at;
    int64_t down, across;
} square;

LANEWISE square square_at(float *at, int side, int64_t spacing) {
    return (square){at, side * spacing, spacing};
}

/* Ends a transform whose rows have been done. */
LANEWISE void transform_columns(transform *along, sfit_value half[SIDE][SIDE], int from_side,
                                square to, int to_side) {
    sfit_value line[SIDE];
    sfit_value result[SIDE];
    ROLLED for (int j = 0; j < to_side; j++) {
        UNROLLED for (int i = 0; i < from_side; i++) {
            line[i] = half[i][j];
        }
        along(line, result);
        UNROLLED for (int i = 0; i < to_side; i++) {
            store_vector(to.at + i * to.down + j * to.across, result[i]);
        }
    }
}

LANEWISE void transform_square(transform *along, square from, int from_side, square to,
                               int to_side) {
    sfit_value half[SIDE][SIDE];
    sfit_value line[SIDE];
    ROLLED for (int i = 0; i < from_side; i++) {
        UNROLLED for (int j = 0; j < from_side; j++) {
            line[j] = load_vector(from.at + i * from.down + j * from.across);
        }
        along(line, half[i]);
    }
    transform_columns(along, half, from_side, to, to_side);
}

/* ---- Tiles --------------------------------------------------------------------------------- */

/* Stands for a pixel outside its frame, in any storage, so that reading a tile takes no branch. */
static const float NO_PIXEL[SFIT_WINOGRAD_MOST_CHANNELS];

/* The top left pixel of a tile of the result, which moves on without dividing. */
typedef struct place {
    int64_t index, row, column;
} place;

static place place_of(const sfit_product *p, int64_t unit) {
    const int64_t across = sfit_ceil_div(sfit_result_of(p)->width, TILE);
    const int64_t in_frame = sfit_winograd_tiles(p);
    return (place){unit / in_frame, unit % in_frame / across * TILE,
                   unit % in_frame % across * TILE};
}

LANEWISE void next_place(const sfit_product *p, place *at) {
    at->column += TILE;
    if (at->column >= sfit_result_of(p)->width) {
        at->column = 0;
        at->row = at->row + TILE < sfit_result_of(p)->height ? at->row + TILE : 0;
        at->index += at->row == 0;
    }
}

typedef struct tile {
    const char *pixel[SIDE][SIDE];
} tile;

/* The pixels of `t` for the tile at `*at`, which then moves on. A SIDE has those around it too. */
static void take_tile(const sfit_product *p, place *at, const sfit_tensor *t, int side, tile *to) {
    int64_t corner[2] = {at->row, at->column};
    for (int axis = 0; side == SIDE && axis < 2; axis++) {
        const int32_t padding = p->window.padding[axis];
        corner[axis] -= p->pass == SFIT_INPUT_GRADIENT ? 2 - padding : padding;
    }
    const int64_t bytes = sfit_row_bytes(t);
    const int64_t first_row = sfit_chosen_frame(p, at->index) * t->height + corner[0];
    const uint64_t width = (uint64_t)t->width;
    ROLLED for (int i = 0; i < side; i++) {
        const uint64_t columns = (uint64_t)(corner[0] + i) < (uint64_t)t->height ? width : 0;
        const int64_t first = ((first_row + i) * t->width + corner[1]) * bytes;
        UNROLLED for (int j = 0; j < SIDE; j++) {
            to->pixel[i][j] = (uint64_t)(corner[1] + j) < columns
                                  ? (const char *)t->data + (first + j * bytes)
                                  : (const char *)NO_PIXEL;
        }
    }
    next_place(p, at);
}

/* Gives the tiles of a range in turn, each with the next one, for fetching ahead. */
typedef struct tile_walk {
    place at;
    int64_t left;
    tile tiles[2], *now, *next;
} tile_walk;

LANEWISE void begin_tiles(tile_walk *w, const sfit_product *p, sfit_range units,
                          const sfit_tensor *t, int side) {
    w->at = place_of(p, units.begin);
    w->left = length_of(units);
    w->next = &w->tiles[0];
    take_tile(p, &w->at, t, side, w->next);
}

LANEWISE void next_tile(tile_walk *w, const sfit_product *p, const sfit_tensor *t, int side) {
    w->now = w->next;
    if (--w->left > 0) {
        w->next = &w->tiles[w->now == &w->tiles[0]];
        take_tile(p, &w->at, t, side, w->next);
    }
}

/* One vector of channels of the pixels that the tiles before this one have not had. */
LANEWISE void fetch_tile(const tile *t, sfit_storage storage, int64_t channel, int side) {
    if (sfit_is_packed(storage)) {
        return;
    }
    UNROLLED for (int i = side - TILE; i < side; i++) {
        UNROLLED for (int j = side - TILE; j < side; j++) {
            fetch(t->pixel[i][j], channel * (storage == SFIT_F32 ? 4 : 2));
        }
    }
}

/* One vector of channels, to SIDE by SIDE points. Returns the sum of the pixels. */
LANEWISE sfit_value transform_tile(transform *along, const tile *t, int side, sfit_storage storage,
                                   float scale, int64_t channel, int count, square to) {
    sfit_value half[SIDE][SIDE];
    sfit_value line[SIDE];
    sfit_value sum = {0};
    ROLLED for (int i = 0; i < side; i++) {
        UNROLLED for (int j = 0; j < side; j++) {
            line[j] = load_channels(t->pixel[i][j], storage, scale, channel, count);
            sum += line[j];
        }
        along(line, half[i]);
    }
    transform_columns(along, half, side, to, SIDE);
    return sum;
}

/* A matrix for each point, with a row for each tile or filter. */
typedef struct points {
    float *at;
    int64_t pitch, spacing;
} points;

static points points_in(float *buffer, int64_t rows, int64_t columns) {
    return (points){buffer, sfit_whole_lines(columns), sfit_point_floats(rows, columns)};
}

LANEWISE square points_at(points m, int64_t row, int64_t column) {
    return square_at(m.at + row * m.pitch + column, SIDE, m.spacing);
}

LANEWISE void transform_stored(const sfit_task *task, const sfit_tensor *from, sfit_storage storage,
                               sfit_range units, points to) {
    const sfit_range depth = task->depth;
    const float scale = from->scale;
    const int64_t first = storage == SFIT_BITS ? task->product->first_bit : 0;
    tile_walk walk;
    begin_tiles(&walk, task->product, units, from, SIDE);
    for (int64_t row = 0; row < length_of(units); row++) {
        next_tile(&walk, task->product, from, SIDE);
        for (int64_t c = depth.begin; c < depth.end; c += LANES) {
            /* Rounding tells the compiler that a vector of bits lies within one word. */
            const int64_t channel = (int64_t)((uint64_t)(first + c) / LANES * LANES);
            fetch_tile(walk.next, storage, c, SIDE);
            transform_tile(input_to_points, walk.now, SIDE, storage, scale, channel,
                           storage == SFIT_BITS ? LANES : lanes_left(c, depth.end),
                           points_at(to, row, c - depth.begin));
        }
    }
}

static void transform_inputs(const sfit_task *task, sfit_range units, points to) {
    const sfit_product *p = task->product;
    const sfit_tensor *from = p->pass == SFIT_INPUT_GRADIENT ? &p->y : &p->x;
    switch (from->storage) {
    case SFIT_BITS:
        transform_stored(task, from, SFIT_BITS, units, to);
        break;
    case SFIT_COUNTS:
        transform_stored(task, from, SFIT_COUNTS, units, to);
        break;
    case SFIT_F32:
        transform_stored(task, from, SFIT_F32, units, to);
        break;
    default:
        transform_stored(task, from, SFIT_BF16, units, to);
    }
}

LANEWISE void write_outputs(const sfit_task *task, sfit_storage real, sfit_range columns,
                            points from) {
    const sfit_product *p = task->product;
    const bool add = p->accumulate;
    _Alignas(64) float result[TILE * TILE * LANES];
    tile_walk walk;
    begin_tiles(&walk, p, task->units, sfit_result_of(p), TILE);
    for (int64_t row = 0; row < length_of(task->units); row++) {
        next_tile(&walk, p, sfit_result_of(p), TILE);
        for (int64_t c = columns.begin; c < columns.end; c += LANES) {
            const int count = lanes_left(c, columns.end);
            fetch_tile(walk.next, real, c, TILE);
            transform_square(points_to_output, points_at(from, row, c - columns.begin), SIDE,
                             square_at(result, TILE, LANES), TILE);
            const sfit_value bias = load_bias(p, c, count);
            _Pragma("GCC unroll 4") for (int i = 0; i < TILE * TILE; i++) {
                const char *pixel = walk.now->pixel[i / TILE][i % TILE];
                if (pixel != (const char *)NO_PIXEL) {
                    put_lanes((char *)pixel, real, c, count, load_vector(result + i * LANES) + bias,
                              add);
                }
            }
        }
    }
}

static void transform_outputs(const sfit_task *task, sfit_range columns, points from) {
    if (sfit_result_of(task->product)->storage == SFIT_F32) {
        write_outputs(task, SFIT_F32, columns, from);
    } else {
        write_outputs(task, SFIT_BF16, columns, from);
    }
}

/* ---- Forward, and the input gradient ------------------------------------------------------- */

/* The transformed filters of the strip of columns that holds `column`. */
static points filters_of(const sfit_task *task, int64_t column) {
    const int64_t spacing =
        (task->depth.end * STRIP) | SFIT_LINE_FLOATS; /* see sfit_point_floats */
    const int64_t strip = (column - task->columns.begin) / STRIP;
    return (points){task->shared + strip * POINTS * spacing, STRIP, spacing};
}

/* A square of filters as [depth][tap] vectors of columns. */
static void read_filters(const sfit_task *task, int64_t depth, int64_t column, float *to) {
    const sfit_product *p = task->product;
    const int rows = lanes_left(depth, task->depth.end);
    const int columns = lanes_left(column, task->columns.end);
    for (int64_t tap = 0; p->pass == SFIT_FORWARD && tap < TAPS; tap++) {
        copy_transposed(p->weight + (column * TAPS + tap) * p->in + depth, (int64_t)TAPS * p->in,
                        columns, rows, to + tap * LANES, TAPS * LANES);
    }
    for (int64_t i = 0; p->pass != SFIT_FORWARD && i < rows; i++) {
        for (int64_t tap = 0; tap < TAPS; tap++) {
            const float *from = p->weight + ((depth + i) * TAPS + TAPS - 1 - tap) * p->in + column;
            store_vector(to + (i * TAPS + tap) * LANES, load_lanes(from, columns));
        }
    }
}

void VARIANT(transform_filters)(const sfit_task *task, sfit_cpu_part part) {
    _Alignas(64) float filters[LANES * TAPS * LANES];
    const sfit_range depth = sfit_share(task->depth.end, LANES, part);
    for (int64_t k = depth.begin; k < depth.end; k += LANES) {
        for (int64_t c = task->columns.begin; c < task->columns.end; c += LANES) {
            const points to = filters_of(task, c);
            read_filters(task, k, c, filters);
            for (int i = 0; i < lanes_left(k, depth.end); i++) {
                transform_square(filter_to_points, square_at(filters + i * TAPS * LANES, 3, LANES),
                                 3, points_at(to, k + i, c % STRIP), SIDE);
            }
        }
    }
}

void VARIANT(winograd)(const sfit_task *task) {
    const int64_t tiles = length_of(task->units);
    const points inputs = points_in(task->own[0], tiles, task->depth.end);
    const points outputs = points_in(task->own[1], tiles, STRIP);
    transform_inputs(task, task->units, inputs);
    for (int64_t c = task->columns.begin; c < task->columns.end; c += STRIP) {
        const sfit_range columns = {c, sfit_min(c + STRIP, task->columns.end)};
        const points filters = filters_of(task, c);
        for (int64_t i = 0; i < POINTS; i++) {
            const sfit_gemm g = {.a = inputs.at + i * inputs.spacing,
                                 .b = filters.at + i * filters.spacing,
                                 .c = outputs.at + i * outputs.spacing,
                                 .rows = tiles,
                                 .columns = length_of(columns),
                                 .depth = task->depth.end,
                                 .a_pitch = inputs.pitch,
                                 .a_step = 1,
                                 .b_pitch = filters.pitch,
                                 .c_pitch = outputs.pitch,
                                 .next = filters.at + (i + 1) * filters.spacing};
            VARIANT(gemm)(&g);
        }
        transform_outputs(task, columns, outputs);
    }
}

/* ---- The weight gradient ------------------------------------------------------------------- */

/* A tile's sum waits in the task's last buffer, so that the bias's gradient is added in blocks. */
LANEWISE void read_gradients(const sfit_task *task, sfit_storage real, sfit_range units,
                             points to) {
    const sfit_product *p = task->product;
    const sfit_range columns = task->columns;
    tile_walk walk;
    begin_tiles(&walk, p, units, &p->y, TILE);
    for (int64_t row = 0; row < length_of(units); row++) {
        next_tile(&walk, p, &p->y, TILE);
        for (int64_t c = columns.begin; c < columns.end; c += LANES) {
            fetch_tile(walk.next, real, c, TILE);
            store_vector(task->own[3] + row * to.pitch + c - columns.begin,
                         transform_tile(output_to_points, walk.now, TILE, real, 1.0F, c,
                                        lanes_left(c, columns.end),
                                        points_at(to, row, c - columns.begin)));
        }
    }
}

static void transform_gradients(const sfit_task *task, sfit_range units, points to) {
    const sfit_range columns = task->columns;
    if (task->product->y.storage == SFIT_F32) {
        read_gradients(task, SFIT_F32, units, to);
    } else {
        read_gradients(task, SFIT_BF16, units, to);
    }
    for (int64_t c = columns.begin; c < columns.end; c += LANES) {
        add_bias_gradient(task, c, task->own[3] + c - columns.begin, to.pitch, length_of(units));
    }
}

static void write_filter_gradients(const sfit_task *task, points from) {
    const int64_t in = task->product->in;
    _Alignas(64) float filter[TAPS * LANES];
    for (int64_t c = task->columns.begin; c < task->columns.end; c++) {
        for (int64_t k = task->depth.begin; k < task->depth.end; k += LANES) {
            transform_square(points_to_filter,
                             points_at(from, c - task->columns.begin, k - task->depth.begin), SIDE,
                             square_at(filter, 3, LANES), 3);
            for (int64_t tap = 0; tap < TAPS; tap++) {
                put_lanes(task->weight, SFIT_F32, (c * TAPS + tap) * in + k,
                          lanes_left(k, task->depth.end), load_vector(filter + tap * LANES),
                          task->accumulate);
            }
        }
    }
}

void VARIANT(winograd_weight_gradient)(const sfit_task *task) {
    const int64_t block = task->division->block;
    const points inputs = points_in(task->own[0], block, length_of(task->depth));
    const points gradients = points_in(task->own[1], block, length_of(task->columns));
    const points sums = points_in(task->own[2], length_of(task->columns), length_of(task->depth));
    begin_bias_gradient(task);
    for (int64_t first = task->units.begin; first < task->units.end; first += block) {
        const sfit_range units = {first, sfit_min(first + block, task->units.end)};
        transform_inputs(task, units, inputs);
        transform_gradients(task, units, gradients);
        for (int64_t i = 0; i < POINTS; i++) {
            const sfit_gemm g = {.a = gradients.at + i * gradients.spacing,
                                 .b = inputs.at + i * inputs.spacing,
                                 .c = sums.at + i * sums.spacing,
                                 .rows = length_of(task->columns),
                                 .columns = length_of(task->depth),
                                 .depth = length_of(units),
                                 .a_pitch = 1,
                                 .a_step = gradients.pitch,
                                 .b_pitch = inputs.pitch,
                                 .c_pitch = sums.pitch,
                                 .add = first > task->units.begin,
                                 .next = inputs.at + (i + 1) * inputs.spacing};
            VARIANT(gemm)(&g);
        }
    }
    write_filter_gradients(task, sums);
}
