/* Depthwise convolutions, and others whose groups fit a vector. Each lane is one channel of the
 * result, with weights of its own.
 *
 * The source passes through a ring of rows, as fp32 with zeros for its padding. A group of several
 * channels becomes a depthwise layer with a list of taps, in one of three ways:
 *  - If it has a vector to itself, a load puts one of its channels in every lane.
 *  - If it has as many results as sources, the sums move on by one lane within the group after each
 *    round of taps, and so meet each of its sources in turn.
 *  - Otherwise a pixel is kept once for each source: its j-th copy has in every lane the j-th
 *    channel of that lane's group. */
#include "kernels/cpu/products/vectors.h"

enum {
    PIXELS = 8, /* sums in registers, going forward */
    TAPS = 9    /* and for the weight gradient */
};

/* From a pixel's first vector in the ring, and from a vector's first weight. */
typedef struct __attribute__((may_alias)) tap {
    int64_t source, weight;
} tap;

typedef struct job {
    const sfit_task *task;
    const sfit_product *p;
    sfit_ring ring;
    int64_t vectors, width;  /* the task's; the result's channels in each */
    int64_t pixel_floats;    /* in the ring */
    int64_t filter_floats;   /* of a vector */
    int64_t index, next_row; /* the frame in the ring, and the first row that it has not had */
    tap *taps;
    lane_words leaders;    /* for each lane, the source's lane with its group's first channel */
    lane_words neighbours; /* and the next lane of its group, in a circle */
} job;

static job job_of(const sfit_task *task) {
    job j = {.task = task, .p = task->product, .ring = sfit_ring_of(task->product), .index = -1};
    j.width = (int64_t)j.ring.groups * j.ring.results;
    j.vectors = sfit_ceil_div(length_of(task->columns), j.width);
    j.pixel_floats = sfit_odd_lines(j.vectors * j.ring.stored * LANES);
    j.filter_floats = (int64_t)j.p->taps * j.ring.copies * LANES;
    j.taps = (tap *)task->own[2];
    for (int i = 0; i < j.width; i++) {
        j.leaders[i] = (uint32_t)(i / j.ring.results * j.ring.copies);
        j.neighbours[i] = (uint32_t)(i - i % j.ring.results + (i + 1) % j.ring.results);
    }
    memset(task->own[0], 0,
           (size_t)(j.ring.rows * j.ring.columns * j.pixel_floats) * sizeof(float));
    return j;
}

/* ---- The ring ------------------------------------------------------------------------------ */

LANEWISE sfit_value permute(sfit_value v, lane_words lanes) {
#if LANES == 16
    return _mm512_permutexvar_ps((__m512i)lanes, v);
#elif LANES == 8
    return _mm256_permutevar8x32_ps(v, (__m256i)lanes);
#else
    return (sfit_value){v[lanes[0]], v[lanes[1]], v[lanes[2]], v[lanes[3]]};
#endif
}

/* One row of a tensor, whose channels go to vectors of `width` each. */
typedef struct unpacking {
    const sfit_tensor *tensor;
    const char *from;
    sfit_range channels;
    int64_t width;
    int32_t copies; /* 0: the vectors are stored as they are */
    lane_words leaders;
    float *to;
    int64_t pitch;
} unpacking;

LANEWISE float *put_copies(const unpacking *s, sfit_value v, float *to) {
    if (s->copies == 0) {
        store_vector(to, v);
        return to + LANES;
    }
    for (uint32_t copy = 0; copy < (uint32_t)s->copies; copy++, to += LANES) {
        store_vector(to, permute(v, s->leaders + copy));
    }
    return to;
}

/* It fetches the same channels of the next row, which may lie in the next frame. */
LANEWISE float *unpack_vector(const unpacking *s, sfit_storage storage, float scale, int64_t below,
                              int64_t channel, int count, float *to) {
    if (!sfit_is_packed(storage)) {
        fetch(s->from, below + channel * real_bytes(storage));
    }
    return put_copies(s, load_channels(s->from, storage, scale, channel, count), to);
}

