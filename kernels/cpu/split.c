#include "kernels/cpu/split.h"

#include "kernels/cpu/axes_sizes.h"
#include "kernels/cpu/formula_sizes.h"
#include "kernels/cpu/map_sizes.h"
#include "kernels/equations/norm.h"

#include <string.h>

enum {
    WORK_FOR_A_PART = 4096,  /* less is not worth waking a thread for */
    SITES_FOR_A_BAND = 16,   /* keeps the copies of sums under a quarter of the tensor */
    WORD_CHANNELS = 32,      /* parts never share a word of bits */
    TILE_FLOATS = 2048,      /* a step's few tiles stay in the first-level cache, */
    HISTORY_FLOATS = 49152,  /* and the membranes of all steps in the second */
    LEAST_TILE_FLOATS = 128, /* shorter runs of memory are slow to fetch */
    PART_ROW_FLOATS = 128,   /* a row that must be cut leaves a tile many rows to share its terms */
    WORKING_TILES = 3
};

sfit_range sfit_share(int64_t total, int64_t unit, sfit_cpu_part part) {
    const int64_t units = sfit_ceil_div(total, unit);
    const int64_t each = units / part.count;
    const int64_t extra = units % part.count;
    const int64_t begin = part.index * each + sfit_min(part.index, extra);
    const int64_t end = begin + each + (part.index < extra);
    return (sfit_range){sfit_min(begin * unit, total), sfit_min(end * unit, total)};
}

static int32_t band_count(const sfit_tensor *t, int32_t parts) {
    return (int32_t)sfit_min(parts, sfit_max(1, t->samples * sfit_pixels(t) / SITES_FOR_A_BAND));
}

sfit_territory sfit_territory_of(const sfit_tensor *t, sfit_cpu_part part) {
    const int32_t bands = band_count(t, part.count);
    const int32_t band = part.index % bands;
    const sfit_cpu_part in_band = {part.index / bands, (part.count - band + bands - 1) / bands};
    return (sfit_territory){
        sfit_share(t->samples * sfit_pixels(t), 1, (sfit_cpu_part){band, bands}),
        sfit_share(t->channels, WORD_CHANNELS, in_band), band};
}

typedef struct channel_sums {
    const sfit_tensor *t;
    int64_t groups;
    double *total, *copies;
} channel_sums;

static channel_sums channel_sums_of(const sfit_op *op) {
    const bool cell = op->kind == SFIT_OP_CELL_SUMS;
    const sfit_tensor *t = cell ? &op->cell.y : &op->norm.x;
    return (channel_sums){t, sfit_norm_groups(t, cell ? op->cell.per_step : op->norm.per_step),
                          cell ? op->cell.sums.data : op->norm.sums.data, op->scratch.data};
}

static int64_t sums_count(const channel_sums *sums) {
    return sums->groups * 2 * sums->t->channels;
}

static int64_t learned_count(const sfit_op *op, int32_t parts) {
    const int64_t count = op->cell.neuron.unfolded ? (int64_t)parts * SFIT_LEARNED_KINDS : 0;
    return sfit_ceil_to(count, SFIT_LINE_FLOATS);
}

static int64_t bias_pitch(const sfit_op *op) {
    return op->cell.bias_gradient.channels ? sfit_ceil_to(op->cell.z.channels, SFIT_LINE_FLOATS)
                                           : 0;
}

/* The parts' own sums, at the start of the scratch. */
static int64_t copies_bytes(const sfit_op *op, int32_t parts) {
    if (op->kind == SFIT_OP_CELL_BACKWARD) {
        return (learned_count(op, parts) + band_count(&op->cell.y, parts) * bias_pitch(op)) *
               (int64_t)sizeof(double);
    }
    if (op->kind != SFIT_OP_NORM_SUMS && op->kind != SFIT_OP_CELL_SUMS) {
        return 0;
    }
    const channel_sums sums = channel_sums_of(op);
    const int64_t count = (band_count(sums.t, parts) - 1) * sums_count(&sums);
    return sfit_ceil_to(count, SFIT_LINE_FLOATS) * (int64_t)sizeof(double);
}

