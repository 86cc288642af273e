/* From terms to instructions on registers.
 *
 * Terms are already in an order that works, so a code is the terms that its results need, in that
 * order. A register is free again after its last reader, which keeps a tile's working set small. */
#include "base/error.h"
#include "base/hooks.h"
#include "equations/passes.h"

#include <string.h>

#define NO_REGISTER (-1)
#define EVERYWHERE_ALIKE (-1) /* a `widest` for constants */
#define VARYING (-2)          /* and for what no one parameter's shape can hold */

typedef struct term_note {
    /* The parameter whose shape a table of this term would have. So no coefficient is larger than a
     * parameter: a step's gain times a neuron's decay is left to the kernel. */
    int32_t widest;
    int32_t lasting; /* the register of a constant or a coefficient, in every code */
    /* For the code in hand: */
    int32_t held, readers;
    bool is_result, is_fused;
} term_note;

typedef struct assembler {
    const sfit_draft *draft;
    const sfit_term *terms;
    int32_t term_count;
    bool in_table;          /* the code in hand is a coefficient's */
    const char *overflowed; /* what there were too many of, and how many there may be */
    int32_t limit;
    bool is_temporary[SFIT_FORMULA_REGISTERS], is_free[SFIT_FORMULA_REGISTERS];
    int32_t coefficient_term[SFIT_FORMULA_COEFFICIENTS];
    uint32_t reads[SFIT_BANKS]; /* of the code in hand, a bit for each register */
    sfit_formula formula;
    term_note notes[];
} assembler;

/* Whether one more fits. */
static bool fits(assembler *a, int32_t count, int32_t limit, const char *what) {
    if (count >= limit && !a->overflowed) {
        a->overflowed = what;
        a->limit = limit;
    }
    return count < limit;
}

static int32_t new_register(assembler *a) {
    return fits(a, a->formula.registers, SFIT_FORMULA_REGISTERS, "values at once")
               ? a->formula.registers++
               : 0;
}

static int32_t temporary(assembler *a) {
    int32_t found = 0;
    while (found < a->formula.registers && !a->is_free[found]) {
        found++;
    }
    found = found < a->formula.registers ? found : new_register(a);
    a->is_temporary[found] = true;
    a->is_free[found] = false;
    return found;
}

static void emit(assembler *a, int32_t operation, int32_t to, const int32_t from[3]) {
    sfit_formula *f = &a->formula;
    if (fits(a, f->instructions, SFIT_FORMULA_INSTRUCTIONS, "operations")) {
        f->code[f->instructions++] = (sfit_instruction){
            (uint8_t)operation, (uint8_t)to, (uint8_t)from[0], (uint8_t)from[1], (uint8_t)from[2]};
    }
}

/* ---- What need not be computed for each neuron --------------------------------------------- */

static bool covers(const assembler *a, int32_t wide, int32_t narrow) {
    bool all = true;
    for (int axis = 0; axis < SFIT_FORMULA_AXES; axis++) {
        all &= a->draft->parameter[wide].part.extent[axis] >=
               a->draft->parameter[narrow].part.extent[axis];
    }
    return all;
}

static int32_t wider(const assembler *a, int32_t one, int32_t other) {
    if (one == VARYING || other == VARYING) {
        return VARYING;
    }
    if (one == EVERYWHERE_ALIKE || other == EVERYWHERE_ALIKE) {
        return one == EVERYWHERE_ALIKE ? other : one;
    }
    if (covers(a, one, other)) {
        return one;
    }
    return covers(a, other, one) ? other : VARYING;
}

static void find_widest(assembler *a) {
    for (int32_t at = 0; at < a->term_count; at++) {
        const sfit_term *term = &a->terms[at];
        int32_t widest = term->kind == SFIT_SOURCE_TERM ? VARYING : EVERYWHERE_ALIKE;
        widest = term->kind == SFIT_PARAMETER_TERM ? term->index : widest;
        for (int which = 0; which < 3 && term->operand[which] != SFIT_NO_TERM; which++) {
            widest = wider(a, widest, a->notes[term->operand[which]].widest);
        }
        a->notes[at].widest = widest;
        a->notes[at].lasting = NO_REGISTER;
    }
}

/* Whether the code in hand finds a term in a register, and need not compute it. */
static bool is_given(const assembler *a, int32_t term) {
    return a->terms[term].kind >= SFIT_OPERATION_COUNT ||
           (!a->in_table && a->notes[term].widest != VARYING);
}

static int32_t lasting_register(assembler *a, int32_t term) {
    sfit_formula *f = &a->formula;
    term_note *note = &a->notes[term];
    if (note->lasting != NO_REGISTER) {
        return note->lasting;
    }
    note->lasting = new_register(a);
    if (a->terms[term].kind == SFIT_CONSTANT_TERM) {
        if (fits(a, f->constants, SFIT_FORMULA_CONSTANTS, "different numbers")) {
            f->constant[f->constants++] =
                (sfit_formula_constant){(float)a->terms[term].value, note->lasting};
        }
    } else if (fits(a, f->coefficients, SFIT_FORMULA_COEFFICIENTS, "functions of parameters")) {
        a->coefficient_term[f->coefficients] = term;
        f->coefficient[f->coefficients++] =
            (sfit_coefficient){.part = f->parameter[note->widest].part, .to = note->lasting};
    }
    return note->lasting;
}