LANEWISE void unpack_stored(unpacking s, sfit_storage storage) {
    const int64_t pixels = s.tensor->width;
    const int64_t step = sfit_row_bytes(s.tensor);
    const float scale = s.tensor->scale;
    for (int64_t i = 0; i < pixels; i++, s.from += step) {
        float *to = s.to + i * s.pitch;
        int64_t c = s.channels.begin;
        for (; s.width == LANES && c + LANES <= s.channels.end; c += LANES) {
            to = unpack_vector(&s, storage, scale, pixels * step, c, LANES, to);
        }
        for (; c < s.channels.end; c += s.width) {
            const int count = (int)sfit_min(s.width, s.channels.end - c);
            to = unpack_vector(&s, storage, scale, pixels * step, c, count, to);
        }
    }
}

static void unpack_row(const unpacking *s) {
    switch (s->tensor->storage) {
    case SFIT_BITS:
        unpack_stored(*s, SFIT_BITS);
        break;
    case SFIT_COUNTS:
        unpack_stored(*s, SFIT_COUNTS);
        break;
    case SFIT_F32:
        unpack_stored(*s, SFIT_F32);
        break;
    default:
        unpack_stored(*s, SFIT_BF16);
    }
}

static int64_t row_start(const job *j, int64_t row) {
    return (row % j->ring.rows * j->ring.columns + j->ring.margin) * j->pixel_floats;
}

/* The rows of the source that a row of the result may read. Both ends only ever rise. */
static sfit_range rows_under(const sfit_product *p, int64_t row) {
    const int64_t stride = p->window.stride[0];
    const int64_t padding = p->window.padding[0];
    const int64_t reach = (int64_t)(p->window.size[0] - 1) * p->dilation[0];
    if (p->pass == SFIT_INPUT_GRADIENT) {
        return (sfit_range){sfit_ceil_div(sfit_max(row + padding - reach, 0), stride),
                            sfit_min((row + padding) / stride + 1, p->y.height)};
    }
    return (sfit_range){sfit_max(row * stride - padding, 0),
                        sfit_min(row * stride - padding + reach + 1, p->x.height)};
}

static void fill_ring(job *j, int64_t index, int64_t row) {
    const sfit_ring *ring = &j->ring;
    const sfit_range columns = j->task->columns;
    const sfit_range rows = rows_under(j->p, row);
    unpacking s = {
        .tensor = sfit_source_of(j->p),
        .channels = {columns.begin / ring->results * ring->copies,
                     columns.end / ring->results * ring->copies},
        .width = (int64_t)ring->groups * ring->copies,
        .copies = ring->groups > 1 && ring->groups < LANES && ring->rounds == 1 ? ring->copies : 0,
        .leaders = j->leaders,
        .pitch = j->pixel_floats};
    j->next_row = index == j->index ? sfit_max(j->next_row, rows.begin) : rows.begin;
    j->index = index;
    for (; j->next_row < rows.end; j->next_row++) {
        s.from = pixel_in(j->p, s.tensor, index, j->next_row, 0);
        s.to = j->task->own[0] + row_start(j, j->next_row);
        unpack_row(&s);
    }
}

/* Lists the taps of a row of the result, but for those above and below the source. */
static int64_t list_taps(const job *j, int64_t row, const sfit_phase_taps *across) {
    const int32_t phases = sfit_phases(j->p, 0);
    const sfit_phase_taps down = sfit_phase_taps_of(j->p, 0, (int32_t)(row % phases));
    const int64_t spacing = j->ring.groups > 1 ? LANES : 1;
    const int64_t copies = j->ring.rounds > 1 ? 1 : j->ring.copies;
    int64_t count = 0;
    for (int64_t i = 0; i < down.count; i++) {
        const int64_t from = row / phases * down.stride + down.offset + i * down.step;
        if (from < 0 || from >= sfit_source_of(j->p)->height) {
            continue;
        }
        const int64_t start = row_start(j, from);
        const int64_t first = (down.first + i * down.every) * j->p->window.size[1] + across->first;
        for (int64_t k = 0; k < across->count; k++) {
            for (int64_t copy = 0; copy < copies; copy++) {
                j->taps[count++] = (tap){
                    start + (across->offset + k * across->step) * j->pixel_floats + copy * spacing,
                    ((first + k * across->every) * j->ring.copies + copy) * LANES};
            }
        }
    }
    return count;
}

