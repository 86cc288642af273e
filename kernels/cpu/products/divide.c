/* Cutting a pass into tasks, and the scratch into their buffers. */
#include "kernels/cpu/products/products.h"

enum {
    PIECE_WIDTH = 64,        /* with the gutter: three rows of the grid stay in the first cache */
    GRID_FLOATS = 1 << 18,   /* of a block of pieces: about the second cache */
    FILTER_FLOATS = 5 << 19, /* of a panel of Winograd's filters: a share of the last cache */
    TILE_FLOATS = 1 << 20,   /* of a block of Winograd's tiles */
    SMALL_WEIGHTS = 1 << 18, /* few enough for every worker to have a copy of their gradient */
    RING_FLOATS = 3 << 14,   /* well within the second cache */
    WIDEST_GUTTER = 16,
    WINOGRAD_FEWEST_CHANNELS = 16
};

/* Whether each pixel of y reads the same pixel of x and no other. */
static bool is_pointwise(const sfit_product *p) {
    const sfit_window *w = &p->window;
    return p->taps == 1 && w->stride[0] == 1 && w->stride[1] == 1 && w->padding[0] == 0 &&
           w->padding[1] == 0;
}

static void *from_channel(const sfit_tensor *t, int64_t channel) {
    const int64_t offset =
        t->storage == SFIT_BITS ? channel / 32 * 4 : channel * (sfit_row_bytes(t) / t->channels);
    return t->data ? (char *)t->data + offset : NULL;
}

sfit_product sfit_product_of(const sfit_op *op, int32_t lanes) {
    const sfit_conv_args *a = &op->conv;
    const bool linear = op->kind >= SFIT_OP_LINEAR;
    const int32_t groups = linear ? 1 : sfit_conv_groups(a);
    sfit_product p = {
        .pass = (sfit_product_pass)(op->kind - (linear ? SFIT_OP_LINEAR : SFIT_OP_CONV)),
        .x = a->x,
        .y = a->y,
        .weight = a->weight.data,
        .bias = a->bias.data,
        .in = a->x.channels / groups,
        .out = a->weight.samples / groups,
        .groups = groups,
        .lanes = lanes,
        .window = linear ? (sfit_window){{1, 1}, {1, 1}, {0, 0}} : a->window,
        .dilation = {a->gaps[0] + 1, a->gaps[1] + 1},
        .accumulate = op->accumulate && op->kind != SFIT_OP_CONV && op->kind != SFIT_OP_LINEAR,
        .frames = sfit_frames(&a->y)};
    p.taps = p.window.size[0] * p.window.size[1];
    p.y.data = from_channel(&p.y, linear ? op->at.first_row : 0);
    if (is_pointwise(&p) && sfit_pixels(&p.y) <= INT32_MAX) { /* one long row is quicker */
        p.x.width = p.y.width = (int32_t)sfit_pixels(&p.y);
        p.x.height = p.y.height = 1;
    }
    return p;
}

sfit_product sfit_group_of(const sfit_product *p, int32_t group) {
    sfit_product one = *p;
    const int64_t first_in = (int64_t)group * p->in;
    const int64_t first_out = (int64_t)group * p->out;
    one.groups = 1;
    one.x.data = from_channel(&p->x, first_in);
    one.y.data = from_channel(&p->y, first_out);
    one.first_bit = p->x.storage == SFIT_BITS ? (int32_t)(first_in % 32) : 0;
    one.weight = p->weight ? p->weight + first_out * p->taps * p->in : NULL;
    one.bias = p->bias ? p->bias + first_out : NULL;
    return one;
}

static int64_t phase_count(const sfit_product *p) {
    return (int64_t)sfit_phases(p, 0) * sfit_phases(p, 1);
}

static int64_t common_divisor(int64_t a, int64_t b) {
    return b == 0 ? a : common_divisor(b, a % b);
}

