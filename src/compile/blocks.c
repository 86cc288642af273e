/* Gathers units into blocks, and blocks into time loops. */
#include "base/error.h"
#include "base/hooks.h"
#include "compile/units/unit.h"

void sfit_program_free(sfit_program *program) {
    sfit_release(program->units.at);
    sfit_release(program->blocks.at);
    *program = (sfit_program){0};
}

static bool starts_block(const sfit_unit *before, const sfit_unit *unit) {
    return before->ends_block || before->value.hoisted != unit->value.hoisted ||
           before->end_layer != unit->first_layer;
}

sfit_status sfit_program_form_blocks(sfit_program *program, sfit_error *error) {
    for (int32_t at = 0; at < program->units.count; at++) {
        const sfit_unit *unit = &program->units.at[at];
        const sfit_block fresh = {
            .first_unit = at, .first_layer = unit->first_layer, .hoisted = unit->value.hoisted};
        if ((at == 0 || starts_block(unit - 1, unit)) &&
            !SFIT_PUSH(program->hooks, program->blocks, fresh)) {
            return SFIT_FAIL_MEMORY(error);
        }
        sfit_block *block = &program->blocks.at[program->blocks.count - 1];
        block->name = unit->name;
        block->end_unit = at + 1;
        block->end_layer = unit->end_layer;
        block->needs_all_steps |= unit->needs_all_steps;
    }
    return SFIT_OK;
}

static bool can_chunk(const sfit_block *block) {
    return !block->hoisted && !block->needs_all_steps;
}

bool sfit_program_is_one_loop(const sfit_program *program) {
    for (int32_t at = 0; at < program->blocks.count; at++) {
        if (!program->blocks.at[at].hoisted && !can_chunk(&program->blocks.at[at])) {
            return false;
        }
    }
    return true;
}

/* Elements of a sample and step that are made before block `cut` and read from it on. */
static int64_t crossing_elements(const sfit_program *program, int32_t cut) {
    const int32_t edge = program->blocks.at[cut - 1].end_unit;
    int64_t elements = 0;
    for (int32_t at = edge; at < program->units.count; at++) {
        for (int32_t index = 0; index < program->units.at[at].input_count; index++) {
            const int32_t input = program->units.at[at].inputs[index];
            if (input < edge && !program->units.at[input].value.hoisted) {
                elements += sfit_frame_elements(program->units.at[input].value.frame);
            }
        }
    }
    return elements;
}

/* What crosses a cut, and its gradient, exist for the whole of time. A later cut therefore pays
 * only if it is markedly narrower than the one before, or reaches a block that cannot be chunked.
 */
int32_t sfit_program_cuts(const sfit_program *program, int32_t cuts[SFIT_MOST_CUTS]) {
    const sfit_block *blocks = program->blocks.at;
    int32_t count = 0;
    int64_t narrowest = INT64_MAX;
    for (int32_t cut = 1; cut <= program->blocks.count; cut++) {
        if (!can_chunk(&blocks[cut - 1])) {
            continue;
        }
        const int64_t elements = crossing_elements(program, cut);
        if (cut == program->blocks.count || !can_chunk(&blocks[cut]) || elements <= narrowest / 2) {
            narrowest = sfit_min(narrowest, elements);
            count -= count == SFIT_MOST_CUTS;
            cuts[count++] = cut;
        }
    }
    return count;
}

/* Where a unit of the original stands in the split program. */
typedef struct whereabouts {
    int32_t loop; /* the first block of its time loop, or SFIT_NONE */
    bool leaves;
    int32_t own, whole;        /* its value in its loop, and outside */
    int32_t entered, entering; /* its value in the last other loop to read it, and that loop */
} whereabouts;

static void find_crossings(const sfit_program *program, int32_t cut, whereabouts *where) {
    int32_t loop = SFIT_NONE;
    for (int32_t index = 0; index < program->blocks.count; index++) {
        const sfit_block *block = &program->blocks.at[index];
        if (index >= cut || !can_chunk(block)) {
            loop = SFIT_NONE;
        } else if (loop == SFIT_NONE) {
            loop = index;
        }
        for (int32_t at = block->first_unit; at < block->end_unit; at++) {
            where[at] = (whereabouts){.loop = loop, .entering = SFIT_NONE};
            for (int32_t which = 0; which < program->units.at[at].input_count; which++) {
                whereabouts *input = &where[program->units.at[at].inputs[which]];
                input->leaves |= input->loop != SFIT_NONE && input->loop != loop;
            }
        }
    }
}

/* These return the new unit's index, or SFIT_NONE if memory ran out. */
static int32_t push_unit(sfit_program *split, sfit_unit unit) {
    return SFIT_PUSH(split->hooks, split->units, unit) ? split->units.count - 1 : SFIT_NONE;
}

static int32_t push_carrier(sfit_program *split, const sfit_unit_type *type, int32_t input) {
    const sfit_unit *source = &split->units.at[input];
    return push_unit(split, (sfit_unit){.type = type,
                                        .name = source->name,
                                        .input_count = 1,
                                        .inputs = {input},
                                        .value = source->value});
}

static int32_t seen_from(sfit_program *split, whereabouts *input, int32_t loop) {
    if (input->loop == loop || split->units.at[input->own].value.hoisted) {
        return input->own;
    }
    if (loop == SFIT_NONE) {
        return input->whole;
    }
    if (input->entering != loop) {
        input->entering = loop;
        input->entered = push_carrier(split, &sfit_enter_unit, input->whole);
    }
    return input->entered;
}

static bool copy_unit(sfit_program *split, sfit_unit unit, whereabouts *where, int32_t at) {
    whereabouts *here = &where[at];
    for (int32_t which = 0; which < unit.input_count; which++) {
        unit.inputs[which] = seen_from(split, &where[unit.inputs[which]], here->loop);
        if (unit.inputs[which] == SFIT_NONE) {
            return false;
        }
    }
    here->own = here->whole = push_unit(split, unit);
    if (here->own != SFIT_NONE && here->leaves) {
        here->whole = push_carrier(split, &sfit_leave_unit, here->own);
    }
    return here->whole != SFIT_NONE;
}

static bool copy_block(const sfit_program *program, sfit_block block, sfit_program *split,
                       whereabouts *where) {
    const int32_t first_unit = split->units.count;
    for (int32_t at = block.first_unit; at < block.end_unit; at++) {
        if (!copy_unit(split, program->units.at[at], where, at)) {
            return false;
        }
    }
    block.chunked = where[block.first_unit].loop != SFIT_NONE;
    block.first_unit = first_unit;
    block.end_unit = split->units.count;
    return SFIT_PUSH(split->hooks, split->blocks, block);
}

sfit_status sfit_program_split(const sfit_program *program, int32_t cut, sfit_program *split,
                               sfit_error *error) {
    whereabouts *where = sfit_allocate(program->hooks, (size_t)program->units.count, sizeof *where);
    if (!where) {
        return SFIT_FAIL_MEMORY(error);
    }
    find_crossings(program, cut, where);
    split->hooks = program->hooks;
    split->units.count = split->blocks.count = 0;
    bool copied = true;
    for (int32_t index = 0; copied && index < program->blocks.count; index++) {
        copied = copy_block(program, program->blocks.at[index], split, where);
    }
    sfit_release(where);
    return copied ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}