LANEWISE sfit_value load_source(const float *from, bool lone) {
    return lone ? sfit_all(*from) : load_vector(from);
}

/* The task's channels of a row of the result, which may lie in the next frame. */
static sfit_ahead results_ahead(const job *j, int64_t row) {
    const sfit_tensor *t = sfit_result_of(j->p);
    const int64_t size = real_bytes(t->storage);
    const sfit_range columns = j->task->columns;
    return (sfit_ahead){pixel_in(j->p, t, j->index, row, 0) + columns.begin * size, t->width,
                        length_of(columns) * size, sfit_row_bytes(t)};
}

/* ---- The weights --------------------------------------------------------------------------- */

/* Within one tap's vectors: the weight between a result's lane and one source of its group. */
static int64_t weight_place(const sfit_ring *ring, int64_t lane, int64_t source) {
    if (ring->rounds == 1) {
        return source * LANES + lane;
    }
    const int64_t result = lane % ring->rounds;
    return (result - source + ring->rounds) % ring->rounds * LANES + lane - result + source;
}

/* Between the layer's weights, or their gradients, and vectors [vector][tap][copy or round]. */
static void move_weights(const job *j) {
    const sfit_product *p = j->p;
    const sfit_task *task = j->task;
    const int64_t filter = (int64_t)p->taps * p->in;
    const bool turned = p->pass == SFIT_INPUT_GRADIENT;
    for (int64_t c = task->columns.begin; c < task->columns.end; c++) {
        const int64_t own = c - task->columns.begin;
        float *vectors = task->own[1] + own / j->width * j->filter_floats;
        float *first =
            task->weight + (turned ? c / p->in * p->out * filter + c % p->in : c * filter);
        for (int64_t copy = 0; copy < j->ring.copies; copy++) {
            float *lane = vectors + weight_place(&j->ring, own % j->width, copy);
            for (int64_t k = 0; k < p->taps; k++, lane += (int64_t)j->ring.copies * LANES) {
                float *weight = first + k * p->in + copy * (turned ? filter : 1);
                if (p->pass != SFIT_WEIGHT_GRADIENT) {
                    *lane = *weight;
                } else {
                    *weight = task->accumulate ? *weight + *lane : *lane;
                }
            }
        }
    }
}

static void clear_weights(const job *j) {
    memset(j->task->own[1], 0, (size_t)(j->vectors * j->filter_floats) * sizeof(float));
}

/* ---- Forward, and the input gradient ------------------------------------------------------- */

/* Some pixels of one phase of a row. */
typedef struct stretch {
    const float *source;
    char *result;
    int64_t source_step, result_step; /* in floats and in bytes */
    int64_t taps;
    fetcher *ahead;
} stretch;

LANEWISE void add_taps(const job *j, stretch s, const float *weights, int pixels, bool lone,
                       sfit_value *sums) {
    for (const tap *t = j->taps, *end = t + s.taps; t < end; t++) {
        const sfit_value weight = load_vector(weights + t->weight);
        const float *from = s.source + t->source;
        UNROLLED for (int i = 0; i < pixels; i++) {
            sums[i] = multiply_add(weight, load_source(from + i * s.source_step, lone), sums[i]);
        }
    }
}

LANEWISE void add_rounds(const job *j, stretch s, const float *weights, int pixels,
                         sfit_value *sums) {
    const int32_t rounds = j->ring.rounds;
    for (int32_t round = 0; round < rounds; round++, weights += LANES) {
        add_taps(j, s, weights, pixels, false, sums);
        if (rounds > 1) {
            UNROLLED for (int i = 0; i < pixels; i++) {
                sums[i] = permute(sums[i], j->neighbours);
            }
        }
    }
}

