/* One step of a scan, for a layer without positions.
 *
 * A single step uses each value once, so copying a tile in and out would cost as much as the code.
 * Here a run of channels goes through all samples. Its coefficients stay in the cache, and the
 * registers slide along the tensors themselves. */
#include "kernels/cpu/formula_job.h"

enum {
    MOST_TIES = 3 * SFIT_FORMULA_STATES + 2 * SFIT_FORMULA_INPUTS + 1,
    SUMMED_SAMPLES = 32 /* are added up as floats, before the sums in double take them */
};

typedef enum flow {
    READ,
    CHANGED, /* is read, and then changed in its register */
    WRITTEN,
    ADDED
} flow;

/* Joins a register to one step of a tensor. */
typedef struct tie {
    const sfit_tensor *tensor;
    int64_t step;
    int32_t which;
    flow direction;
    float *within; /* sample 0's values, if the register lies in the tensor and is not copied */
    int64_t pitch; /* from sample to sample */
} tie;

typedef struct stepper {
    job job;
    tile run; /* with one row */
    sfit_code code;
    uint32_t summing; /* bit i: the code itself adds to parameter i's total */
    int32_t ties;
    tie tie[MOST_TIES];
    sfit_instruction instructions[SFIT_FORMULA_INSTRUCTIONS]; /* a copy of the code's */
} stepper;

/* ---- Ties ---------------------------------------------------------------------------------- */

/* Whether the code has done with register `source` by the time that it writes `result`. */
static bool may_share(const stepper *s, int32_t source, int32_t result) {
    bool is_written = false;
    for (int32_t at = s->code.begin; at < s->code.end; at++) {
        const sfit_instruction i = s->instructions[at];
        if (is_written && (i.a == source || i.b == source || i.c == source)) {
            return false;
        }
        is_written |= i.to == result;
    }
    return true;
}

/* A tensor may be both read and written, as the carry is. */
static bool can_lie_at(const stepper *s, const tie *one, const float *place) {
    bool can = one->direction == READ || one->direction == WRITTEN;
    for (const tie *other = s->tie; one->direction == WRITTEN && other < one; other++) {
        can = can && (other->within != place || may_share(s, other->which, one->which));
    }
    return can;
}

/* Those that are read must be added first. */
static void add_tie(stepper *s, int32_t which, const sfit_tensor *tensor, int64_t step,
                    flow direction) {
    s->job.planes[which].at = own_plane(&s->job, which);
    if (!tensor->data) {
        return;
    }
    tie *one = &s->tie[s->ties++];
    *one = (tie){tensor, step, which, direction, NULL, (int64_t)tensor->steps * tensor->channels};
    float *place = plane_within(tensor, &s->run, step);
    one->within = place && can_lie_at(s, one, place) ? place : NULL;
}

/* A tensor of states has them where others have steps. Without data they are `otherwise`, or 0. */
static void read_states(stepper *s, sfit_bank to, const sfit_tensor *states,
                        const float *otherwise) {
    for (int32_t at = 0; at < s->job.f->states; at++) {
        add_tie(s, s->job.f->bank[to] + at, states, at, READ);
        if (!states->data) {
            fill_floats(bank(&s->job, to, at), otherwise ? otherwise[at] : 0.0F, s->run.width);
        }
    }
}

static void write_states(stepper *s, sfit_bank from, const sfit_tensor *states) {
    for (int32_t at = 0; at < s->job.f->states; at++) {
        add_tie(s, s->job.f->bank[from] + at, states, at, WRITTEN);
    }
}

static void read_inputs(stepper *s, uint32_t reads) {
    const job *j = &s->job;
    for (int32_t at = 0; at < j->f->inputs; at++) {
        if (reads >> at & 1U) {
            add_tie(s, j->f->bank[SFIT_BANK_INPUT] + at, sfit_formula_input(j->cell, at), j->first,
                    READ);
        }
    }
}

static void add_forward_ties(stepper *s) {
    const job *j = &s->job;
    read_states(s, SFIT_BANK_STATE, &j->cell->state_in, j->f->start);
    read_inputs(s, j->f->step_reads);
    write_states(s, SFIT_BANK_NEXT, &j->cell->state_out);
    add_tie(s, j->f->bank[SFIT_BANK_OUTPUT], &j->cell->y, j->first, WRITTEN);
}

static void add_backward_ties(stepper *s) {
    static const sfit_tensor ABSENT = {0};
    const job *j = &s->job;
    const sfit_cell_args *cell = j->cell;
    const bool is_cut = sfit_neuron_is_cut_after(j->op->at.first_step + j->first, cell->truncate);
    add_tie(s, j->f->bank[SFIT_BANK_D_OUTPUT], &cell->y, j->first,
            cell->rate_gradient.data ? CHANGED : READ);
    if (j->f->back_replays) {
        read_states(s, SFIT_BANK_STATE, &cell->state_in, j->f->start);
    }
    read_inputs(s, j->f->back_reads);
    read_states(s, SFIT_BANK_D_NEXT, is_cut ? &ABSENT : &cell->carry, NULL);
    for (int32_t at = 0; at < j->f->inputs; at++) {
        add_tie(s, j->f->bank[SFIT_BANK_D_INPUT] + at, sfit_formula_input_gradient(cell, at),
                j->first, sfit_formula_adds(j->op, at) ? ADDED : WRITTEN);
    }
    write_states(s, SFIT_BANK_D_STATE, &cell->carry);
}

