/* Choosing, remembering and making oneDNN's convolution primitives. */
#include "base/checked.h"
#include "base/hooks.h"
#include "device/cpu/conv.h"

#include <stdlib.h>
#include <string.h>

int sfit_conv_argument(sfit_conv_operand operand) {
    static const int ARGUMENTS[SFIT_CONV_OPERANDS] = {DNNL_ARG_DIFF_SRC, DNNL_ARG_DIFF_DST,
                                                      DNNL_ARG_WEIGHTS, DNNL_ARG_SCRATCHPAD};
    return ARGUMENTS[operand];
}

/* ---- The table ----------------------------------------------------------------------------- */

static sfit_conv_key key_of(const sfit_op *op) {
    const sfit_conv_args *a = &op->conv;
    return (sfit_conv_key){{a->gaps[0], a->gaps[1]},
                           {a->x.channels, a->y.channels},
                           {a->x.height, a->y.height},
                           {a->x.width, a->y.width},
                           a->window};
}

static size_t bucket_of(const sfit_conv_key *key) {
    const int32_t fields[] = {key->channels[0], key->channels[1], key->height[0]};
    uint32_t hash = 0;
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) {
        hash = hash * 131U + (uint32_t)fields[i];
    }
    return hash % SFIT_CONV_BUCKETS;
}

sfit_conv_plan *sfit_conv_find(const sfit_cpu *cpu, const sfit_op *op) {
    const sfit_conv_key key = key_of(op);
    sfit_conv_plan *plan = cpu->convs[bucket_of(&key)];
    while (plan && memcmp(&plan->key, &key, sizeof key) != 0) {
        plan = plan->next;
    }
    return plan;
}

static sfit_conv_plan *find_or_add(sfit_cpu *cpu, const sfit_op *op) {
    sfit_conv_plan *plan = sfit_conv_find(cpu, op);
    if (plan) {
        return plan;
    }
    plan = sfit_allocate(cpu->hooks, 1, sizeof *plan);
    if (!plan) {
        return NULL;
    }
    const sfit_conv_args *a = &op->conv;
    const int64_t floats = sfit_pixels(&a->x) * a->x.channels + sfit_pixels(&a->y) * a->y.channels;
    const int64_t most_frames = SFIT_SLAB_BYTES / (int64_t)sizeof(float) / floats / cpu->threads;
    plan->key = key_of(op);
    plan->top = SFIT_CONV_LEVELS - 1;
    plan->top = sfit_conv_level_for(plan, most_frames);
    plan->next = cpu->convs[bucket_of(&plan->key)];
    cpu->convs[bucket_of(&plan->key)] = plan;
    return plan;
}

int32_t sfit_conv_parts(const sfit_cpu *cpu, const sfit_op *op) {
    return (int32_t)sfit_max(1, sfit_min(cpu->threads, sfit_frames(&op->conv.y)));
}

int32_t sfit_conv_level_for(const sfit_conv_plan *plan, int64_t frames) {
    int32_t level = plan->top;
    while (level > 0 && INT64_C(1) << level > frames) {
        level--;
    }
    return level;
}

static void release_level(sfit_conv_level *level) {
    dnnl_primitive_destroy(level->primitive);
    dnnl_primitive_destroy(level->reorder);
    dnnl_memory_destroy(level->plain_weight);
    *level = (sfit_conv_level){0};
}

void sfit_conv_destroy_all(sfit_cpu *cpu) {
    for (size_t bucket = 0; bucket < SFIT_CONV_BUCKETS; bucket++) {
        while (cpu->convs[bucket]) {
            sfit_conv_plan *plan = cpu->convs[bucket];
            cpu->convs[bucket] = plan->next;
            for (int i = 0; i < SFIT_CONV_LEVELS; i++) {
                release_level(&plan->levels[i]);
            }
            sfit_release(plan);
        }
    }
}

/* ---- Asking oneDNN ------------------------------------------------------------------------- */

/* A slab of one size. */
typedef struct request {
    const sfit_cpu *cpu;
    const sfit_conv_key *key;
    int64_t frames;
} request;