LANEWISE void convolve_pixels(const job *j, stretch s, int pixels) {
    const sfit_product *p = j->p;
    const sfit_range columns = j->task->columns;
    const sfit_storage real = sfit_result_of(p)->storage;
    const bool plain = real == SFIT_F32 && !p->accumulate;
    const float *weights = j->task->own[1];
    for (int64_t c = columns.begin; c < columns.end; c += j->width) {
        const int count = (int)sfit_min(j->width, columns.end - c);
        sfit_value sums[PIXELS];
        UNROLLED for (int i = 0; i < pixels; i++) {
            sums[i] = load_bias(p, c, count);
        }
        fetch_share(s.ahead);
        if (j->ring.groups == 1) {
            add_taps(j, s, weights, pixels, true, sums);
        } else {
            add_rounds(j, s, weights, pixels, sums);
        }
        if (plain && count == LANES) {
            UNROLLED for (int i = 0; i < pixels; i++) {
                store_vector((float *)(s.result + i * s.result_step) + c, sums[i]);
            }
        } else {
            sfit_value held[PIXELS];
            UNROLLED for (int i = 0; i < pixels; i++) {
                held[i] = sums[i];
            }
            ROLLED for (int i = 0; i < pixels; i++) {
                put_lanes(s.result + i * s.result_step, real, c, count, held[i], p->accumulate);
            }
        }
        weights += j->filter_floats;
        s.source += (int64_t)j->ring.stored * LANES;
    }
}

/* A copy for each number of pixels, so that the sums stay in registers. */
#define CONVOLVE(pixels)                                                                           \
    static void convolve_##pixels(const job *j, const stretch *s) {                                \
        convolve_pixels(j, *s, pixels);                                                            \
    }

CONVOLVE(1)
CONVOLVE(2)
CONVOLVE(3)
CONVOLVE(4)
CONVOLVE(5)
CONVOLVE(6)
CONVOLVE(7)
CONVOLVE(8)

static void (*const CONVOLVERS[PIXELS])(const job *j, const stretch *s) = {
    convolve_1, convolve_2, convolve_3, convolve_4, convolve_5, convolve_6, convolve_7, convolve_8};

static void convolve_row(const job *j, int64_t row, int32_t phase) {
    const sfit_tensor *result = sfit_result_of(j->p);
    const int32_t phases = sfit_phases(j->p, 1);
    const sfit_phase_taps across = sfit_phase_taps_of(j->p, 1, phase);
    int64_t left = sfit_ceil_div(result->width - phase, phases);
    int64_t turns = sfit_ceil_div(left, PIXELS);
    fetcher ahead = {.turns = turns * j->vectors};
    if (phase == 0) {
        ahead.from = results_ahead(j, row + 1);
    }
    stretch s = {.source = j->task->own[0],
                 .result = pixel_in(j->p, result, j->index, row, phase),
                 .source_step = across.stride * j->pixel_floats,
                 .result_step = phases * sfit_row_bytes(result),
                 .taps = list_taps(j, row, &across),
                 .ahead = &ahead};
    for (; turns > 0; turns--) {
        const int64_t pixels = sfit_ceil_div(left, turns);
        CONVOLVERS[pixels - 1](j, &s);
        s.source += pixels * s.source_step;
        s.result += pixels * s.result_step;
        left -= pixels;
    }
}

void VARIANT(groups)(const sfit_task *task) {
    job j = job_of(task);
    const sfit_tensor *result = sfit_result_of(j.p);
    clear_weights(&j);
    move_weights(&j);
    for (int64_t unit = task->units.begin; unit < task->units.end; unit++) {
        fill_ring(&j, unit / result->height, unit % result->height);
        for (int32_t phase = 0; phase < sfit_min(sfit_phases(j.p, 1), result->width); phase++) {
            convolve_row(&j, unit % result->height, phase);
        }
    }
}

/* ---- The weight gradient ------------------------------------------------------------------- */

/* A row of y's gradient, against a few taps. */
typedef struct sweep {
    const tap *taps;
    const float *source, *gradient;
    int64_t source_step, gradient_step, pixels;
    float *sums;
    bool lone; /* whether a vector has only one group */
} sweep;

