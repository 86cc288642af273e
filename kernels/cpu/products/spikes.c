/* Products that visit only the spikes of x, by scanning masks of 64 bits.
 *
 * A spike adds up to nine vectors, its addends, from a table in the first-level cache to sums in
 * registers. An addend is a tap and a vector of y's channels. Going forward a mask is 64 channels
 * of a pixel and the table holds weights; for the weight gradient a mask is 64 positions of a
 * channel and the table is y's gradient on the grid. Counts go a binary digit, or plane, at a time.
 */
#include "kernels/cpu/products/masks.h"

enum {
    ADDENDS = SFIT_SPIKE_ADDENDS,
    SPAN = 6 /* masks of positions whose table fits in the first-level cache */
};

/* A block of pieces on its grid. */
typedef struct block {
    const sfit_task *task;
    sfit_spike_grid grid;
    sfit_range pieces;
    int64_t positions;
    int64_t vectors, spacing; /* of y's channels; the floats between their grids */
    float *origin;            /* the first position of the first grid */
    mask *masks;              /* [plane][position] */
} block;

/* The taps that read one phase of x. */
typedef struct phase {
    int32_t first[2]; /* its first row and column in x */
    int32_t count, tap[SFIT_SPIKE_MOST_TAPS], distance[SFIT_SPIKE_MOST_TAPS];
} phase;

/* The addends that are added together. */
typedef struct group {
    int count;
    int32_t tap[ADDENDS];
    int64_t column[ADDENDS];
    float *grid[ADDENDS]; /* where the output of a spike at position 0 lies */
} group;

static block block_of(const sfit_task *task, sfit_range pieces) {
    block b = {.task = task, .grid = sfit_spike_grid_of(task->product), .pieces = pieces};
    b.positions = sfit_grid_positions(&b.grid, length_of(pieces));
    b.vectors = sfit_ceil_div(length_of(task->columns), LANES);
    b.spacing = sfit_grid_spacing(&b.grid, length_of(pieces)) * LANES;
    b.origin = task->own[0] + (int64_t)b.grid.margin * LANES;
    b.masks = (mask *)task->own[1];
    return b;
}

/* The phase that `leader` reads; it has no taps unless that is the first to read it. */
static phase phase_of(const block *b, int32_t leader) {
    const sfit_product *p = b->task->product;
    phase result = {0};
    for (int32_t tap = 0; tap < p->taps; tap++) {
        int32_t shift[2];
        bool same = true;
        for (int axis = 0; axis < 2; axis++) {
            const int32_t across = p->window.size[1];
            const int32_t own = axis == 0 ? tap / across : tap % across;
            const int32_t led = axis == 0 ? leader / across : leader % across;
            same = same && (own - led) * p->dilation[axis] % p->window.stride[axis] == 0;
            shift[axis] = sfit_tap_shift(p, axis, own) - b->grid.least_shift[axis];
            result.first[axis] = led * p->dilation[axis] - p->window.padding[axis] -
                                 sfit_tap_shift(p, axis, led) * p->window.stride[axis];
        }
        if (same && tap < leader) {
            break;
        }
        if (same) {
            result.tap[result.count] = tap;
            result.distance[result.count++] = shift[0] * b->grid.pitch + shift[1];
        }
    }
    return result;
}

/* The group that starts at addend `first`, of as few equal groups as will do. */
static group group_at(const block *b, const phase *ph, int64_t first) {
    const int64_t left = b->vectors * ph->count - first;
    group g = {.count = (int)sfit_ceil_div(left, sfit_ceil_div(left, ADDENDS))};
    for (int i = 0; i < g.count; i++) {
        const int64_t vector = (first + i) / ph->count;
        const int64_t tap = (first + i) % ph->count;
        g.tap[i] = ph->tap[tap];
        g.column[i] = b->task->columns.begin + vector * LANES;
        g.grid[i] = b->origin + vector * b->spacing - (int64_t)ph->distance[tap] * LANES;
    }
    return g;
}

typedef struct piece {
    int64_t frame, corner[2], position;
} piece;

static piece piece_at(const block *b, int64_t index) {
    const sfit_spike_grid *g = &b->grid;
    const int64_t in_frame = (int64_t)g->pieces[0] * g->pieces[1];
    const int64_t place = index % in_frame;
    return (piece){sfit_chosen_frame(b->task->product, index / in_frame),
                   {place / g->pieces[1] * g->size[0], place % g->pieces[1] * g->size[1]},
                   (index - b->pieces.begin) * g->positions};
}

/* ---- Masks --------------------------------------------------------------------------------- */