sfit_phase_taps sfit_phase_taps_of(const sfit_product *p, int axis, int32_t phase) {
    const int32_t size = p->window.size[axis];
    const int32_t stride = p->window.stride[axis];
    const int32_t padding = p->window.padding[axis];
    const int32_t dilation = p->dilation[axis];
    if (p->pass != SFIT_INPUT_GRADIENT) {
        return (sfit_phase_taps){size, 0, 1, stride, -padding, dilation};
    }
    const int32_t divisor = (int32_t)common_divisor(stride, dilation);
    const int32_t period = stride / divisor;
    int32_t last = size - 1;
    while (last >= 0 && (phase + padding - last * dilation) % stride != 0) {
        last--;
    }
    return (sfit_phase_taps){.count = (last + period) / period,
                             .first = last,
                             .every = -period,
                             .stride = 1,
                             .offset = (phase + padding - last * dilation) / stride,
                             .step = dilation / divisor};
}

static int32_t gutter_of(const sfit_product *p, int axis) {
    return sfit_tap_shift(p, axis, p->window.size[axis] - 1) - sfit_tap_shift(p, axis, 0);
}

/* Covers `taps` pixels from `first` on. Spare places go to both ends, where each saves a point. */
static void add_pieces(sfit_pieces *pieces, int32_t first, int32_t taps) {
    const int32_t count = (taps + 2) / 3;
    const int32_t lead = 3 * count > taps;
    for (int32_t i = 0; i < count && pieces->count + i < SFIT_WINOGRAD_MOST_PIECES; i++) {
        pieces->origin[pieces->count + i] = first + (3 * i - lead) * pieces->step;
    }
    pieces->count += count;
}

/* The phases of an input gradient share their pieces, and so the transforms of y. */
sfit_pieces sfit_pieces_of(const sfit_product *p, int axis) {
    const int32_t size = p->window.size[axis];
    const int32_t stride = p->window.stride[axis];
    const int32_t padding = p->window.padding[axis];
    sfit_pieces pieces = {.step = p->pass == SFIT_INPUT_GRADIENT ? 1 : stride};
    if (p->pass == SFIT_INPUT_GRADIENT) {
        const int32_t first = -sfit_tap_shift(p, axis, size - 1);
        add_pieces(&pieces, first, (int32_t)sfit_ceil_div(padding, stride) - first + 1);
        return pieces;
    }
    for (int32_t tap = 0; tap < sfit_min(size, stride); tap++) {
        add_pieces(&pieces, tap - padding, (int32_t)sfit_ceil_div(size - tap, stride));
    }
    return pieces;
}

uint32_t sfit_live_points(const sfit_product *p, int axis, int32_t origin, int32_t phase) {
    static const uint32_t OF_PLACE[] = {0x1F, 0x1E, 0x3E};
    uint32_t points = 0;
    for (int32_t place = 0; place < 3; place++) {
        points |= sfit_piece_tap(p, axis, origin, phase, place) >= 0 ? OF_PLACE[place] : 0;
    }
    return points;
}

int64_t sfit_winograd_products(const sfit_product *p) {
    int64_t along[2] = {0, 0};
    for (int axis = 0; axis < 2; axis++) {
        const sfit_pieces pieces = sfit_pieces_of(p, axis);
        for (int32_t i = 0; i < pieces.count * sfit_phases(p, axis); i++) {
            along[axis] += __builtin_popcount(
                sfit_live_points(p, axis, pieces.origin[i % pieces.count], i / pieces.count));
        }
    }
    return along[0] * along[1];
}

static int64_t winograd_depth(const sfit_product *p) {
    const int64_t pieces = (int64_t)sfit_pieces_of(p, 0).count * sfit_pieces_of(p, 1).count;
    return (pieces - 1) * sfit_piece_depth(p) + sfit_source_channels(p);
}

