/* Times one layer's passes on one thread of the CPU, for sweep.py.
 *
 *     layer_timer KIND INPUT FRAMES HEIGHT WIDTH IN OUT SIZE STRIDE PADDING GROUPS
 *
 * KIND is conv, first (a conv whose input needs no gradient), transposed or max_pool. INPUT is
 * floats, spikes or counts. For each line that it reads it runs the layer, with the ops that a plan
 * has for it, and prints the CPU seconds of the forward pass and of the input's and the weight's
 * gradients. */
#include "base/clock.h"
#include "base/error.h"
#include "device/backend.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    FORWARD,
    INPUT_GRADIENT,
    WEIGHT_GRADIENT,
    PASSES,
    MOST_OPS = 5,
    LARGEST_NUMBER = 4096
};

static const double FIRING_RATE = 0.15;

typedef struct layer {
    const char *kind, *input;
    int32_t frames, height, width, in, out, size, stride, padding, groups;
} layer;

typedef enum operand {
    X,
    UNPACKED,
    DX,
    Y,
    DY,
    WINNERS,
    WEIGHT,
    DWEIGHT,
    OPERANDS
} operand;

typedef struct trial {
    sfit_tensor at[OPERANDS];
    int count;
    sfit_op ops[MOST_OPS];
    int passes[MOST_OPS];
} trial;

static bool is(const char *word, const char *other) {
    return strcmp(word, other) == 0;
}

static int32_t output_size(const layer *l, int32_t size) {
    return is(l->kind, "transposed") ? (size - 1) * l->stride - 2 * l->padding + l->size
                                     : (size + 2 * l->padding - l->size) / l->stride + 1;
}

static sfit_tensor stored_as(sfit_tensor t, sfit_storage storage) {
    t.storage = storage;
    return t;
}

static void shape_operands(const layer *l, sfit_tensor *at) {
    const bool transposed = is(l->kind, "transposed");
    const sfit_storage packed = is(l->input, "spikes") ? SFIT_BITS : SFIT_COUNTS;
    at[DX] = (sfit_tensor){NULL, SFIT_F32, 1, l->frames, 1, l->height, l->width, l->in};
    at[DY] = (sfit_tensor){
        NULL,  SFIT_F32, 1, l->frames, 1, output_size(l, l->height), output_size(l, l->width),
        l->out};
    at[UNPACKED] = at[DX];
    at[X] = stored_as(at[DX], is(l->input, "floats") ? SFIT_F32 : packed);
    at[Y] = stored_as(at[DY], is(l->kind, "max_pool") ? at[X].storage : SFIT_F32);
    at[WINNERS] = stored_as(at[DY], SFIT_COUNTS);
    at[WEIGHT] = (sfit_tensor){NULL, SFIT_F32, 1,       transposed ? l->in : l->out,
                               1,    l->size,  l->size, (transposed ? l->out : l->in) / l->groups};
    at[DWEIGHT] = at[WEIGHT];
}

static sfit_op *add_op(trial *t, int pass, sfit_op_kind kind) {
    t->passes[t->count] = pass;
    t->ops[t->count] = (sfit_op){.kind = kind};
    return &t->ops[t->count++];
}

static void add_conv(trial *t, int pass, sfit_op_kind kind, sfit_window window, operand x,
                     operand y) {
    add_op(t, pass, kind)->conv =
        (sfit_conv_args){.x = t->at[x],
                         .y = t->at[y],
                         .weight = t->at[pass == WEIGHT_GRADIENT ? DWEIGHT : WEIGHT],
                         .window = window};
}

static operand real_input(trial *t, int pass) {
    if (!sfit_is_packed(t->at[X].storage)) {
        return X;
    }
    add_op(t, pass, SFIT_OP_RESHAPE)->map = (sfit_map_args){.x = t->at[X], .y = t->at[UNPACKED]};
    return UNPACKED;
}

static void add_pool(trial *t, sfit_window window) {
    const bool marks = !sfit_is_packed(t->at[X].storage);
    sfit_pool_args pool = {
        .x = t->at[X], .y = t->at[Y], .pooling = SFIT_POOL_MAX, .window = window};
    pool.winners = marks ? t->at[WINNERS] : pool.winners;
    add_op(t, FORWARD, SFIT_OP_POOL)->pool = pool;
    pool.x = marks ? (sfit_tensor){0} : pool.x;
    pool.y = t->at[DY];
    pool.dx = t->at[DX];
    add_op(t, INPUT_GRADIENT, SFIT_OP_POOL_BACKWARD)->pool = pool;
}

static void list_ops(const layer *l, trial *t) {
    const sfit_window w = {{l->size, l->size}, {l->stride, l->stride}, {l->padding, l->padding}};
    t->count = 0;
    if (is(l->kind, "max_pool")) {
        add_pool(t, w);
    } else if (is(l->kind, "transposed")) {
        add_conv(t, FORWARD, SFIT_OP_CONV_INPUT_GRADIENT, w, Y, real_input(t, FORWARD));
        add_conv(t, WEIGHT_GRADIENT, SFIT_OP_CONV_WEIGHT_GRADIENT, w, DY,
                 real_input(t, WEIGHT_GRADIENT));
        add_conv(t, INPUT_GRADIENT, SFIT_OP_CONV, w, DY, DX);
    } else {
        add_conv(t, FORWARD, SFIT_OP_CONV, w, X, Y);
        add_conv(t, WEIGHT_GRADIENT, SFIT_OP_CONV_WEIGHT_GRADIENT, w, X, DY);
        if (!is(l->kind, "first")) {
            add_conv(t, INPUT_GRADIENT, SFIT_OP_CONV_INPUT_GRADIENT, w, DX, DY);
        }
    }
}