LANEWISE void collect_taps(sweep s, int taps, bool lone) {
    sfit_value sums[TAPS] = {0};
    const float *from[TAPS];
    UNROLLED for (int k = 0; k < taps; k++) {
        from[k] = s.source + s.taps[k].source;
    }
    const int64_t end = s.pixels * s.source_step;
    for (int64_t at = 0; at < end; at += s.source_step, s.gradient += s.gradient_step) {
        const sfit_value gradient = load_vector(s.gradient);
        UNROLLED for (int k = 0; k < taps; k++) {
            sums[k] = multiply_add(gradient, load_source(from[k] + at, lone), sums[k]);
        }
    }
    UNROLLED for (int k = 0; k < taps; k++) {
        put_lanes(s.sums, SFIT_F32, s.taps[k].weight, LANES, sums[k], true);
    }
}

#define COLLECT(taps)                                                                              \
    static void collect_##taps(const sweep *s) {                                                   \
        if (s->lone) {                                                                             \
            collect_taps(*s, taps, true);                                                          \
        } else {                                                                                   \
            collect_taps(*s, taps, false);                                                         \
        }                                                                                          \
    }

COLLECT(1)
COLLECT(2)
COLLECT(3)
COLLECT(4)
COLLECT(5)
COLLECT(6)
COLLECT(7)
COLLECT(8)
COLLECT(9)

static void (*const COLLECTORS[TAPS])(const sweep *s) = {collect_1, collect_2, collect_3,
                                                         collect_4, collect_5, collect_6,
                                                         collect_7, collect_8, collect_9};

/* As add_rounds moves its sums. */
static void move_lanes_on(const job *j, float *vector, int64_t pitch, int64_t pixels) {
    for (int64_t i = 0; i < pixels; i++, vector += pitch) {
        store_vector(vector, permute(load_vector(vector), j->neighbours));
    }
}

static void collect_row(const job *j, int64_t row) {
    const sfit_task *task = j->task;
    const sfit_phase_taps across = sfit_phase_taps_of(j->p, 1, 0);
    const int64_t taps = list_taps(j, row, &across);
    const int64_t most = taps ? sfit_ceil_div(taps, sfit_ceil_div(taps, TAPS)) : 0;
    const int64_t pitch = sfit_odd_lines(j->vectors * LANES);
    unpack_row(&(unpacking){.tensor = &j->p->y,
                            .from = pixel_in(j->p, &j->p->y, j->index, row, 0),
                            .channels = task->columns,
                            .width = j->width,
                            .to = task->own[3],
                            .pitch = pitch});
    for (int64_t v = 0; v < j->vectors; v++) {
        sweep s = {.source = task->own[0] + v * j->ring.stored * LANES,
                   .gradient = task->own[3] + v * LANES,
                   .source_step = across.stride * j->pixel_floats,
                   .gradient_step = pitch,
                   .pixels = j->p->y.width,
                   .sums = task->own[1] + v * j->filter_floats,
                   .lone = j->ring.groups == 1};
        add_bias_gradient(task, task->columns.begin + v * j->width, s.gradient, pitch, s.pixels);
        for (int32_t round = 0; round < j->ring.rounds; round++, s.sums += LANES) {
            if (round > 0) {
                move_lanes_on(j, task->own[3] + v * LANES, pitch, s.pixels);
            }
            for (int64_t first = 0; first < taps; first += most) {
                s.taps = j->taps + first;
                COLLECTORS[sfit_min(most, taps - first) - 1](&s);
            }
        }
    }
}

void VARIANT(groups_weight_gradient)(const sfit_task *task) {
    job j = job_of(task);
    const int64_t height = j.p->y.height;
    clear_weights(&j);
    begin_bias_gradient(task);
    for (int64_t unit = task->units.begin; unit < task->units.end; unit++) {
        fill_ring(&j, unit / height, unit % height);
        collect_row(&j, unit % height);
    }
    move_weights(&j);
}