/* A tile that is mostly padding takes more multiplications than the plain sum, and rounds worse. */
static bool winograd_serves(const sfit_product *p) {
    bool fits = p->taps > 1 && sfit_min(p->in, p->out) >= WINOGRAD_FEWEST_CHANNELS &&
                (p->groups == 1 || p->x.storage != SFIT_BITS || p->in % p->lanes == 0);
    for (int axis = 0; axis < 2; axis++) {
        fits = fits && p->dilation[axis] == 1 &&
               p->window.stride[axis] <= SFIT_WINOGRAD_MOST_PIECES &&
               sfit_pieces_of(p, axis).count <= SFIT_WINOGRAD_MOST_PIECES;
    }
    return fits &&
           sfit_max(winograd_depth(p), sfit_result_channels(p)) <= SFIT_WINOGRAD_MOST_CHANNELS &&
           sfit_winograd_products(p) * sfit_winograd_tiles(p) <= p->taps * sfit_pixels(&p->y);
}

bool sfit_method_serves(sfit_method method, const sfit_product *p) {
    const bool reads_spikes = p->pass != SFIT_INPUT_GRADIENT && sfit_is_packed(p->x.storage);
    const bool unpadded_pixel = p->taps == 1 && p->window.padding[0] + p->window.padding[1] == 0;
    switch (method) {
    case SFIT_BY_SPIKES:
        return reads_spikes && !unpadded_pixel && p->taps <= SFIT_SPIKE_MOST_TAPS &&
               gutter_of(p, 0) <= WIDEST_GUTTER && gutter_of(p, 1) <= WIDEST_GUTTER;
    case SFIT_BY_LISTS:
        return reads_spikes && unpadded_pixel;
    case SFIT_BY_LANES:
        return p->groups > 1 && sfit_max(p->in, p->out) <= p->lanes;
    case SFIT_BY_WINOGRAD:
        return winograd_serves(p);
    default:
        return true;
    }
}

/* The size of the fewest equal parts of at most `most`, which is a multiple of `unit`. */
static int64_t even_part(int64_t total, int64_t most, int64_t unit) {
    return sfit_ceil_to(sfit_ceil_div(total, sfit_ceil_div(total, most)), unit);
}

/* Columns for the spikes of one pixel to have enough addends. */
static int64_t spike_columns(const sfit_product *p) {
    const int64_t phases = (int64_t)p->window.stride[0] * p->window.stride[1];
    return sfit_min(sfit_whole_lines(p->out), p->taps >= 4 * phases ? 64 : 128);
}

sfit_spike_grid sfit_spike_grid_of(const sfit_product *p) {
    sfit_spike_grid g = {.least_shift = {sfit_tap_shift(p, 0, 0), sfit_tap_shift(p, 1, 0)},
                         .gutter = {gutter_of(p, 0), gutter_of(p, 1)}};
    g.size[1] = (int32_t)even_part(p->y.width, PIECE_WIDTH - g.gutter[1], 1);
    g.pitch = g.size[1] + g.gutter[1];
    const int64_t most_rows = GRID_FLOATS / spike_columns(p) / g.pitch - g.gutter[0];
    g.size[0] = (int32_t)even_part(p->y.height, most_rows, 1);
    g.pieces[0] = (int32_t)sfit_ceil_div(p->y.height, g.size[0]);
    g.pieces[1] = (int32_t)sfit_ceil_div(p->y.width, g.size[1]);
    g.positions = (g.size[0] + g.gutter[0]) * g.pitch;
    g.margin = g.gutter[0] * g.pitch + g.gutter[1];
    return g;
}