/* ---- One sample ---------------------------------------------------------------------------- */

static void load_sample(stepper *s, int64_t sample) {
    s->run.rows.at[0].sample = sample;
    for (const tie *one = s->tie; one < s->tie + s->ties; one++) {
        sfit_plane *plane = &s->job.planes[one->which];
        if (one->within) {
            plane->at = one->within + sample * one->pitch;
        } else if (one->direction < WRITTEN) {
            load_plane(one->tensor, &s->run, &s->run.rows, one->step, plane->at);
        }
    }
}

static void store_sample(const stepper *s) {
    for (const tie *one = s->tie; one < s->tie + s->ties; one++) {
        if (!one->within && one->direction >= WRITTEN) {
            store_plane(one->tensor, &s->run, &s->run.rows, one->step, s->job.planes[one->which].at,
                        one->direction == ADDED);
        }
    }
}

/* ---- Sums over samples --------------------------------------------------------------------- */

static float *total_of(const job *j, int32_t parameter) {
    return spare(j, SFIT_PLANE_TOTALS + j->f->inputs + parameter);
}

static bool learns(const job *j, int32_t parameter) {
    return sfit_formula_learns(j->op) && j->f->parameter[parameter].learns;
}

static bool counts_spikes(const job *j) {
    return j->op->kind == SFIT_OP_FORMULA && j->cell->fired.data && !j->op->at.replay;
}

/* A parameter's gradient is mostly a product that nothing else reads. It then becomes a product
 * that is added to the total, which saves a pass. */
static void sum_in_code(stepper *s, int32_t parameter) {
    const uint8_t which = (uint8_t)(s->job.f->bank[SFIT_BANK_D_PARAMETER] + parameter);
    for (int32_t at = s->code.end - 1; at >= s->code.begin; at--) {
        sfit_instruction *i = &s->instructions[at];
        if (i->to == which && i->operation == SFIT_MULTIPLY_OF) {
            *i = (sfit_instruction){SFIT_PRODUCT_PLUS_OF, which, i->a, i->b, which};
            s->job.planes[which].at = total_of(&s->job, parameter);
            s->summing |= 1U << parameter;
            return;
        }
        if (i->to == which || i->a == which || i->b == which || i->c == which) {
            return;
        }
    }
}

static void take_code(stepper *s) {
    const sfit_formula *f = s->job.f;
    const sfit_code code = s->job.op->kind == SFIT_OP_FORMULA ? f->step : f->back;
    s->code = (sfit_code){0, code.end - code.begin};
    memcpy(s->instructions, f->code + code.begin, (size_t)s->code.end * sizeof *f->code);
    s->summing = 0;
    for (int32_t at = 0; at < f->parameters; at++) {
        if (learns(&s->job, at)) {
            sum_in_code(s, at);
        }
    }
}

static void add_to_totals(const stepper *s) {
    const job *j = &s->job;
    if (counts_spikes(j) && is_alive(j, 0, j->first)) {
        add_floats(spare(j, SFIT_PLANE_TOTALS), bank(j, SFIT_BANK_FIRED, 0), j->tile->width);
    }
    for (int32_t at = 0; at < j->f->parameters; at++) {
        if (learns(j, at) && !(s->summing >> at & 1U)) {
            add_floats(total_of(j, at), bank(j, SFIT_BANK_D_PARAMETER, at), j->tile->width);
        }
    }
}

static void empty_totals(job *j) {
    if (counts_spikes(j)) {
        j->fired += rint(sum_of_floats(spare(j, SFIT_PLANE_TOTALS), j->tile->width));
        fill_floats(spare(j, SFIT_PLANE_TOTALS), 0.0F, j->tile->width);
    }
    for (int32_t at = 0; at < j->f->parameters; at++) {
        if (learns(j, at)) {
            add_to_parameter_sums(j, at, j->first, total_of(j, at));
            fill_floats(total_of(j, at), 0.0F, j->room.floats);
        }
    }
}

static void run_samples(stepper *s, sfit_range samples) {
    job *j = &s->job;
    const bool forward = j->op->kind == SFIT_OP_FORMULA;
    s->run.rows.at[0] = (sfit_spot){0};
    s->ties = 0;
    (forward ? add_forward_ties : add_backward_ties)(s);
    load_steady_coefficients(j);
    load_time(j, j->first);
    for (int64_t sample = samples.begin; sample < samples.end; sample++) {
        load_sample(s, sample);
        if (!forward) {
            load_rate_gradient(j, j->first);
        }
        VARIANT(interpret)(s->instructions, s->code, j->planes, s->run.width);
        store_sample(s);
        add_to_totals(s);
        if (sample + 1 == samples.end || (sample + 1) % SUMMED_SAMPLES == 0) {
            empty_totals(j);
        }
    }
}

void VARIANT(formula_step)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_territory mine = sfit_territory_of(&op->cell.y, part);
    stepper s;
    begin_job(&s.job, op, part);
    take_code(&s);
    s.job.tile = &s.run;
    s.run.channels = op->cell.y.channels;
    s.run.rows.count = 1;
    for (int64_t channel = mine.channels.begin; channel < mine.channels.end;
         channel += s.job.room.floats) {
        s.run.channel = (int32_t)channel;
        s.run.width = (int32_t)sfit_min(s.job.room.floats, mine.channels.end - channel);
        run_samples(&s, mine.sites);
    }
    end_job(&s.job);
}