/* ---- One code ------------------------------------------------------------------------------ */

/* The register in which a reader finds a term. After the last reader, a temporary is free. */
static int32_t read_term(assembler *a, int32_t index) {
    const sfit_term *term = &a->terms[index];
    if (term->kind == SFIT_SOURCE_TERM || (term->kind == SFIT_PARAMETER_TERM && a->in_table)) {
        const sfit_bank bank = term->kind == SFIT_SOURCE_TERM ? term->bank : SFIT_BANK_D_PARAMETER;
        a->reads[bank] |= 1U << term->index;
        return a->formula.bank[bank] + term->index;
    }
    if (is_given(a, index)) {
        return lasting_register(a, index);
    }
    term_note *note = &a->notes[index];
    a->is_free[note->held] = --note->readers == 0 && a->is_temporary[note->held];
    return note->held;
}

/* The operand of a sum that is a product which nothing else reads, or -1. */
static int fusable_side(const assembler *a, const sfit_term *sum) {
    for (int side = 1; side >= 0 && (sum->kind == SFIT_ADD_OF || sum->kind == SFIT_SUBTRACT_OF);
         side--) {
        const int32_t operand = sum->operand[side];
        if (a->terms[operand].kind == SFIT_MULTIPLY_OF && !is_given(a, operand) &&
            a->notes[operand].readers == 1 && !a->notes[operand].is_result) {
            return side;
        }
    }
    return -1;
}

static bool is_computed(const assembler *a, int32_t term) {
    return (a->notes[term].readers > 0 || a->notes[term].is_result) && !is_given(a, term);
}

static void count_readers(assembler *a) {
    for (int32_t at = a->term_count - 1; at >= 0; at--) {
        const int32_t *operands = a->terms[at].operand;
        for (int which = 0; is_computed(a, at) && which < 3 && operands[which] != SFIT_NO_TERM;
             which++) {
            a->notes[operands[which]].readers++;
        }
    }
    for (int32_t at = 0; at < a->term_count; at++) {
        const int side = is_computed(a, at) ? fusable_side(a, &a->terms[at]) : -1;
        if (side >= 0) {
            a->notes[a->terms[at].operand[side]].is_fused = true;
        }
    }
}

/* A product and its sum become one instruction, which still rounds twice. */
static sfit_term with_product(const assembler *a, sfit_term sum) {
    for (int side = 0; side < 2 && sum.operand[side] != SFIT_NO_TERM; side++) {
        if (a->notes[sum.operand[side]].is_fused) {
            const int32_t *factors = a->terms[sum.operand[side]].operand;
            const int32_t subtraction = side == 0 ? SFIT_PRODUCT_MINUS_OF : SFIT_MINUS_PRODUCT_OF;
            return (sfit_term){.kind = sum.kind == SFIT_ADD_OF ? SFIT_PRODUCT_PLUS_OF : subtraction,
                               .operand = {factors[0], factors[1], sum.operand[1 - side]}};
        }
    }
    return sum;
}

static void compute(assembler *a, int32_t index) {
    const sfit_term term = with_product(a, a->terms[index]);
    int32_t from[3] = {0};
    for (int which = 0; which < 3; which++) {
        from[which] =
            term.operand[which] == SFIT_NO_TERM ? from[0] : read_term(a, term.operand[which]);
    }
    term_note *note = &a->notes[index];
    note->held = note->is_result ? note->held : temporary(a);
    emit(a, term.kind, note->held, from);
}

/* Puts `terms[i]`, which is plain, into register `to[i]`. */
static sfit_code assemble_code(assembler *a, const int32_t *terms, const int32_t *to,
                               int32_t count) {
    const int32_t begin = a->formula.instructions;
    memset(a->reads, 0, sizeof a->reads);
    for (int32_t at = 0; at < a->term_count; at++) {
        a->notes[at] = (term_note){.widest = a->notes[at].widest, .lasting = a->notes[at].lasting};
    }
    for (int32_t at = 0; at < count; at++) {
        a->notes[terms[at]].is_result = true;
        a->notes[terms[at]].held = to[at];
    }
    count_readers(a);
    for (int32_t at = 0; at < a->term_count; at++) {
        if (is_computed(a, at) && !a->notes[at].is_fused) {
            compute(a, at);
        }
    }
    for (int32_t at = 0; at < count; at++) {
        const int32_t from = read_term(a, terms[at]);
        if (from != to[at]) {
            emit(a, SFIT_COPY_OF, to[at], (const int32_t[3]){from, from, from});
        }
    }
    return (sfit_code){begin, a->formula.instructions};
}