/* Its buffers: the grids of y, the masks, and the rows of weights or of their gradients. */
static void divide_spikes(const sfit_product *p, sfit_division *d) {
    const sfit_spike_grid g = sfit_spike_grid_of(p);
    const int64_t planes = p->x.storage == SFIT_COUNTS ? SFIT_SPIKE_PLANES : 1;
    d->units = p->frames * g.pieces[0] * g.pieces[1];
    d->column_panel = spike_columns(p);
    d->block = sfit_min(d->units, GRID_FLOATS / sfit_max(d->column_panel, 64) / g.positions);
    d->block = sfit_max(d->block, 1);
    d->own_floats[0] = sfit_grid_spacing(&g, d->block) * d->column_panel;
    d->own_floats[1] = 2 * planes * sfit_grid_positions(&g, d->block);
    d->own_floats[2] = SFIT_SPIKE_CHUNK * SFIT_SPIKE_ADDENDS * SFIT_LINE_FLOATS;
    if (p->pass == SFIT_WEIGHT_GRADIENT) {
        d->depth_panel = even_part(p->in, 256, SFIT_SPIKE_CHUNK);
        d->own_floats[2] = d->depth_panel * p->taps * d->column_panel;
    }
}

/* Its buffers: the tiles of the input, those of the output or its gradient, the filters'
 * gradients, and each tile's share of the bias's. */
static void divide_winograd(const sfit_product *p, sfit_division *d) {
    d->units = p->frames * sfit_winograd_tiles(p);
    d->depth = winograd_depth(p);
    d->columns += (phase_count(p) - 1) * sfit_phase_columns(p);
    if (p->pass == SFIT_WEIGHT_GRADIENT) {
        d->column_panel = even_part(d->columns, 128, SFIT_LINE_FLOATS);
        d->depth_panel = even_part(d->depth, 128, SFIT_LINE_FLOATS);
        d->block = sfit_min(d->units, d->column_panel + d->depth_panel > 128 ? 96 : 32);
        d->own_floats[0] = SFIT_WINOGRAD_POINTS * sfit_point_floats(d->block, d->depth_panel);
        d->own_floats[1] = SFIT_WINOGRAD_POINTS * sfit_point_floats(d->block, d->column_panel);
        d->own_floats[2] =
            SFIT_WINOGRAD_POINTS * sfit_point_floats(d->column_panel, d->depth_panel);
        d->own_floats[3] = d->block * d->column_panel;
        return;
    }
    const int64_t row = SFIT_WINOGRAD_POINTS * sfit_whole_lines(d->depth);
    const int64_t strips = sfit_max(FILTER_FLOATS / row / SFIT_GEMM_COLUMNS, 1);
    d->column_panel = even_part(d->columns, strips * SFIT_GEMM_COLUMNS, SFIT_GEMM_COLUMNS);
    d->grain = SFIT_GEMM_ROWS;
    d->block = sfit_min(d->depth <= 128 ? 24 : 48, sfit_ceil_to(TILE_FLOATS / row, d->grain));
    d->block = sfit_min(d->block, sfit_ceil_to(d->units, d->grain));
    d->own_floats[0] = SFIT_WINOGRAD_POINTS * sfit_point_floats(d->block, d->depth);
    d->own_floats[1] = SFIT_WINOGRAD_POINTS * sfit_point_floats(d->block, SFIT_GEMM_COLUMNS);
    d->shared_floats =
        SFIT_WINOGRAD_POINTS * (d->depth + 2) * d->column_panel; /* any strip, padded */
}

sfit_patch_shape sfit_patch_shape_of(const sfit_product *p, bool folded) {
    if (folded) {
        return (sfit_patch_shape){sfit_folded_cells(p, 0) * sfit_folded_cells(p, 1),
                                  (int64_t)sfit_folded_taps(p, 0) * sfit_folded_taps(p, 1) * p->out,
                                  phase_count(p) * p->in};
    }
    return (sfit_patch_shape){sfit_cells(p, 0) * sfit_cells(p, 1),
                              p->taps * sfit_source_channels(p), sfit_result_channels(p)};
}

static double patch_work(const sfit_product *p, bool folded) {
    const sfit_patch_shape shape = sfit_patch_shape_of(p, folded);
    return (double)shape.cells * (double)shape.depth *
           (double)(sfit_ceil_to(shape.columns, p->lanes) + SFIT_ELEMENT_COPY);
}