static dnnl_status_t create_layout(const request *r, sfit_conv_operand operand,
                                   dnnl_format_tag_t tag, sfit_dnnl_layout *layout) {
    const sfit_conv_key *k = r->key;
    if (operand == SFIT_CONV_WEIGHT) {
        const dnnl_dims_t dims = {k->channels[1], k->channels[0], k->window.size[0],
                                  k->window.size[1]};
        return sfit_dnnl_layout_create(layout, 4, dims, tag);
    }
    const dnnl_dims_t dims = {r->frames, k->channels[operand], k->height[operand],
                              k->width[operand]};
    return sfit_dnnl_layout_create(layout, 4, dims, tag);
}

static dnnl_status_t describe_with(const request *r, sfit_dnnl_conv *conv,
                                   dnnl_primitive_attr_t attr, dnnl_primitive_desc_t *description) {
    DNNL_TRY(create_layout(r, SFIT_CONV_X, dnnl_nhwc, &conv->x));
    DNNL_TRY(create_layout(r, SFIT_CONV_Y, dnnl_nhwc, &conv->y));
    DNNL_TRY(create_layout(r, SFIT_CONV_WEIGHT, dnnl_format_tag_any, &conv->weight));
    DNNL_TRY(dnnl_primitive_attr_set_scratchpad_mode(attr, dnnl_scratchpad_mode_user));
    return sfit_dnnl_conv_describe(description, r->cpu->engine, conv, attr);
}

static dnnl_status_t describe(const request *r, dnnl_primitive_desc_t *description) {
    const sfit_window *w = &r->key->window;
    sfit_dnnl_conv conv = {.stride = {w->stride[0], w->stride[1]},
                           .gaps = {r->key->gaps[0], r->key->gaps[1]},
                           .padding = {w->padding[0], w->padding[1]}};
    dnnl_primitive_attr_t attr = NULL;
    DNNL_TRY(dnnl_primitive_attr_create(&attr));
    const dnnl_status_t status = describe_with(r, &conv, attr, description);
    dnnl_primitive_attr_destroy(attr);
    sfit_dnnl_layout_destroy(conv.x);
    sfit_dnnl_layout_destroy(conv.y);
    sfit_dnnl_layout_destroy(conv.weight);
    return status;
}

static sfit_dnnl_layout_view layout_in(const_dnnl_primitive_desc_t description,
                                       sfit_conv_operand operand) {
    return dnnl_primitive_desc_query_md(description, dnnl_query_exec_arg_md,
                                        sfit_conv_argument(operand));
}

static dnnl_status_t measure(const request *r, sfit_conv_level *level,
                             dnnl_primitive_desc_t *description) {
    DNNL_TRY(describe(r, description));
    for (int i = 0; i < SFIT_CONV_OPERANDS; i++) {
        sfit_dnnl_layout_view layout = layout_in(*description, (sfit_conv_operand)i);
        level->bytes[i] = layout ? (int64_t)dnnl_memory_desc_get_size(layout) : 0;
    }
    level->described = true;
    return dnnl_success;
}

/* ---- Making primitives --------------------------------------------------------------------- */

static dnnl_status_t create_reorder(const request *r, sfit_dnnl_layout *plain,
                                    sfit_conv_level *level) {
    dnnl_engine_t engine = r->cpu->engine;
    dnnl_primitive_desc_t description = NULL;
    DNNL_TRY(create_layout(r, SFIT_CONV_WEIGHT, dnnl_ohwi, plain));
    DNNL_TRY(dnnl_memory_create(&level->plain_weight, *plain, engine, DNNL_MEMORY_NONE));
    DNNL_TRY(dnnl_reorder_primitive_desc_create(&description, *plain, engine,
                                                level->layouts[SFIT_CONV_WEIGHT], engine, NULL));
    const dnnl_status_t status = dnnl_primitive_create(&level->reorder, description);
    dnnl_primitive_desc_destroy(description);
    return status;
}