/* Of `count` pixels that lie `step` bytes apart. Returns the planes that hold any spike, as bits.
 */
static unsigned gather_run(const block *b, const uint8_t *from, int64_t step, int64_t count,
                           int channels, mask *to) {
    if (b->task->product->x.storage == SFIT_BITS) {
        const int first_bit = b->task->product->first_bit;
        for (int64_t i = 0; i < count; i++) {
            to[i] = bits_from((const uint32_t *)(from + i * step), first_bit, channels);
        }
        return 1;
    }
    unsigned planes = 0;
    for (int plane = 0; plane < SFIT_SPIKE_PLANES; plane++, to += b->positions) {
        uint64_t any = 0;
        for (int64_t i = 0; i < count; i++) {
            to[i] = digits_of(from + i * step, channels, plane);
            any |= to[i];
        }
        planes |= (unsigned)(any != 0) << plane;
    }
    return planes;
}

/* The grid's rows or columns of a piece that lie in x; `*first` is where in x they start. */
static sfit_range inside_x(const block *b, const phase *ph, const piece *at, int axis,
                           int64_t *first) {
    const sfit_product *p = b->task->product;
    const int64_t stride = p->window.stride[axis];
    const int64_t start = at->corner[axis] + b->grid.least_shift[axis];
    const int64_t size = sfit_ceil_div((axis ? p->x.width : p->x.height) - ph->first[axis], stride);
    const sfit_range range = {sfit_max(-start, 0),
                              sfit_min(size - start, b->grid.size[axis] + b->grid.gutter[axis])};
    *first = (start + range.begin) * stride + ph->first[axis];
    return range;
}

/* Fills the masks with a chunk of channels of one phase. Returns as gather_run does. */
static unsigned gather_masks(const block *b, const phase *ph, int64_t channel) {
    const sfit_product *p = b->task->product;
    const bool bits = p->x.storage == SFIT_BITS;
    const int64_t bytes = sfit_row_bytes(&p->x);
    const uint8_t *x = (const uint8_t *)p->x.data + (bits ? channel / 8 : channel);
    unsigned planes = 0;
    memset(b->masks, 0, (size_t)(b->positions * (bits ? 1 : SFIT_SPIKE_PLANES)) * sizeof(mask));
    for (int64_t index = b->pieces.begin; index < b->pieces.end; index++) {
        const piece at = piece_at(b, index);
        int64_t row = 0;
        int64_t column = 0;
        const sfit_range rows = inside_x(b, ph, &at, 0, &row);
        const sfit_range columns = inside_x(b, ph, &at, 1, &column);
        for (int64_t i = rows.begin; i < rows.end && columns.begin < columns.end; i++) {
            const int64_t pixel = (at.frame * p->x.height + row) * p->x.width + column;
            planes |= gather_run(b, x + pixel * bytes, p->window.stride[1] * bytes,
                                 length_of(columns), (int)sfit_min(CHUNK, p->in - channel),
                                 b->masks + at.position + i * b->grid.pitch + columns.begin);
            row += p->window.stride[0];
        }
    }
    return planes;
}

/* ---- The inner loops ----------------------------------------------------------------------- */

/* One plane's masks, and a group's rows of weights or of gradients: [channel][addend] vectors. */
typedef struct sweep {
    const mask *masks;
    int64_t positions, channels;
    float *rows;
    float worth; /* of a set bit */
} sweep;

LANEWISE void spread_weights(const sweep s, const group *g, int addends) {
    float *grid[ADDENDS];
    UNROLLED for (int j = 0; j < addends; j++) {
        grid[j] = g->grid[j];
    }
    for (int64_t position = 0; position < s.positions; position++) {
        uint64_t spikes = s.masks[position];
        if (!spikes) {
            continue;
        }
        sfit_value sums[ADDENDS] = {0};
        for (; spikes; spikes &= spikes - 1) {
            const float *row = s.rows + (size_t)__builtin_ctzll(spikes) * addends * LANES;
            UNROLLED for (int j = 0; j < addends; j++) {
                sums[j] += load_vector(row + j * LANES);
            }
        }
        UNROLLED for (int j = 0; j < addends; j++) {
            float *to = grid[j] + position * LANES;
            store_vector(to, multiply_add(sums[j], sfit_all(s.worth), load_vector(to)));
        }
    }
}

