/* The small ops around a formula's, and its short cut for bits. */
#include "kernels/cpu/formula_tiles.h"

void VARIANT(formula_table)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_formula *f = op->table.code;
    float registers[SFIT_FORMULA_REGISTERS] = {0};
    sfit_load_constants(f, registers);
    for (int32_t at = 0; at < f->coefficients; at++) {
        const sfit_coefficient *coefficient = &f->coefficient[at];
        const sfit_range mine =
            sfit_share(sfit_part_elements(&coefficient->part), SFIT_LINE_FLOATS, part);
        for (int64_t index = mine.begin; index < mine.end; index++) {
            sfit_fill_coefficient(f, &op->table, coefficient, index, registers);
        }
    }
}

/* Two parameters of a layer are never one tensor, so the parts write apart. */
void VARIANT(formula_gradients)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_formula *f = op->table.code;
    for (int32_t at = 0; at < f->parameters; at++) {
        const sfit_formula_parameter *parameter = &f->parameter[at];
        const sfit_range mine = sfit_share(
            parameter->learns ? sfit_part_elements(&parameter->part) : 0, SFIT_LINE_FLOATS, part);
        for (int64_t index = mine.begin; index < mine.end; index++) {
            sfit_deliver_gradient(parameter, op->table.table.data, op->table.parameters[at].data,
                                  index);
        }
    }
}

/* Adds up the elements of x that the channels `to` of y served, in one of its rows. */
static void gather_row(const sfit_map_args *map, const sfit_patch *to, double *sums) {
    const sfit_tensor *x = &map->x;
    const sfit_tensor *y = &map->y;
    const int32_t run = x->channels / y->channels;
    const int32_t down = x->height / y->height;
    const int32_t across = x->width / y->width;
    const int64_t pixel = to->pixel % sfit_pixels(y);
    const int64_t corner = to->pixel / sfit_pixels(y) * sfit_pixels(x) +
                           pixel / y->width * x->width + pixel % y->width;
    float values[PATCH_WIDTH];
    for (int64_t place = 0; place < (int64_t)down * across; place++) {
        const int64_t row = corner + (across > 1 ? place : place * x->width);
        for (int32_t done = 0; done < to->width * run;) {
            const int32_t count = (int32_t)sfit_min(PATCH_WIDTH, to->width * run - done);
            load_reals(x, row * x->channels + to->channel * run + done, count, values);
            add_to_sums(sums, run, done, values, count);
            done += count;
        }
    }
}

void VARIANT(formula_gather)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_tensor *y = &op->map.y;
    const int64_t across = sfit_ceil_div(y->channels, PATCH_WIDTH);
    const sfit_range mine = sfit_share(sfit_rows(y) * across, 1, part);
    for (int64_t at = mine.begin; at < mine.end; at++) {
        const int32_t channel = (int32_t)(at % across * PATCH_WIDTH);
        const sfit_patch to = {at / across, 1, channel,
                               (int32_t)sfit_min(PATCH_WIDTH, y->channels - channel)};
        double sums[PATCH_WIDTH];
        float values[PATCH_WIDTH];
        memset(sums, 0, (size_t)to.width * sizeof *sums);
        if (op->map.x.data) {
            gather_row(&op->map, &to, sums);
        }
        SIMD for (int32_t c = 0; c < to.width; c++) {
            values[c] = (float)sums[c];
        }
        store_reals(y, to.pixel * y->channels + channel, to.width, values, op->accumulate);
    }
}

/* y |= where the inputs' bits are those of `pattern`. An absent input repeats the first. */
static void add_pattern(const sfit_cell_args *cell, uint32_t pattern, sfit_range words) {
    const uint32_t *x[SFIT_FORMULA_INPUTS];
    uint32_t flip[SFIT_FORMULA_INPUTS];
    for (int32_t at = 0; at < SFIT_FORMULA_INPUTS; at++) {
        const int32_t input = at < cell->formula.code->inputs ? at : 0;
        x[at] = sfit_formula_input(cell, input)->data;
        flip[at] = pattern >> input & 1U ? 0 : ~0U;
    }
    _Static_assert(SFIT_FORMULA_INPUTS == 4, "the product below has a factor for each");
    uint32_t *y = cell->y.data;
    SIMD for (int64_t i = words.begin; i < words.end; i++) {
        y[i] |=
            (x[0][i] ^ flip[0]) & (x[1][i] ^ flip[1]) & (x[2][i] ^ flip[2]) & (x[3][i] ^ flip[3]);
    }
}

void VARIANT(formula_logic)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_tensor *y = &op->cell.y;
    const uint32_t truth = sfit_formula_truth(&op->cell);
    const sfit_range rows = sfit_share(sfit_rows(y), 1, part);
    const sfit_range mine = {rows.begin * row_words(y), rows.end * row_words(y)};
    uint32_t *words = y->data;
    for (int64_t first = mine.begin; first < mine.end; first += PATCH_FLOATS) {
        const sfit_range some = {first, sfit_min(first + PATCH_FLOATS, mine.end)};
        memset(words + first, 0, (size_t)(some.end - first) * sizeof *words);
        for (uint32_t pattern = 0; truth >> pattern != 0; pattern++) {
            if (truth >> pattern & 1U) {
                add_pattern(&op->cell, pattern, some);
            }
        }
    }
    for (int64_t row = rows.begin; truth & 1U && row < rows.end; row++) {
        words[(row + 1) * row_words(y) - 1] &= sfit_last_word_mask(y);
    }
}