static sfit_code assemble_results(assembler *a, const sfit_results *results) {
    enum {
        MOST = sizeof results->at / sizeof *results->at
    };
    int32_t terms[MOST] = {0};
    int32_t to[MOST] = {0};
    for (int32_t at = 0; at < results->count; at++) {
        terms[at] = a->terms[results->at[at].term].plain;
        to[at] = a->formula.bank[results->at[at].bank] + results->at[at].index;
    }
    const sfit_code code = assemble_code(a, terms, to, results->count);
    a->formula.reads_time |= a->reads[SFIT_BANK_TIME] != 0;
    return code;
}

/* ---- The formula --------------------------------------------------------------------------- */

static bool has_result(const sfit_results *results, sfit_bank bank, int32_t index) {
    bool found = false;
    for (int32_t at = 0; at < results->count; at++) {
        found |= results->at[at].bank == bank && results->at[at].index == index;
    }
    return found;
}

static void lay_out_banks(sfit_formula *f, bool counts_apart) {
    for (int bank = 0; bank < SFIT_BANKS; bank++) {
        if (!counts_apart && (bank == SFIT_BANK_FIRED || bank == SFIT_BANK_D_FIRED)) {
            f->bank[bank] =
                f->bank[bank == SFIT_BANK_FIRED ? SFIT_BANK_OUTPUT : SFIT_BANK_D_OUTPUT];
            continue;
        }
        f->bank[bank] = f->registers;
        if (bank <= SFIT_BANK_D_STATE) {
            f->registers += f->states;
        } else if (bank == SFIT_BANK_INPUT || bank == SFIT_BANK_D_INPUT) {
            f->registers += f->inputs;
        } else {
            f->registers += bank == SFIT_BANK_D_PARAMETER ? f->parameters : 1;
        }
    }
}

static void describe(sfit_formula *f, const sfit_draft *draft, const sfit_results *back) {
    f->inputs = draft->inputs;
    f->states = draft->states;
    f->parameters = draft->parameters;
    memcpy(f->start, draft->start, sizeof f->start);
    for (int32_t at = 0; at < f->parameters; at++) {
        sfit_formula_parameter *parameter = &f->parameter[at];
        *parameter = draft->parameter[at];
        parameter->learns = has_result(back, SFIT_BANK_D_PARAMETER, at);
        parameter->part.offset = f->gradient_sums;
        f->gradient_sums += parameter->learns ? sfit_part_elements(&parameter->part) : 0;
    }
}

static void assemble_all(assembler *a, const sfit_results *step, const sfit_results *back) {
    sfit_formula *f = &a->formula;
    describe(f, a->draft, back);
    lay_out_banks(f, has_result(step, SFIT_BANK_FIRED, 0));
    find_widest(a);
    f->step = assemble_results(a, step);
    f->step_reads = a->reads[SFIT_BANK_INPUT];
    f->back = assemble_results(a, back);
    f->back_reads = a->reads[SFIT_BANK_INPUT];
    f->back_replays = a->reads[SFIT_BANK_STATE] != 0;
    a->in_table = true;
    for (int32_t at = 0; at < f->coefficients; at++) {
        sfit_coefficient *coefficient = &f->coefficient[at];
        coefficient->code = assemble_code(a, &a->coefficient_term[at], &coefficient->to, 1);
        coefficient->parameters = a->reads[SFIT_BANK_D_PARAMETER];
        coefficient->part.offset = f->table_floats;
        f->table_floats += sfit_part_elements(&coefficient->part);
    }
}

static sfit_status keep(const assembler *a, const sfit_hooks *hooks, sfit_formula **formula,
                        sfit_error *error) {
    if (a->draft->scope.terms.full) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "with their derivative the equations are too large; split them between "
                         "two layers");
    }
    if (a->overflowed) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "with their derivative the equations need more than %d %s; split them "
                         "between two layers",
                         a->limit, a->overflowed);
    }
    const size_t bytes = (size_t)sfit_formula_bytes(&a->formula);
    *formula = sfit_allocate(hooks, 1, bytes);
    if (!*formula) {
        return SFIT_FAIL_MEMORY(error);
    }
    memcpy(*formula, &a->formula, bytes);
    return SFIT_OK;
}

sfit_status sfit_assemble(const sfit_draft *draft, const sfit_results *step,
                          const sfit_results *back, const sfit_hooks *hooks, sfit_formula **formula,
                          sfit_error *error) {
    const sfit_terms *terms = &draft->scope.terms;
    assembler *a = sfit_allocate(hooks, 1, sizeof *a + (size_t)terms->count * sizeof *a->notes);
    if (!a) {
        return SFIT_FAIL_MEMORY(error);
    }
    a->draft = draft;
    a->terms = terms->at;
    a->term_count = terms->count;
    assemble_all(a, step, back);
    const sfit_status status = keep(a, hooks, formula, error);
    sfit_release(a);
    return status;
}