static double draw(uint64_t *state) {
    *state = *state * UINT64_C(6364136223846793005) + 1;
    return (double)(*state >> 40U) / (1 << 24);
}

/* Into zeroed memory. A count is the sum of three spikes. */
static void fill(const sfit_tensor *t) {
    uint64_t state = 1;
    for (int64_t i = 0; i < sfit_elements(t); i++) {
        if (t->storage == SFIT_F32) {
            ((float *)t->data)[i] = (float)(draw(&state) - 0.5);
        } else if (t->storage == SFIT_BITS) {
            const int64_t bit = i / t->channels * sfit_row_bytes(t) * 8 + i % t->channels;
            ((uint32_t *)t->data)[bit / 32] |= (uint32_t)(draw(&state) < FIRING_RATE) << bit % 32;
        }
        for (int term = 0; t->storage == SFIT_COUNTS && term < 3; term++) {
            ((uint8_t *)t->data)[i] += draw(&state) < FIRING_RATE;
        }
    }
}

/* The arena has the operands and then the scratch. */
static sfit_status set_up(const layer *l, void *device, trial *t, sfit_error *error) {
    int64_t offsets[OPERANDS + 1] = {0};
    int64_t scratch = 0;
    shape_operands(l, t->at);
    list_ops(l, t);
    for (int i = 0; i < t->count; i++) {
        sfit_op_cost cost = {0};
        SFIT_TRY(sfit_cpu_backend.costs->cost(device, &t->ops[i], &cost, error));
        scratch = sfit_max(scratch, cost.scratch_bytes);
    }
    for (int i = 0; i < OPERANDS; i++) {
        offsets[i + 1] = offsets[i] + sfit_ceil_to(sfit_tensor_bytes(&t->at[i]), 256);
    }
    void *arena = NULL;
    const sfit_memory_request request = {.arena_bytes = (uint64_t)(offsets[OPERANDS] + scratch)};
    SFIT_TRY(sfit_cpu_backend.runtime->allocate(device, &request, &arena, error));
    for (int i = 0; i < OPERANDS; i++) {
        t->at[i].data = (char *)arena + offsets[i];
    }
    fill(&t->at[X]);
    fill(&t->at[DY]);
    fill(&t->at[WEIGHT]);
    list_ops(l, t);
    for (int i = 0; i < t->count; i++) {
        t->ops[i].scratch.data = (char *)arena + offsets[OPERANDS];
        t->ops[i].scratch_bytes = scratch;
        SFIT_TRY(sfit_cpu_backend.runtime->prepare(device, &t->ops[i], error));
    }
    return SFIT_OK;
}

static sfit_status serve(const layer *l, void *device, sfit_error *error) {
    trial t;
    char line[16];
    SFIT_TRY(set_up(l, device, &t, error));
    while (fgets(line, sizeof line, stdin)) {
        double seconds[PASSES] = {0};
        for (int i = 0; i < t.count; i++) {
            const double start = sfit_seconds_on(CLOCK_THREAD_CPUTIME_ID);
            SFIT_TRY(sfit_cpu_backend.runtime->launch(device, &t.ops[i], l->kind, error));
            seconds[t.passes[i]] += sfit_seconds_on(CLOCK_THREAD_CPUTIME_ID) - start;
        }
        printf("%g %g %g\n", seconds[FORWARD], seconds[INPUT_GRADIENT], seconds[WEIGHT_GRADIENT]);
        (void)fflush(stdout);
    }
    return SFIT_OK;
}

static bool read_layer(int count, char **words, layer *l) {
    int32_t *const numbers[] = {&l->frames, &l->height, &l->width,   &l->in,    &l->out,
                                &l->size,   &l->stride, &l->padding, &l->groups};
    bool valid = count == 2 + (int)(sizeof numbers / sizeof *numbers);
    for (int i = 2; valid && i < count; i++) {
        const long number = strtol(words[i], NULL, 10);
        valid = number >= (numbers[i - 2] != &l->padding) && number <= LARGEST_NUMBER;
        *numbers[i - 2] = (int32_t)number;
    }
    l->kind = valid ? words[0] : "";
    l->input = valid ? words[1] : "";
    return valid && l->in % l->groups == 0 && l->out % l->groups == 0 &&
           output_size(l, l->height) > 0 && output_size(l, l->width) > 0;
}

int main(int argc, char **argv) {
    layer l = {0};
    if (!read_layer(argc - 1, argv + 1, &l)) {
        fprintf(stderr, "usage: layer_timer KIND INPUT FRAMES HEIGHT WIDTH IN OUT SIZE STRIDE "
                        "PADDING GROUPS\n");
        return 2;
    }
    sfit_error error;
    void *device = NULL;
    const sfit_device_config config = {.threads = 1};
    const bool served = sfit_cpu_backend.runtime->open(&config, &device, &error) == SFIT_OK &&
                        serve(&l, device, &error) == SFIT_OK;
    if (!served) {
        fprintf(stderr, "%s\n", error.message);
    }
    sfit_cpu_backend.runtime->close(device);
    return served ? 0 : 1;
}
