/* What the two ways of running a formula share: a part's registers, and what it fills them with. */
#ifndef SFIT_KERNELS_CPU_FORMULA_JOB_H
#define SFIT_KERNELS_CPU_FORMULA_JOB_H

#include "kernels/cpu/formula_tiles.h"
#include "kernels/equations/lengths.h"

/* One part's share of an op. */
typedef struct job {
    const sfit_op *op;
    const sfit_cell_args *cell;
    const sfit_formula *f;
    sfit_formula_layout room;
    int64_t first, end; /* the steps that it runs */
    bool is_scanned;    /* it is one step of a scan, and works on its tensors where they lie */
    const tile *tile, *next;
    int32_t held_channel, held_rows; /* the tile that the coefficients were last loaded for */
    double fired;
    double *norm_sums, *parameter_sums[SFIT_FORMULA_PARAMETERS];
    sfit_plane planes[SFIT_FORMULA_REGISTERS];
} job;

static inline float *bank(const job *j, sfit_bank which, int32_t index) {
    return j->planes[j->f->bank[which] + index].at;
}

static inline float *own_plane(const job *j, int32_t which) {
    return j->room.planes + (int64_t)which * j->room.pitch;
}

static inline float *spare(const job *j, int32_t which) {
    return own_plane(j, j->f->registers + which);
}

static inline bool is_alive(const job *j, int32_t row, int64_t step) {
    return step < sfit_steps_alive(j->cell->lengths.data, j->tile->rows.at[row].sample,
                                   j->op->at.first_step, j->end);
}

static inline void set_uniform(job *j, int32_t which, float value) {
    j->planes[which] = (sfit_plane){own_plane(j, which), 0};
    fill_floats(j->planes[which].at, value, SFIT_PLANE_CHUNK);
}

static inline void load_coefficient(job *j, const sfit_coefficient *coefficient, int64_t step) {
    sfit_tensor values = sfit_part_shape(&coefficient->part);
    values.data = (float *)j->cell->formula.table.data + coefficient->part.offset;
    const int64_t when = sfit_min(j->op->at.first_step + step, values.steps - 1);
    if (sfit_pixels(&values) * values.channels == 1) {
        set_uniform(j, coefficient->to, ((const float *)values.data)[when]);
        return;
    }
    const tile *t = j->tile;
    float **plane = &j->planes[coefficient->to].at;
    spots rows; /* which is too long to clear */
    rows.count = t->rows.count;
    for (int32_t at = 0; at < rows.count; at++) {
        rows.at[at] = j->tile->rows.at[at];
        rows.at[at].sample = 0;
    }
    /* One row of whole chunks can be read where it lies. */
    if (rows.count == 1 && values.channels == t->channels && t->width % SFIT_PLANE_CHUNK == 0) {
        *plane = (float *)values.data + row_at(&values, &rows, 0, when) * t->channels + t->channel;
        return;
    }
    *plane = own_plane(j, coefficient->to);
    load_plane(&values, t, &rows, when, *plane);
}

/* Those that vary only by channel are often in place from the tile before. */
static inline void load_steady_coefficients(job *j) {
    const bool are_held =
        j->held_channel == j->tile->channel && j->held_rows >= j->tile->rows.count;
    for (int32_t at = 0; at < j->f->coefficients; at++) {
        const int32_t *extent = j->f->coefficient[at].part.extent;
        const bool by_place = extent[SFIT_BY_ROW] > 1 || extent[SFIT_BY_COLUMN] > 1;
        if (extent[SFIT_BY_STEP] == 1 && (by_place || !are_held)) {
            load_coefficient(j, &j->f->coefficient[at], 0);
        }
    }
    j->held_channel = j->tile->channel;
    j->held_rows = j->tile->rows.count;
}

/* The step's index, and the coefficients that vary with it. */
static inline void load_time(job *j, int64_t step) {
    if (j->f->reads_time) {
        set_uniform(j, j->f->bank[SFIT_BANK_TIME], (float)(j->op->at.first_step + step));
    }
    for (int32_t at = 0; at < j->f->coefficients; at++) {
        if (j->f->coefficient[at].part.extent[SFIT_BY_STEP] > 1) {
            load_coefficient(j, &j->f->coefficient[at], step);
        }
    }
}

/* A register of its own is never written, so it holds zeros if there is no such gradient. */
static inline void load_rate_gradient(const job *j, int64_t step) {
    const float *gradient = j->cell->rate_gradient.data;
    const bool is_shared = j->f->bank[SFIT_BANK_D_FIRED] == j->f->bank[SFIT_BANK_D_OUTPUT];
    const int64_t width = j->tile->width;
    float *to = bank(j, SFIT_BANK_D_FIRED, 0);
    for (int32_t row = 0; gradient && row < j->tile->rows.count; row++, to += width) {
        const float value = is_alive(j, row, step) ? *gradient : 0.0F;
        SIMD for (int64_t c = 0; c < width; c++) {
            to[c] = sfit_select(is_shared, to[c] + value, value);
        }
    }
}

/* Adds a plane of a parameter's gradients to the part's sums. */
static inline void add_to_parameter_sums(const job *j, int32_t index, int64_t step,
                                         const float *plane) {
    const tile *t = j->tile;
    const sfit_tensor shape = sfit_part_shape(&j->f->parameter[index].part);
    for (int32_t row = 0; row < t->rows.count; row++, plane += t->width) {
        const sfit_spot spot = {0, sfit_min(j->op->at.first_step + step, shape.steps - 1),
                                t->rows.at[row].row, t->rows.at[row].column};
        add_to_sums(j->parameter_sums[index] + sfit_row_serving(&shape, spot) * shape.channels,
                    t->channels / shape.channels, t->channel, plane, t->width);
    }
}

/* The code runs on whole chunks, so the floats past a tile's must be ones that compute quickly. */
static inline void begin_job(job *j, const sfit_op *op, sfit_cpu_part part) {
    const sfit_formula *f = op->cell.formula.code;
    *j = (job){.op = op,
               .cell = &op->cell,
               .f = f,
               .room = sfit_formula_layout_of(op, part),
               .first = op->cell.formula.first_step,
               .end = op->cell.formula.first_step + sfit_formula_steps(&op->cell),
               .is_scanned = op->cell.formula.steps == 1 && op->cell.pooling == SFIT_POOL_NONE,
               .held_channel = -1};
    memset(j->room.planes, 0, (size_t)(j->room.history - j->room.planes) * sizeof(float));
    for (int32_t at = 0; at < f->registers; at++) {
        j->planes[at] = (sfit_plane){own_plane(j, at), SFIT_PLANE_CHUNK};
    }
    for (int32_t at = 0; at < f->constants; at++) {
        set_uniform(j, f->constant[at].to, f->constant[at].value);
    }
    if (sfit_formula_learns(op)) {
        sfit_formula_gradients_begin(op, part, j->parameter_sums);
    }
}

static inline void end_job(const job *j) {
    if (j->fired > 0) {
        (void)__atomic_fetch_add((uint64_t *)j->cell->fired.data, (uint64_t)j->fired,
                                 __ATOMIC_RELAXED);
    }
}

/* For an op that sfit_formula_runs_by_samples. */
sfit_kernel VARIANT(formula_step);

#endif