LANEWISE void collect_gradients(const sweep s, const group *g, int addends) {
    const float *grid[ADDENDS];
    UNROLLED for (int j = 0; j < addends; j++) {
        grid[j] = g->grid[j];
    }
    for (int64_t first = 0; first < s.positions; first += SPAN * CHUNK) {
        const int64_t end = sfit_min(first + SPAN * CHUNK, s.positions);
        for (int64_t channel = 0; channel < s.channels; channel++) {
            sfit_value sums[ADDENDS] = {0};
            for (int64_t at = first; at < end; at += CHUNK) {
                for (uint64_t spikes = s.masks[at + channel]; spikes; spikes &= spikes - 1) {
                    const int64_t position = at + __builtin_ctzll(spikes);
                    UNROLLED for (int j = 0; j < addends; j++) {
                        sums[j] += load_vector(grid[j] + position * LANES);
                    }
                }
            }
            UNROLLED for (int j = 0; j < addends; j++) {
                float *to = s.rows + (channel * addends + j) * LANES;
                store_vector(to, multiply_add(sums[j], sfit_all(s.worth), load_vector(to)));
            }
        }
    }
}

/* A copy of each loop for each number of addends, so that the sums stay in registers. */
typedef void sweep_loop(const sweep *s, const group *g);

#define LOOPS_FOR(addends)                                                                         \
    static void spread_##addends(const sweep *s, const group *g) {                                 \
        spread_weights(*s, g, addends);                                                            \
    }                                                                                              \
    static void collect_##addends(const sweep *s, const group *g) {                                \
        collect_gradients(*s, g, addends);                                                         \
    }

LOOPS_FOR(1)
LOOPS_FOR(2)
LOOPS_FOR(3)
LOOPS_FOR(4)
LOOPS_FOR(5)
LOOPS_FOR(6)
LOOPS_FOR(7)
LOOPS_FOR(8)
LOOPS_FOR(9)

static sweep_loop *const SPREAD[ADDENDS] = {spread_1, spread_2, spread_3, spread_4, spread_5,
                                            spread_6, spread_7, spread_8, spread_9};
static sweep_loop *const COLLECT[ADDENDS] = {collect_1, collect_2, collect_3, collect_4, collect_5,
                                             collect_6, collect_7, collect_8, collect_9};

static void sweep_planes(const block *b, const group *g, unsigned planes, int64_t channel,
                         float *rows, sweep_loop *const loops[ADDENDS]) {
    for (; planes; planes &= planes - 1) {
        const int plane = __builtin_ctz(planes);
        sweep s = {b->masks + plane * b->positions, b->positions,
                   sfit_min(CHUNK, b->task->product->in - channel), NULL,
                   b->task->product->x.scale * (float)(1 << plane)};
        s.rows = rows;
        loops[g->count - 1](&s, g);
    }
}

/* ---- Between y and the grids --------------------------------------------------------------- */

LANEWISE void exchange_run(const block *b, bool forward, sfit_storage real, char *y, float *grid,
                           int64_t pixels) {
    const sfit_product *p = b->task->product;
    const sfit_range columns = b->task->columns;
    const int64_t bytes = sfit_row_bytes(&p->y);
    const int64_t next_row = p->y.width * bytes;
    const int64_t spacing = b->spacing;
    for (int64_t i = 0; i < pixels; i++, y += bytes) {
        float *at = grid + i * LANES;
        for (int64_t c = columns.begin; c < columns.end; c += LANES, at += spacing) {
            const int count = lanes_left(c, columns.end);
            fetch(y, next_row + c * (real == SFIT_F32 ? 4 : 2));
            if (forward) {
                store_real_lanes(y, real, c, count, load_vector(at) + load_bias(p, c, count));
            } else {
                store_vector(at, load_real_lanes(y, real, c, count));
            }
        }
    }
}

/* Forward, the grids go to y; otherwise y comes to them. */
LANEWISE void exchange(const block *b, bool forward) {
    const sfit_tensor *y = &b->task->product->y;
    for (int64_t index = b->pieces.begin; index < b->pieces.end; index++) {
        const piece at = piece_at(b, index);
        const int64_t pixels = sfit_min(b->grid.size[1], y->width - at.corner[1]);
        for (int64_t i = 0; i < sfit_min(b->grid.size[0], y->height - at.corner[0]); i++) {
            const int64_t pixel =
                (at.frame * y->height + at.corner[0] + i) * y->width + at.corner[1];
            char *row = (char *)y->data + pixel * sfit_row_bytes(y);
            float *grid = b->origin + (at.position + i * b->grid.pitch) * LANES;
            if (y->storage == SFIT_F32) {
                exchange_run(b, forward, SFIT_F32, row, grid, pixels);
            } else {
                exchange_run(b, forward, SFIT_BF16, row, grid, pixels);
            }
        }
    }
}

