/* Convolutions by Winograd's F(4x4, 3x3): 36 multiplications for 16 outputs in place of 144, which
 * over the channels are 36 matrix products.
 *
 * Another window is cut into pieces of 3x3, which lie one after another along the products' depth.
 * An input gradient is a convolution for each phase, and those lie side by side in the columns. */
#include "kernels/cpu/products/transforms.h"

/* ---- Pieces -------------------------------------------------------------------------------- */

enum {
    MOST_PIECES = SFIT_WINOGRAD_MOST_PIECES * SFIT_WINOGRAD_MOST_PIECES
};

/* The pixels of a tensor that tiles are made of: `origin` + `step` * cell. */
typedef struct lattice {
    const sfit_tensor *tensor;
    int32_t origin[2], step[2];
} lattice;

typedef struct piece {
    lattice source;
    sfit_range depth;   /* its part of the task's, which may be empty */
    int64_t first;      /* where in the depth its first channel is */
    int32_t taps[TAPS]; /* -1 where it has none */
    uint32_t live[2];   /* as from sfit_live_points */
} piece;

/* One phase of a pass. */
typedef struct cut {
    lattice result;
    int count;
    piece pieces[MOST_PIECES];
} cut;

static void find_taps(const sfit_product *p, const int32_t *phase, piece *of) {
    const int32_t *origin = of->source.origin;
    for (int32_t place = 0; place < TAPS; place++) {
        const int32_t down = sfit_piece_tap(p, 0, origin[0], phase[0], place / 3);
        const int32_t across = sfit_piece_tap(p, 1, origin[1], phase[1], place % 3);
        of->taps[place] = down < 0 || across < 0 ? -1 : down * p->window.size[1] + across;
    }
    for (int axis = 0; axis < 2; axis++) {
        of->live[axis] = sfit_live_points(p, axis, origin[axis], phase[axis]);
    }
}

/* For the phase that has `column`. */
static void cut_window(const sfit_task *task, int64_t column, cut *to) {
    const sfit_product *p = task->product;
    const sfit_pieces down = sfit_pieces_of(p, 0);
    const sfit_pieces across = sfit_pieces_of(p, 1);
    const int32_t phase = (int32_t)(column / sfit_phase_columns(p));
    to->result = (lattice){sfit_result_of(p),
                           {phase / sfit_phases(p, 1), phase % sfit_phases(p, 1)},
                           {sfit_phases(p, 0), sfit_phases(p, 1)}};
    to->count = down.count * across.count;
    for (int i = 0; i < to->count; i++) {
        const int64_t first = i * sfit_piece_depth(p);
        to->pieces[i] =
            (piece){.source = {sfit_source_of(p),
                               {down.origin[i / across.count], across.origin[i % across.count]},
                               {down.step, across.step}},
                    .depth = {sfit_max(first, task->depth.begin),
                              sfit_min(first + sfit_source_channels(p), task->depth.end)},
                    .first = first};
        find_taps(p, to->result.origin, &to->pieces[i]);
    }
}

static inline bool is_live(const piece *of, int point) {
    return (of->live[0] >> point / SIDE & of->live[1] >> point % SIDE & 1U) != 0 &&
           length_of(of->depth) > 0;
}

/* The depth of the next neighbouring pieces that are not 0 at a point, from piece `*at` on. */
static sfit_range next_live(const cut *c, int point, int *at) {
    while (*at < c->count && !is_live(&c->pieces[*at], point)) {
        ++*at;
    }
    sfit_range depth = {0, 0};
    for (const int first = *at; *at < c->count && is_live(&c->pieces[*at], point); ++*at) {
        depth = (sfit_range){c->pieces[first].depth.begin, c->pieces[*at].depth.end};
    }
    return depth;
}

/* ---- Tiles --------------------------------------------------------------------------------- */

/* Stands for a pixel outside its frame, in any storage, so that reading a tile takes no branch. */
static const float NO_PIXEL[SFIT_WINOGRAD_MOST_CHANNELS];

typedef struct tile {
    const char *pixel[SIDE][SIDE];
} tile;

