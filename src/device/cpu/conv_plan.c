/* Choosing, remembering and making oneDNN's convolution primitives. */
#include "base/checked.h"
#include "base/hooks.h"
#include "device/cpu/conv.h"

#include <stdlib.h>
#include <string.h>

enum {
    THIN_CHANNELS = 8,
    CACHED_FLOATS = 1 << 18
};

int sfit_conv_argument(sfit_op_kind pass, sfit_conv_operand operand) {
    static const int ARGUMENTS[3][SFIT_CONV_OPERANDS] = {
        {DNNL_ARG_SRC, DNNL_ARG_DST, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_SCRATCHPAD},
        {DNNL_ARG_DIFF_SRC, DNNL_ARG_DIFF_DST, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS,
         DNNL_ARG_SCRATCHPAD},
        {DNNL_ARG_SRC, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_BIAS,
         DNNL_ARG_SCRATCHPAD}};
    return ARGUMENTS[pass - SFIT_OP_CONV][operand];
}

/* ---- The table ----------------------------------------------------------------------------- */

static sfit_conv_key key_of(const sfit_op *op) {
    const sfit_conv_args *a = &op->conv;
    const bool has_bias = op->kind != SFIT_OP_CONV_INPUT_GRADIENT && a->bias.channels > 0;
    return (sfit_conv_key){(int32_t)op->kind,
                           has_bias,
                           {a->gaps[0], a->gaps[1]},
                           {a->x.channels, a->y.channels},
                           {a->x.height, a->y.height},
                           {a->x.width, a->y.width},
                           a->window};
}