double *sfit_channel_sums_begin(const sfit_op *op, const sfit_territory *territory) {
    const channel_sums sums = channel_sums_of(op);
    if (territory->band == 0) {
        return sums.total;
    }
    double *copy = sums.copies + (territory->band - 1) * sums_count(&sums);
    const sfit_range channels = territory->channels;
    for (int64_t row = 0; row < 2 * sums.groups; row++) {
        memset(copy + row * sums.t->channels + channels.begin, 0,
               (size_t)(channels.end - channels.begin) * sizeof *copy);
    }
    return copy;
}

void sfit_channel_sums_join(const sfit_op *op, int32_t parts) {
    const channel_sums sums = channel_sums_of(op);
    const int64_t count = sums_count(&sums);
    for (int64_t copy = 0; copy < band_count(sums.t, parts) - 1; copy++) {
        for (int64_t i = 0; i < count; i++) {
            sums.total[i] += sums.copies[copy * count + i];
        }
    }
}

double *sfit_learned_sums_of(const sfit_op *op, sfit_cpu_part part) {
    return (double *)op->scratch.data + (int64_t)part.index * SFIT_LEARNED_KINDS;
}

static double *bias_sums_of(const sfit_op *op, int32_t band, int32_t parts) {
    return (double *)op->scratch.data + learned_count(op, parts) + band * bias_pitch(op);
}

double *sfit_bias_sums_begin(const sfit_op *op, const sfit_territory *territory, int32_t parts) {
    double *sums = bias_sums_of(op, territory->band, parts);
    const sfit_range channels = territory->channels;
    memset(sums + channels.begin, 0, (size_t)(channels.end - channels.begin) * sizeof *sums);
    return sums;
}

static void join_bias_sums(const sfit_op *op, int32_t parts) {
    float *gradient = op->cell.bias_gradient.data;
    const int32_t bands = band_count(&op->cell.y, parts);
    for (int64_t c = 0; gradient && c < op->cell.z.channels; c++) {
        double sum = (double)gradient[c];
        for (int32_t band = 0; band < bands; band++) {
            sum += bias_sums_of(op, band, parts)[c];
        }
        gradient[c] = (float)sum;
    }
}

void sfit_cell_gradients_join(const sfit_op *op, int32_t parts) {
    join_bias_sums(op, parts);
    for (int kind = 0; kind < SFIT_LEARNED_KINDS; kind++) {
        if (op->cell.learned_gradient[kind].data) {
            double sum = 0;
            for (sfit_cpu_part part = {0, parts}; part.index < parts; part.index++) {
                sum += sfit_learned_sums_of(op, part)[kind];
            }
            sfit_neuron_add_gradient(&op->cell.neuron, kind, &op->cell.learned[kind], sum,
                                     &op->cell.learned_gradient[kind]);
        }
    }
}

static int64_t cell_window(const sfit_op *op) {
    return (int64_t)op->cell.pool_size[0] * op->cell.pool_size[1];
}

static int64_t kept_steps(const sfit_op *op) {
    return op->kind != SFIT_OP_CELL && op->cell.has_neuron ? sfit_max(op->cell.y.steps, 1) : 1;
}

static int64_t largest_tile(const sfit_op *op) {
    const int64_t frame =
        sfit_pixels(&op->cell.z) * sfit_ceil_to(op->cell.z.channels, WORD_CHANNELS);
    return sfit_min(TILE_FLOATS, frame * sfit_max(op->cell.z.samples, 1));
}

/* Long sequences get narrower tiles, but never less than one word of one window. */
static int64_t history_floats(const sfit_op *op) {
    const int64_t steps = kept_steps(op);
    const int64_t wanted = sfit_max(HISTORY_FLOATS, steps * LEAST_TILE_FLOATS);
    return sfit_max(sfit_min(steps * largest_tile(op), wanted),
                    steps * cell_window(op) * WORD_CHANNELS);
}

static int64_t cell_floats(const sfit_op *op) {
    return WORKING_TILES * largest_tile(op) +
           history_floats(op) * sfit_history_planes(&op->cell.neuron);
}