/* The pixels for the tile at `*at`, which then moves on. A SIDE has those around it too. */
static void take_tile(const sfit_product *p, cursor *at, const lattice *l, int side, tile *to) {
    const sfit_tensor *t = l->tensor;
    const int64_t bytes = sfit_row_bytes(t);
    const int64_t first_row = sfit_chosen_frame(p, at->index) * t->height;
    const int64_t left = l->origin[1] + at->column * TILE * l->step[1];
    const int64_t step = l->step[1];
    const uint64_t width = (uint64_t)t->width;
    ROLLED for (int i = 0; i < side; i++) {
        const int64_t row = l->origin[0] + (at->row * TILE + i) * l->step[0];
        const uint64_t columns = (uint64_t)row < (uint64_t)t->height ? width : 0;
        const int64_t first = ((first_row + row) * t->width + left) * bytes;
        UNROLLED for (int j = 0; j < SIDE; j++) {
            to->pixel[i][j] = (uint64_t)(left + j * step) < columns
                                  ? (const char *)t->data + (first + j * step * bytes)
                                  : (const char *)NO_PIXEL;
        }
    }
    advance(at, 1);
}

/* Gives the tiles of a range in turn, each with the next one, for fetching ahead. */
typedef struct tile_walk {
    cursor at;
    int64_t left;
    tile tiles[2], *now, *next;
} tile_walk;

LANEWISE void begin_tiles(tile_walk *w, const sfit_product *p, sfit_range units, const lattice *l,
                          int side) {
    w->at = cursor_in(units.begin, sfit_ceil_div(sfit_cells(p, 0), TILE),
                      sfit_ceil_div(sfit_cells(p, 1), TILE));
    w->left = length_of(units);
    w->next = &w->tiles[0];
    take_tile(p, &w->at, l, side, w->next);
}