static void clear_grids(const block *b) {
    memset(b->task->own[0], 0, (size_t)(b->vectors * b->spacing) * sizeof(float));
}

/* ---- Forward ------------------------------------------------------------------------------- */

static void read_weights(const block *b, const group *g, int64_t channel, float *rows) {
    const sfit_product *p = b->task->product;
    const int64_t pitch = (int64_t)p->taps * p->in;
    for (int j = 0; j < g->count; j++) {
        const float *from = p->weight + g->column[j] * pitch + (int64_t)g->tap[j] * p->in;
        for (int64_t k = channel; k < sfit_min(channel + CHUNK, p->in); k += LANES) {
            copy_transposed(from + k, pitch, lanes_left(g->column[j], p->out), lanes_left(k, p->in),
                            rows + ((k - channel) * g->count + j) * LANES, g->count * LANES);
        }
    }
}

void VARIANT(spikes_forward)(const sfit_task *task) {
    const block b = block_of(task, task->units);
    clear_grids(&b);
    for (int32_t leader = 0; leader < task->product->taps; leader++) {
        const phase ph = phase_of(&b, leader);
        for (int64_t k = 0; ph.count > 0 && k < task->depth.end; k += CHUNK) {
            const unsigned planes = gather_masks(&b, &ph, k);
            for (int64_t addend = 0; addend < b.vectors * ph.count;) {
                const group g = group_at(&b, &ph, addend);
                read_weights(&b, &g, k, task->own[2]);
                sweep_planes(&b, &g, planes, k, task->own[2], SPREAD);
                addend += g.count;
            }
        }
    }
    exchange(&b, true);
}

/* ---- The weight gradient ------------------------------------------------------------------- */

static void write_gradients(const block *b, const group *g, int64_t channel, const float *rows) {
    const sfit_task *task = b->task;
    const sfit_product *p = task->product;
    for (int j = 0; j < g->count; j++) {
        for (int64_t k = channel; k < sfit_min(channel + CHUNK, p->in); k += LANES) {
            _Alignas(64) float turned[LANES * LANES];
            copy_transposed(rows + ((k - channel) * g->count + j) * LANES, g->count * LANES, LANES,
                            LANES, turned, LANES);
            for (int i = 0; i < lanes_left(g->column[j], p->out); i++) {
                const int64_t at = ((g->column[j] + i) * p->taps + g->tap[j]) * p->in + k;
                put_lanes(task->weight, SFIT_F32, at, lanes_left(k, p->in),
                          load_vector(turned + i * LANES), task->accumulate);
            }
        }
    }
}

static unsigned gather_transposed(const block *b, const phase *ph, int64_t channel) {
    const unsigned planes = gather_masks(b, ph, channel);
    for (int plane = 0; plane < SFIT_SPIKE_PLANES; plane++) {
        for (int64_t at = 0; (planes >> plane & 1U) && at < b->positions; at += CHUNK) {
            VARIANT(transpose_masks)(b->masks + plane * b->positions + at);
        }
    }
    return planes;
}

/* The sums lie in the order in which this visits them. */
static void collect_block(const block *b) {
    const sfit_task *task = b->task;
    float *rows = task->own[2];
    for (int32_t leader = 0; leader < task->product->taps; leader++) {
        const phase ph = phase_of(b, leader);
        for (int64_t k = task->depth.begin; ph.count > 0 && k < task->depth.end; k += CHUNK) {
            const unsigned planes = gather_transposed(b, &ph, k);
            for (int64_t addend = 0; addend < b->vectors * ph.count;) {
                const group g = group_at(b, &ph, addend);
                const size_t floats = (size_t)g.count * CHUNK * LANES;
                if (b->pieces.begin == task->units.begin) {
                    memset(rows, 0, floats * sizeof(float));
                }
                sweep_planes(b, &g, planes, k, rows, COLLECT);
                if (b->pieces.end == task->units.end) {
                    write_gradients(b, &g, k, rows);
                }
                rows += floats;
                addend += g.count;
            }
        }
    }
}

void VARIANT(spikes_weight_gradient)(const sfit_task *task) {
    const int64_t most = task->division->block;
    begin_bias_gradient(task);
    for (int64_t first = task->units.begin; first < task->units.end; first += most) {
        const block b =
            block_of(task, (sfit_range){first, sfit_min(first + most, task->units.end)});
        clear_grids(&b);
        exchange(&b, false);
        for (int64_t v = 0; v < b.vectors; v++) {
            add_bias_gradient(task, task->columns.begin + v * LANES, b.origin + v * b.spacing,
                              LANES, b.positions);
        }
        collect_block(&b);
    }
}