/* Whole rows make a tile's step one run of memory, which is the quickest to read. */
static int64_t tile_width(int64_t channels, int64_t outputs, int64_t strip) {
    if (sfit_ceil_to(channels, WORD_CHANNELS) <= sfit_min(outputs / strip, SFIT_TILE_MAX_WIDTH)) {
        return channels;
    }
    return sfit_min(channels, sfit_min(outputs, PART_ROW_FLOATS) / WORD_CHANNELS * WORD_CHANNELS);
}

sfit_cell_layout sfit_cell_layout_of(const sfit_op *op, sfit_cpu_part part) {
    const int64_t window = cell_window(op);
    const int64_t strip = window == 1 ? SFIT_STRIP_ROWS : 1;
    const int64_t outputs = history_floats(op) / kept_steps(op) / window;
    const int64_t width = tile_width(op->cell.z.channels, outputs, strip);
    const int64_t pixels =
        sfit_min(outputs / sfit_ceil_to(width, SFIT_LINE_FLOATS), SFIT_TILE_MAX_ROWS / window);
    const int64_t tile = largest_tile(op);
    float *floats = (float *)((char *)op->scratch.data + copies_bytes(op, part.count)) +
                    part.index * cell_floats(op);
    return (sfit_cell_layout){.pixels = (int32_t)(pixels > strip ? pixels / strip * strip : pixels),
                              .width = (int32_t)width,
                              .state = floats,
                              .over_time = floats + 2 * tile,
                              .history = floats + WORKING_TILES * tile};
}

int64_t sfit_cpu_scratch_bytes(const sfit_op *op, int32_t parts) {
    switch (op->kind) {
    case SFIT_OP_PERMUTE:
    case SFIT_OP_MATMUL:
        return sfit_axes_scratch_bytes(op, parts);
    case SFIT_OP_NORM_SUMS:
        return copies_bytes(op, parts);
    case SFIT_OP_CELL:
    case SFIT_OP_CELL_SUMS:
    case SFIT_OP_CELL_BACKWARD:
        return copies_bytes(op, parts) + parts * cell_floats(op) * (int64_t)sizeof(float);
    case SFIT_OP_FORMULA:
    case SFIT_OP_FORMULA_SUMS:
    case SFIT_OP_FORMULA_BACKWARD:
        return sfit_formula_scratch_bytes(op, parts);
    default:
        return sfit_map_scratch_bytes(op, parts);
    }
}

int64_t sfit_cpu_work(const sfit_op *op) {
    switch (op->kind) {
    case SFIT_OP_PLACE:
    case SFIT_OP_PERMUTE:
    case SFIT_OP_REDUCE:
    case SFIT_OP_REDUCE_BACKWARD:
    case SFIT_OP_MATMUL:
        return sfit_axes_work(op);
    case SFIT_OP_NORM_SUMS:
        return sfit_elements(&op->norm.x);
    case SFIT_OP_NORM_STATISTICS:
    case SFIT_OP_NORM_GRADIENTS:
        return sfit_norm_groups(&op->norm.x, op->norm.per_step) * op->norm.x.channels;
    case SFIT_OP_CELL:
    case SFIT_OP_CELL_SUMS:
    case SFIT_OP_CELL_BACKWARD:
        return sfit_elements(&op->cell.y) * cell_window(op);
    case SFIT_OP_ACTIVITY:
        return sfit_tensor_bytes(&op->activity.x) / (int64_t)sizeof(float);
    case SFIT_OP_FORMULA:
    case SFIT_OP_FORMULA_SUMS:
    case SFIT_OP_FORMULA_BACKWARD:
    case SFIT_OP_FORMULA_TABLE:
    case SFIT_OP_FORMULA_GRADIENTS:
    case SFIT_OP_FORMULA_GATHER:
        return sfit_formula_work(op);
    default:
        return sfit_map_work(op);
    }
}

int32_t sfit_cpu_parts(int64_t work, int32_t threads) {
    return (int32_t)sfit_min(threads, 1 + work / WORK_FOR_A_PART);
}