bool sfit_folds_phases(const sfit_product *p) {
    return phase_count(p) > 1 && p->in == p->x.channels && p->dilation[0] == 1 &&
           p->dilation[1] == 1 && patch_work(p, true) < patch_work(p, false);
}

/* Each band reads the weights again, so it is long unless its sums have to wait in the scratch. */
static void divide_patch_bands(const sfit_product *p, sfit_division *d) {
    const int64_t depth = sfit_min(sfit_whole_lines(d->depth), SFIT_PATCH_DEPTH);
    const bool in_place = sfit_result_of(p)->storage == SFIT_F32 && phase_count(p) == 1 &&
                          !sfit_is_packed(sfit_source_of(p)->storage);
    const bool sums_wait = p->bf16_pairs || (d->depth > SFIT_PATCH_DEPTH && !in_place);
    const int64_t waiting_rows = p->bf16_pairs ? 576 : 1152;
    d->column_panel = even_part(d->columns, 192, SFIT_GEMM_COLUMNS);
    d->grain = SFIT_GEMM_ROWS;
    d->block = sfit_min(sfit_ceil_to(d->units, d->grain), sums_wait ? waiting_rows : 2304);
    d->own_floats[0] = (p->bf16_pairs ? d->block : SFIT_PATCH_RUN) * sfit_patch_pitch(depth);
    d->own_floats[1] = depth * d->column_panel;
    d->own_floats[2] = (sums_wait ? d->block : SFIT_PATCH_RUN) *
                       sfit_min(d->column_panel, sfit_whole_lines(d->columns));
}

/* Its buffers: the two factors, their product, and the factors as pairs of bf16. */
static void divide_patches(const sfit_product *p, sfit_division *d) {
    const sfit_patch_shape shape = sfit_patch_shape_of(p, sfit_folds_phases(p));
    d->units = p->frames * shape.cells;
    d->depth = shape.depth;
    d->columns = shape.columns;
    if (p->pass == SFIT_WEIGHT_GRADIENT) {
        d->column_panel = even_part(d->columns, 4 * SFIT_GRADIENT_RUN, SFIT_LINE_FLOATS);
        d->depth_panel = even_part(d->depth, 192, SFIT_LINE_FLOATS);
        d->block = sfit_min(d->units, 144);
        d->own_floats[0] = d->block * SFIT_GRADIENT_RUN;
        d->own_floats[1] = d->block * sfit_patch_pitch(d->depth_panel);
    } else {
        divide_patch_bands(p, d);
    }
    if (p->bf16_pairs) {
        d->own_floats[3] =
            (d->own_floats[0] + d->own_floats[1]) / 2 + d->column_panel + SFIT_PATCH_DEPTH;
    }
}

/* Its buffers: the sums; the lists' entries and then their ends; their counts; and the table. */
static void divide_lists(const sfit_product *p, sfit_division *d) {
    d->units = p->frames * sfit_pixels(&p->y);
    d->column_panel = even_part(d->columns, 384, SFIT_LIST_COLUMNS);
    const int64_t tables = sfit_listed_tables(p);
    d->block = sfit_min(d->units, tables > 1 ? 1024 : 512);
    int64_t lists = d->block * tables;
    if (p->pass == SFIT_WEIGHT_GRADIENT) {
        lists = d->depth_panel = even_part(p->in, 384, SFIT_SPIKE_CHUNK);
        d->own_floats[0] = lists * d->column_panel;
    } else if (p->in > SFIT_LIST_DEPTH) {
        d->own_floats[0] = d->block * (tables > 1 ? SFIT_LIST_COLUMNS : d->column_panel);
    }
    d->own_floats[1] = lists * (SFIT_LIST_ROOM / 4 + 1);
    d->own_floats[2] = p->x.storage == SFIT_COUNTS ? lists * SFIT_LIST_ROOM : 0;
    d->own_floats[3] = (SFIT_LIST_DEPTH + 1) * SFIT_LIST_COLUMNS;
}