static size_t bucket_of(const sfit_conv_key *key) {
    const int32_t fields[] = {key->pass, key->channels[0], key->channels[1], key->height[0]};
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
    dnnl_primitive_destroy(level->reorder_adding);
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

/* One pass over a slab of one size. */
typedef struct request {
    const sfit_cpu *cpu;
    const sfit_conv_key *key;
    int64_t frames;
} request;

static dnnl_status_t create_layout(const request *r, sfit_conv_operand operand,
                                   dnnl_format_tag_t tag, sfit_dnnl_layout *layout) {
    const sfit_conv_key *k = r->key;
    if (operand == SFIT_CONV_BIAS) {
        return sfit_dnnl_layout_create(layout, 1, (dnnl_dims_t){k->channels[1]}, tag);
    }
    if (operand == SFIT_CONV_WEIGHT) {
        const dnnl_dims_t dims = {k->channels[1], k->channels[0], k->window.size[0],
                                  k->window.size[1]};
        return sfit_dnnl_layout_create(layout, 4, dims, tag);
    }
    const dnnl_dims_t dims = {r->frames, k->channels[operand], k->height[operand],
                              k->width[operand]};
    return sfit_dnnl_layout_create(layout, 4, dims, tag);
}

static dnnl_status_t describe_with(const request *r, dnnl_format_tag_t tag, sfit_dnnl_conv *conv,
                                   dnnl_primitive_attr_t attr, dnnl_primitive_desc_t *description) {
    DNNL_TRY(create_layout(r, SFIT_CONV_X, tag, &conv->x));
    DNNL_TRY(create_layout(r, SFIT_CONV_Y, tag, &conv->y));
    DNNL_TRY(create_layout(r, SFIT_CONV_WEIGHT, dnnl_format_tag_any, &conv->weight));
    if (r->key->has_bias) {
        DNNL_TRY(create_layout(r, SFIT_CONV_BIAS, dnnl_x, &conv->bias));
    }
    DNNL_TRY(dnnl_primitive_attr_set_scratchpad_mode(attr, dnnl_scratchpad_mode_user));
    return sfit_dnnl_conv_describe(description, r->cpu->engine, conv, attr);
}

/* With x and y in the layout `tag`. */
static dnnl_status_t describe(const request *r, dnnl_format_tag_t tag,
                              dnnl_primitive_desc_t *description) {
    const sfit_window *w = &r->key->window;
    sfit_dnnl_conv conv = {.pass = (sfit_op_kind)r->key->pass,
                           .stride = {w->stride[0], w->stride[1]},
                           .gaps = {r->key->gaps[0], r->key->gaps[1]},
                           .padding = {w->padding[0], w->padding[1]}};
    dnnl_primitive_attr_t attr = NULL;
    DNNL_TRY(dnnl_primitive_attr_create(&attr));
    const dnnl_status_t status = describe_with(r, tag, &conv, attr, description);
    dnnl_primitive_attr_destroy(attr);
    sfit_dnnl_layout_destroy(conv.x);
    sfit_dnnl_layout_destroy(conv.y);
    sfit_dnnl_layout_destroy(conv.weight);
    sfit_dnnl_layout_destroy(conv.bias);
    return status;
}

static sfit_dnnl_layout_view layout_in(const request *r, const_dnnl_primitive_desc_t description,
                                       sfit_conv_operand operand) {
    return dnnl_primitive_desc_query_md(description, dnnl_query_exec_arg_md,
                                        sfit_conv_argument((sfit_op_kind)r->key->pass, operand));
}

/* The sfit_staging block of x's or y's layout, or 0 if it is none of those. */
static int32_t block_in(const request *r, const_dnnl_primitive_desc_t description,
                        sfit_conv_operand operand) {
    const dnnl_format_tag_t tags[] = {dnnl_nhwc, dnnl_nChw8c, dnnl_nChw16c, dnnl_nchw};
    const int32_t blocks[] = {r->key->channels[operand], 8, 16, 1};
    for (size_t i = 0; i < sizeof tags / sizeof *tags; i++) {
        sfit_dnnl_layout layout = NULL;
        const bool same = create_layout(r, operand, tags[i], &layout) == dnnl_success &&
                          dnnl_memory_desc_equal(layout, layout_in(r, description, operand));
        sfit_dnnl_layout_destroy(layout);
        if (same) {
            return blocks[i];
        }
    }
    return 0;
}

/* oneDNN's blocked layouts repay their staging, by up to four times for weight gradients, unless
 * each output takes little arithmetic. Even then a weight gradient in our layout passes over a
 * frame of y many times, which is quick only while the frame stays in the cache. */
static bool prefers_our_layout(const sfit_conv_key *k) {
    const bool thin = k->channels[SFIT_CONV_X] < THIN_CHANNELS;
    if (k->pass != SFIT_OP_CONV_WEIGHT_GRADIENT) {
        return thin || (k->window.size[0] == 1 && k->window.size[1] == 1);
    }
    const int64_t pixels = (int64_t)k->height[SFIT_CONV_Y] * k->width[SFIT_CONV_Y];
    return thin && pixels * k->channels[SFIT_CONV_Y] <= CACHED_FLOATS;
}

/* Unless we prefer ours, oneDNN's own choice of layouts if we can stage to them. */
static dnnl_status_t choose(const request *r, sfit_conv_level *level,
                            dnnl_primitive_desc_t *description) {
    DNNL_TRY(
        describe(r, prefers_our_layout(r->key) ? dnnl_nhwc : dnnl_format_tag_any, description));
    level->block[SFIT_CONV_X] = block_in(r, *description, SFIT_CONV_X);
    level->block[SFIT_CONV_Y] = block_in(r, *description, SFIT_CONV_Y);
    if (level->block[SFIT_CONV_X] == 0 || level->block[SFIT_CONV_Y] == 0) {
        dnnl_primitive_desc_destroy(*description);
        *description = NULL;
        DNNL_TRY(describe(r, dnnl_nhwc, description));
        memcpy(level->block, r->key->channels, sizeof level->block);
    }
    for (int i = 0; i < SFIT_CONV_OPERANDS; i++) {
        sfit_dnnl_layout_view layout = layout_in(r, *description, (sfit_conv_operand)i);
        level->bytes[i] = layout ? (int64_t)dnnl_memory_desc_get_size(layout) : 0;
    }
    level->described = true;
    return dnnl_success;
}

/* ---- Making primitives --------------------------------------------------------------------- */

static dnnl_status_t create_reorder(dnnl_engine_t engine, sfit_dnnl_layout_view from,
                                    sfit_dnnl_layout_view to, const_dnnl_primitive_attr_t attr,
                                    dnnl_primitive_t *reorder) {
    dnnl_primitive_desc_t description = NULL;
    DNNL_TRY(dnnl_reorder_primitive_desc_create(&description, from, engine, to, engine, attr));
    const dnnl_status_t status = dnnl_primitive_create(reorder, description);
    dnnl_primitive_desc_destroy(description);
    return status;
}

/* What making the weight's reorders needs for a moment. */
typedef struct reorder_tools {
    sfit_dnnl_layout plain;
    dnnl_post_ops_t sum;
    dnnl_primitive_attr_t adding;
} reorder_tools;

static dnnl_status_t create_reorders(const request *r, sfit_dnnl_layout_view blocked,
                                     reorder_tools *tools, sfit_conv_level *level) {
    dnnl_engine_t engine = r->cpu->engine;
    DNNL_TRY(create_layout(r, SFIT_CONV_WEIGHT, dnnl_ohwi, &tools->plain));
    DNNL_TRY(dnnl_memory_create(&level->plain_weight, tools->plain, engine, DNNL_MEMORY_NONE));
    if (r->key->pass != SFIT_OP_CONV_WEIGHT_GRADIENT) {
        return create_reorder(engine, tools->plain, blocked, NULL, &level->reorder);
    }
    DNNL_TRY(dnnl_post_ops_create(&tools->sum));
    DNNL_TRY(sfit_dnnl_append_sum(tools->sum));
    DNNL_TRY(dnnl_primitive_attr_create(&tools->adding));
    DNNL_TRY(dnnl_primitive_attr_set_post_ops(tools->adding, tools->sum));
    DNNL_TRY(create_reorder(engine, blocked, tools->plain, NULL, &level->reorder));
    return create_reorder(engine, blocked, tools->plain, tools->adding, &level->reorder_adding);
}

static dnnl_status_t create_primitives(const request *r, const_dnnl_primitive_desc_t description,
                                       sfit_conv_level *level) {
    DNNL_TRY(dnnl_primitive_create(&level->primitive, description));
    const_dnnl_primitive_desc_t own = NULL;
    DNNL_TRY(dnnl_primitive_get_primitive_desc(level->primitive, &own));
    for (int i = 0; i < SFIT_CONV_OPERANDS; i++) {
        level->layouts[i] = level->bytes[i] > 0 ? layout_in(r, own, (sfit_conv_operand)i) : NULL;
    }
    reorder_tools tools = {0};
    const dnnl_status_t status =
        create_reorders(r, layout_in(r, description, SFIT_CONV_WEIGHT), &tools, level);
    sfit_dnnl_layout_destroy(tools.plain);
    dnnl_post_ops_destroy(tools.sum);
    dnnl_primitive_attr_destroy(tools.adding);
    level->prepared = status == dnnl_success;
    return status;
}

static sfit_status set_up_level(const request *r, bool prepare, sfit_conv_level *level,
                                sfit_error *error) {
    const int callers_threads = sfit_dnnl_enter();
    dnnl_primitive_desc_t description = NULL;
    dnnl_status_t status = choose(r, level, &description);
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

static bool lies_in_scratch(const sfit_op *op, const sfit_conv_level *level, bool accumulate,
                            int operand) {
    const sfit_conv_args *a = &op->conv;
    switch (operand) {
    case SFIT_CONV_X:
        return a->x.storage != SFIT_F32 || level->block[operand] != a->x.channels ||
               (op->kind == SFIT_OP_CONV_INPUT_GRADIENT && accumulate);
    case SFIT_CONV_Y:
        return a->y.storage != SFIT_F32 || level->block[operand] != a->y.channels;
    case SFIT_CONV_BIAS:
        return op->kind == SFIT_OP_CONV_WEIGHT_GRADIENT;
    default:
        return true;
    }
}

int64_t sfit_conv_place(const sfit_op *op, const sfit_conv_level *level, bool accumulate,
                        int32_t part, int64_t offsets[SFIT_CONV_OPERANDS]) {
    uint64_t sizes[SFIT_CONV_OPERANDS], all = 0;
    for (int i = 0; i < SFIT_CONV_OPERANDS; i++) {
        sizes[i] = sfit_round_up((uint64_t)level->bytes[i], 256);
        all = sfit_add(all, lies_in_scratch(op, level, accumulate, i) ? sizes[i] : 0);
    }
    const uint64_t shared = op->kind == SFIT_OP_CONV_WEIGHT_GRADIENT ? 0 : sizes[SFIT_CONV_WEIGHT];
    uint64_t end = sfit_mul(all - shared, (uint64_t)part);
    for (int i = 0; i < SFIT_CONV_OPERANDS; i++) {
        const int operand = (SFIT_CONV_WEIGHT + i) % SFIT_CONV_OPERANDS;
        offsets[operand] = -1;
        if (lies_in_scratch(op, level, accumulate, operand)) {
            offsets[operand] = operand == SFIT_CONV_WEIGHT && shared ? 0 : (int64_t)end;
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