static dnnl_status_t create_primitives(const request *r, const_dnnl_primitive_desc_t description,
                                       sfit_conv_level *level) {
    DNNL_TRY(dnnl_primitive_create(&level->primitive, description));
    const_dnnl_primitive_desc_t own = NULL;
    DNNL_TRY(dnnl_primitive_get_primitive_desc(level->primitive, &own));
    for (int i = 0; i < SFIT_CONV_OPERANDS; i++) {
        level->layouts[i] = level->bytes[i] > 0 ? layout_in(own, (sfit_conv_operand)i) : NULL;
    }
    sfit_dnnl_layout plain = NULL;
    const dnnl_status_t status = create_reorder(r, &plain, level);
    sfit_dnnl_layout_destroy(plain);
    level->prepared = status == dnnl_success;
    return status;
}

static sfit_status set_up_level(const request *r, bool prepare, sfit_conv_level *level,
                                sfit_error *error) {
    const int callers_threads = sfit_dnnl_enter();
    dnnl_primitive_desc_t description = NULL;
    dnnl_status_t status = measure(r, level, &description);
    if (status == dnnl_success && prepare) {
        status = create_primitives(r, description, level);
    }
    dnnl_primitive_desc_destroy(description);
    sfit_dnnl_leave(callers_threads);
    if (status != dnnl_success) {
        release_level(level);
    }
    return sfit_dnnl_check(status, "set up a convolution", error);
}

static bool lies_in_scratch(const sfit_op *op, bool accumulate, int operand) {
    const bool widened = op->conv.y.storage != SFIT_F32;
    return operand > SFIT_CONV_Y || widened || (operand == SFIT_CONV_X && accumulate);
}

int64_t sfit_conv_place(const sfit_op *op, const sfit_conv_level *level, bool accumulate,
                        int32_t part, int64_t offsets[SFIT_CONV_OPERANDS]) {
    uint64_t sizes[SFIT_CONV_OPERANDS], all = 0;
    for (int i = 0; i < SFIT_CONV_OPERANDS; i++) {
        sizes[i] = sfit_round_up((uint64_t)level->bytes[i], 256);
        all = sfit_add(all, lies_in_scratch(op, accumulate, i) ? sizes[i] : 0);
    }
    const uint64_t shared = sizes[SFIT_CONV_WEIGHT];
    uint64_t end = sfit_mul(all - shared, (uint64_t)part);
    for (int i = 0; i < SFIT_CONV_OPERANDS; i++) {
        const int operand = (SFIT_CONV_WEIGHT + i) % SFIT_CONV_OPERANDS;
        offsets[operand] = -1;
        if (lies_in_scratch(op, accumulate, operand)) {
            offsets[operand] = operand == SFIT_CONV_WEIGHT ? 0 : (int64_t)end;
            end = sfit_add(end, sizes[operand]);
        }
    }
    return end > INT64_MAX ? INT64_MAX : (int64_t)end;
}

/* Sets up every level that the op, or a smaller one, may use. */
static sfit_status set_up(sfit_cpu *cpu, const sfit_op *op, bool prepare, int64_t *bytes,
                          sfit_error *error) {
    sfit_conv_plan *plan = find_or_add(cpu, op);
    if (!plan) {
        return SFIT_FAIL_MEMORY(error);
    }
    *bytes = 0;
    const int32_t parts = sfit_conv_parts(cpu, op);
    for (int32_t i = sfit_conv_level_for(plan, sfit_frames(&op->conv.y) / parts); i >= 0; i--) {
        sfit_conv_level *level = &plan->levels[i];
        if (!(prepare ? level->prepared : level->described)) {
            const request r = {cpu, &plan->key, INT64_C(1) << i};
            SFIT_TRY(set_up_level(&r, prepare, level, error));
        }
        int64_t offsets[SFIT_CONV_OPERANDS];
        /* Whether a call accumulates may be known only when it runs. */
        *bytes = sfit_max(*bytes, sfit_conv_place(op, level, true, parts - 1, offsets));
    }
    return SFIT_OK;
}

sfit_status sfit_conv_scratch_bytes(sfit_cpu *cpu, const sfit_op *op, int64_t *bytes,
                                    sfit_error *error) {
    return set_up(cpu, op, false, bytes, error);
}

sfit_status sfit_conv_prepare(sfit_cpu *cpu, const sfit_op *op, sfit_error *error) {
    int64_t bytes = 0;
    return set_up(cpu, op, true, &bytes, error);
}