sfit_ring sfit_ring_of(const sfit_product *p) {
    const bool backward = p->pass == SFIT_INPUT_GRADIENT;
    const sfit_tensor *source = sfit_source_of(p);
    const int64_t high = (int64_t)(p->window.size[0] - 1) * p->dilation[0] + 1;
    const int64_t wide = (int64_t)(p->window.size[1] - 1) * p->dilation[1] + 1;
    const int64_t margin = backward ? wide : p->window.padding[1];
    const int32_t groups = p->lanes / (int32_t)sfit_max(p->in, p->out);
    const int32_t copies = backward ? p->out : p->in;
    const int32_t rounds = groups > 1 && p->in == p->out ? copies : 1;
    return (sfit_ring){.groups = groups,
                       .copies = copies,
                       .rounds = rounds,
                       .stored = groups > 1 ? copies / rounds : 1,
                       .results = backward ? p->in : p->out,
                       .rows = sfit_min(high, source->height),
                       .columns = source->width + 2 * margin,
                       .margin = margin};
}

/* Its units are rows of the result, and its columns that one's channels. Its buffers: the ring,
 * the weights or their gradients, a row's taps, and a row of y's gradient. */
static void divide_lanes(const sfit_product *p, sfit_division *d) {
    const sfit_ring ring = sfit_ring_of(p);
    const int64_t vector_floats = (int64_t)ring.stored * p->lanes;
    const int64_t in_line = SFIT_LINE_FLOATS / p->lanes;
    const int64_t filter_floats = (int64_t)p->taps * ring.copies * p->lanes;
    const int64_t fit =
        RING_FLOATS / (ring.rows * ring.columns * vector_floats + filter_floats) / in_line;
    const int64_t vectors = even_part(sfit_ceil_div(p->groups, ring.groups),
                                      sfit_min(sfit_max(fit, 1), 16) * in_line, in_line);
    d->block = d->units = p->frames * sfit_result_of(p)->height;
    d->columns = (int64_t)p->groups * ring.results;
    d->column_panel = vectors * ring.groups * ring.results;
    d->own_floats[0] = ring.rows * ring.columns * sfit_odd_lines(vectors * vector_floats);
    d->own_floats[1] = vectors * filter_floats;
    d->own_floats[2] = (int64_t)p->taps * ring.copies * 4;
    if (p->pass == SFIT_WEIGHT_GRADIENT) {
        d->own_floats[3] = p->y.width * sfit_odd_lines(vectors * p->lanes);
    }
}

static int64_t weight_count(const sfit_product *p) {
    return (int64_t)p->groups * p->out * p->taps * p->in;
}

static int64_t gradient_floats(const sfit_product *p) {
    return sfit_whole_lines(weight_count(p) + (int64_t)p->groups * p->out);
}

/* So many that the workers get equal numbers of tasks, where that costs little. */
static void cut_bands(sfit_method method, const sfit_product *p, int32_t workers,
                      sfit_division *d) {
    const bool panels_in_turn = method == SFIT_BY_WINOGRAD && p->pass != SFIT_WEIGHT_GRADIENT;
    const int64_t panels = panels_in_turn ? 1 : d->column_panels * d->depth_panels;
    const int64_t even =
        panels >= 4 * workers ? 1 : sfit_max(workers / common_divisor(panels, workers), 1);
    if (p->pass != SFIT_WEIGHT_GRADIENT) {
        d->bands = sfit_min(sfit_ceil_to(sfit_ceil_div(d->units, d->block), even),
                            sfit_ceil_div(d->units, d->grain));
        return;
    }
    const bool small = gradient_floats(p) <= SMALL_WEIGHTS;
    const int64_t most = small ? workers : sfit_ceil_div(workers, panels);
    d->bands = sfit_min(sfit_min(even, most), d->units);
    d->shared_floats = (sfit_min(most, d->units) - 1) * gradient_floats(p);
}