LANEWISE void next_tile(tile_walk *w, const sfit_product *p, const lattice *l, int side) {
    w->now = w->next;
    if (--w->left > 0) {
        w->next = &w->tiles[w->now == &w->tiles[0]];
        take_tile(p, &w->at, l, side, w->next);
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

LANEWISE void transform_stored(const sfit_task *task, const piece *of, sfit_storage storage,
                               sfit_range units, points to) {
    const sfit_range channels = {of->depth.begin - of->first, of->depth.end - of->first};
    const float scale = of->source.tensor->scale;
    const int64_t first = storage == SFIT_BITS ? task->product->first_bit : 0;
    to.at += of->depth.begin - task->depth.begin;
    tile_walk walk;
    begin_tiles(&walk, task->product, units, &of->source, SIDE);
    for (int64_t row = 0; row < length_of(units); row++) {
        next_tile(&walk, task->product, &of->source, SIDE);
        for (int64_t c = channels.begin; c < channels.end; c += LANES) {
            /* Rounding tells the compiler that a vector of bits lies within one word. */
            const int64_t channel = (int64_t)((uint64_t)(first + c) / LANES * LANES);
            fetch_tile(walk.next, storage, c, SIDE);
            transform_tile(input_to_points, walk.now, SIDE, storage, scale, channel,
                           storage == SFIT_BITS ? LANES : lanes_left(c, channels.end),
                           points_at(to, row, c - channels.begin));
        }
    }
}

static void transform_piece(const sfit_task *task, const piece *of, sfit_range units, points to) {
    switch (of->source.tensor->storage) {
    case SFIT_BITS:
        transform_stored(task, of, SFIT_BITS, units, to);
        break;
    case SFIT_COUNTS:
        transform_stored(task, of, SFIT_COUNTS, units, to);
        break;
    case SFIT_F32:
        transform_stored(task, of, SFIT_F32, units, to);
        break;
    default:
        transform_stored(task, of, SFIT_BF16, units, to);
    }
}

static void transform_inputs(const sfit_task *task, const cut *c, sfit_range units, points to) {
    for (const piece *of = c->pieces; of < c->pieces + c->count; of++) {
        if (length_of(of->depth) > 0) {
            transform_piece(task, of, units, to);
        }
    }
}

LANEWISE void write_outputs(const sfit_task *task, const lattice *to, sfit_storage real,
                            sfit_range channels, points from) {
    const sfit_product *p = task->product;
    const bool add = p->accumulate;
    _Alignas(64) float result[TILE * TILE * LANES];
    tile_walk walk;
    begin_tiles(&walk, p, task->units, to, TILE);
    for (int64_t row = 0; row < length_of(task->units); row++) {
        next_tile(&walk, p, to, TILE);
        for (int64_t c = channels.begin; c < channels.end; c += LANES) {
            const int count = lanes_left(c, channels.end);
            fetch_tile(walk.next, real, c, TILE);
            transform_square(points_to_output, points_at(from, row, c - channels.begin), SIDE,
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

static void transform_outputs(const sfit_task *task, const lattice *to, sfit_range channels,
                              points from) {
    if (to->tensor->storage == SFIT_F32) {
        write_outputs(task, to, SFIT_F32, channels, from);
    } else {
        write_outputs(task, to, SFIT_BF16, channels, from);
    }
}

/* ---- Forward, and the input gradient ------------------------------------------------------- */

/* The result's channels in `most` columns from `column` on. There are none between two phases. */
static sfit_range channels_at(const sfit_product *p, int64_t column, int64_t most) {
    const int64_t first = column % sfit_phase_columns(p);
    return (sfit_range){first, sfit_min(first + most, sfit_result_channels(p))};
}

/* The transformed filters of the strip of columns that holds `column`. */
static points filters_of(const sfit_task *task, int64_t column) {
    const int64_t spacing =
        (task->depth.end * STRIP) | SFIT_LINE_FLOATS; /* see sfit_point_floats */
    const int64_t strip = (column - task->columns.begin) / STRIP;
    return (points){task->shared + strip * POINTS * spacing, STRIP, spacing};
}

/* A square of a piece's filters, as [source's channel][place] vectors of the result's channels.
 * What the piece lacks is 0. */
static void read_filters(const sfit_product *p, const piece *of, int64_t source, sfit_range results,
                         float *to) {
    const int rows = lanes_left(source, sfit_source_channels(p));
    const int columns = (int)length_of(results);
    const int64_t pitch = (int64_t)p->taps * p->in;
    for (int place = 0; place < TAPS; place++, to += LANES) {
        const bool has = of->taps[place] >= 0;
        const float *from = p->weight + (has ? (int64_t)of->taps[place] * p->in : 0);
        if (has && p->pass == SFIT_FORWARD) {
            copy_transposed(from + results.begin * pitch + source, pitch, columns, rows, to,
                            TAPS * LANES);
            continue;
        }
        for (int64_t i = 0; i < LANES; i++) {
            store_vector(to + i * TAPS * LANES,
                         has && i < rows
                             ? load_lanes(from + (source + i) * pitch + results.begin, columns)
                             : sfit_all(0.0F));
        }
    }
}

/* One vector of the depth, for the task's columns from `column` to the end of their phase. */
static void transform_phase(const sfit_task *task, const cut *c, int64_t k, int64_t column) {
    const sfit_product *p = task->product;
    const piece *of = &c->pieces[k / sfit_piece_depth(p)];
    const sfit_range channels = channels_at(p, column, task->columns.end - column);
    _Alignas(64) float filters[LANES * TAPS * LANES];
    for (int64_t at = channels.begin; at < channels.end; at += LANES, column += LANES) {
        const points to = filters_of(task, column);
        read_filters(p, of, k - of->first, (sfit_range){at, sfit_min(at + LANES, channels.end)},
                     filters);
        for (int i = 0; i < lanes_left(k, task->depth.end); i++) {
            transform_square(filter_to_points, square_at(filters + i * TAPS * LANES, 3, LANES), 3,
                             points_at(to, k + i, column % STRIP), SIDE);
        }
    }
}

void VARIANT(transform_filters)(const sfit_task *task, sfit_cpu_part part) {
    const sfit_range depth = sfit_share(task->depth.end, LANES, part);
    const int64_t apart = sfit_phase_columns(task->product);
    cut c;
    for (int64_t column = task->columns.begin; column < task->columns.end;
         column += apart - column % apart) {
        cut_window(task, column, &c);
        for (int64_t k = depth.begin; k < depth.end; k += LANES) {
            transform_phase(task, &c, k, column);
        }
    }
}

/* `g` has the whole depth. A point at which every piece is 0 makes one product all the same, which
 * writes its zeros. */
static void multiply_live(const cut *c, int point, const sfit_gemm *g) {
    sfit_gemm part = *g;
    int at = 0;
    sfit_range depth = next_live(c, point, &at);
    do {
        part.a = g->a + depth.begin;
        part.b = g->b + depth.begin * STRIP;
        part.next = g->next + depth.begin * STRIP;
        part.depth = length_of(depth);
        VARIANT(gemm)(&part);
        part.add = true;
        depth = next_live(c, point, &at);
    } while (length_of(depth) > 0);
}

void VARIANT(winograd)(const sfit_task *task) {
    const int64_t tiles = length_of(task->units);
    const points inputs = points_in(task->own[0], tiles, task->depth.end);
    const points outputs = points_in(task->own[1], tiles, STRIP);
    cut c;
    cut_window(task, task->columns.begin, &c);
    transform_inputs(task, &c, task->units, inputs);
    for (int64_t column = task->columns.begin; column < task->columns.end; column += STRIP) {
        const sfit_range channels = channels_at(task->product, column, STRIP);
        const points filters = filters_of(task, column);
        if (length_of(channels) <= 0) {
            continue;
        }
        if (channels.begin == 0 && column > task->columns.begin) {
            cut_window(task, column, &c);
        }
        for (int i = 0; i < POINTS; i++) {
            multiply_live(&c, i,
                          &(sfit_gemm){.a = inputs.at + i * inputs.spacing,
                                       .b = filters.at + i * filters.spacing,
                                       .c = outputs.at + i * outputs.spacing,
                                       .rows = tiles,
                                       .columns = length_of(channels),
                                       .a_pitch = inputs.pitch,
                                       .a_step = 1,
                                       .b_pitch = filters.pitch,
                                       .c_pitch = outputs.pitch,
                                       .next = filters.at + (i + 1) * filters.spacing});
        }
        transform_outputs(task, &c.result, channels, outputs);
    }
}

/* ---- The weight gradient ------------------------------------------------------------------- */

/* A tile's sum waits in the task's last buffer, so that the bias's gradient is added in blocks. */
LANEWISE void read_gradients(const sfit_task *task, sfit_storage real, sfit_range units,
                             points to) {
    const sfit_product *p = task->product;
    const sfit_range columns = task->columns;
    const lattice y = {&p->y, {0, 0}, {1, 1}};
    tile_walk walk;
    begin_tiles(&walk, p, units, &y, TILE);
    for (int64_t row = 0; row < length_of(units); row++) {
        next_tile(&walk, p, &y, TILE);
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

/* The points that were left out hold anything, but they reach only the places that have no tap. */
static void write_filter_gradients(const sfit_task *task, const piece *of, points from) {
    const sfit_product *p = task->product;
    _Alignas(64) float filter[TAPS * LANES];
    for (int64_t c = task->columns.begin; c < task->columns.end; c++) {
        for (int64_t k = of->depth.begin; k < of->depth.end; k += LANES) {
            transform_square(points_to_filter,
                             points_at(from, c - task->columns.begin, k - task->depth.begin), SIDE,
                             square_at(filter, 3, LANES), 3);
            for (int place = 0; place < TAPS; place++) {
                if (of->taps[place] >= 0) {
                    put_lanes(task->weight, SFIT_F32,
                              (c * p->taps + of->taps[place]) * p->in + k - of->first,
                              lanes_left(k, of->depth.end), load_vector(filter + place * LANES),
                              task->accumulate);
                }
            }
        }
    }
}

/* `g` starts at the task's first depth, which is its columns. */
static void collect_live(const sfit_task *task, const cut *c, int point, const sfit_gemm *g) {
    sfit_gemm part = *g;
    int at = 0;
    for (sfit_range depth = next_live(c, point, &at); length_of(depth) > 0;
         depth = next_live(c, point, &at)) {
        part.b = g->b + (depth.begin - task->depth.begin);
        part.c = g->c + (depth.begin - task->depth.begin);
        part.next = g->next + (depth.begin - task->depth.begin) * g->depth;
        part.columns = length_of(depth);
        VARIANT(gemm)(&part);
    }
}

void VARIANT(winograd_weight_gradient)(const sfit_task *task) {
    const int64_t block = task->division->block;
    const points inputs = points_in(task->own[0], block, length_of(task->depth));
    const points gradients = points_in(task->own[1], block, length_of(task->columns));
    const points sums = points_in(task->own[2], length_of(task->columns), length_of(task->depth));
    cut c;
    cut_window(task, 0, &c);
    begin_bias_gradient(task);
    for (int64_t first = task->units.begin; first < task->units.end; first += block) {
        const sfit_range units = {first, sfit_min(first + block, task->units.end)};
        transform_inputs(task, &c, units, inputs);
        transform_gradients(task, units, gradients);
        for (int i = 0; i < POINTS; i++) {
            collect_live(task, &c, i,
                         &(sfit_gemm){.a = gradients.at + i * gradients.spacing,
                                      .b = inputs.at + i * inputs.spacing,
                                      .c = sums.at + i * sums.spacing,
                                      .rows = length_of(task->columns),
                                      .depth = length_of(units),
                                      .a_pitch = 1,
                                      .a_step = gradients.pitch,
                                      .b_pitch = inputs.pitch,
                                      .c_pitch = sums.pitch,
                                      .add = first > task->units.begin,
                                      .next = inputs.at + (i + 1) * inputs.spacing});
        }
    }
    for (int i = 0; i < c.count; i++) {
        write_filter_gradients(task, &c.pieces[i], sums);
    }
}