sfit_division sfit_divide(sfit_method method, const sfit_product *p, int32_t workers) {
    static void (*const DIVIDE[SFIT_METHODS])(const sfit_product *, sfit_division *) = {
        divide_spikes, divide_lists, divide_lanes, divide_winograd, divide_patches};
    sfit_division d = {
        .columns = sfit_result_channels(p), .depth = sfit_source_channels(p), .grain = 1};
    DIVIDE[method](p, &d);
    d.depth_panel = d.depth_panel ? d.depth_panel : d.depth;
    d.column_panels = sfit_ceil_div(d.columns, d.column_panel);
    d.depth_panels = sfit_ceil_div(d.depth, d.depth_panel);
    cut_bands(method, p, workers, &d);
    return d;
}

static int64_t worker_floats(const sfit_division *d) {
    int64_t floats = 0;
    for (int i = 0; i < SFIT_TASK_BUFFERS; i++) {
        floats += sfit_whole_lines(d->own_floats[i]);
    }
    return floats;
}

int64_t sfit_division_bytes(const sfit_division *d, int32_t workers) {
    return (d->shared_floats + workers * worker_floats(d)) * (int64_t)sizeof(float);
}

static sfit_range panel_at(int64_t index, int64_t size, int64_t total) {
    return (sfit_range){index * size, sfit_min((index + 1) * size, total)};
}

sfit_task sfit_task_at(const sfit_product *p, const sfit_division *d, int64_t index, void *scratch,
                       int32_t worker) {
    const int64_t band = index % d->bands;
    const int64_t panel = index / d->bands;
    const int64_t grains = sfit_ceil_div(d->units, d->grain);
    const int64_t each = grains / d->bands;
    const int64_t longer = grains % d->bands;
    const int64_t first = band * each + sfit_min(band, longer);
    sfit_task task = {.product = p,
                      .division = d,
                      .units = {first * d->grain,
                                sfit_min((first + each + (band < longer)) * d->grain, d->units)},
                      .columns = panel_at(panel / d->depth_panels, d->column_panel, d->columns),
                      .depth = panel_at(panel % d->depth_panels, d->depth_panel, d->depth),
                      .shared = scratch,
                      .weight = p->weight,
                      .bias = p->bias,
                      .accumulate = p->accumulate};
    float *own = task.shared + d->shared_floats + worker * worker_floats(d);
    for (int i = 0; i < SFIT_TASK_BUFFERS; i++) {
        task.own[i] = own;
        own += sfit_whole_lines(d->own_floats[i]);
    }
    if (p->pass == SFIT_WEIGHT_GRADIENT && band > 0) {
        task.weight = task.shared + (band - 1) * gradient_floats(p);
        task.bias = p->bias ? task.weight + weight_count(p) : NULL;
        task.accumulate = false;
    }
    if (p->pass == SFIT_WEIGHT_GRADIENT && task.depth.begin > 0) {
        task.bias = NULL;
    }
    return task;
}

static void add_share(float *restrict total, const float *restrict term, int64_t count,
                      sfit_cpu_part part) {
    const sfit_range share = sfit_share(count, SFIT_LINE_FLOATS, part);
    for (int64_t i = share.begin; i < share.end; i++) {
        total[i] += term[i];
    }
}

void sfit_join_bands(const sfit_product *p, const sfit_division *d, const void *scratch,
                     sfit_cpu_part part) {
    const int64_t weights = weight_count(p);
    for (int64_t band = 1; band < d->bands; band++) {
        const float *gradient = (const float *)scratch + (band - 1) * gradient_floats(p);
        add_share(p->weight, gradient, weights, part);
        if (p->bias) {
            add_share(p->bias, gradient + weights, (int64_t)p->groups * p->out, part);
        }
    }
}
