/* Measures this machine's limits and the CPU's products and cells; docs/benchmarks.md has the
 * tables.
 *
 *     products_benchmark [THREADS [fp32|bf16 [LAYER...]]]
 *
 * The layer "cells" stands for the table of cells. Each figure is the best of a few runs. One
 * thread is timed by its own CPU time, so that its figures hold on a busy machine. */
#include "device/cpu/products.h"
#include "device/op_traits.h"

#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

enum {
    RUNS = 3,
    REGION_BYTES = 256 << 20,
    CHAINS = 12,
    CHAIN_STEPS = 10 << 20
};

typedef struct layer {
    const char *name;
    int32_t frames, side, in, out, size, stride;
    sfit_storage storage; /* SFIT_F32 stands for the precision's */
} layer;

static const layer LAYERS[] = {{"vgg-1", 8, 224, 3, 64, 3, 1, SFIT_F32},
                               {"vgg-2", 10, 224, 64, 64, 3, 1, SFIT_BITS},
                               {"vgg-4", 20, 112, 128, 128, 3, 1, SFIT_BITS},
                               {"vgg-6", 20, 56, 256, 256, 3, 1, SFIT_BITS},
                               {"vgg-9", 20, 28, 512, 512, 3, 1, SFIT_BITS},
                               {"vgg-12", 80, 14, 512, 512, 3, 1, SFIT_BITS},
                               {"vgg-14", 80, 1, 25088, 320, 1, 1, SFIT_BITS},
                               {"dvs-3", 80, 24, 128, 256, 3, 1, SFIT_COUNTS},
                               {"sew-stem", 8, 224, 3, 64, 7, 2, SFIT_F32},
                               {"sew-down", 32, 28, 128, 256, 3, 2, SFIT_COUNTS},
                               {"sew-skip", 32, 28, 128, 256, 1, 2, SFIT_COUNTS},
                               {"sew-last", 32, 7, 512, 512, 3, 1, SFIT_BITS},
                               {"tokens-up", 32, 14, 384, 1536, 1, 1, SFIT_COUNTS},
                               {"tokens-down", 32, 14, 1536, 384, 1, 1, SFIT_BITS},
                               {"fashion-1", 64, 28, 1, 32, 3, 1, SFIT_F32},
                               {"fashion-2", 256, 14, 32, 64, 3, 1, SFIT_BITS},
                               {"fashion-3", 256, 1, 3136, 10, 1, 1, SFIT_BITS}};

static const double RATES[] = {0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5};

typedef struct bench {
    sfit_cpu *cpu;
    sfit_storage real;
    char *x, *y, *weight, *scratch; /* a region each */
} bench;

static double now(const bench *b) {
    struct timespec time;
    clock_gettime(b->cpu->threads == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* ---- The machine --------------------------------------------------------------------------- */

/* Independent chains of multiply-adds in registers. Returns how many it did. */
#define CHAINS_OF(name, attributes, lanes, multiply_add)                                           \
    attributes static double name(void) {                                                          \
        typedef float vector __attribute__((vector_size(4 * (lanes))));                            \
        volatile float opaque = 0.5F;                                                              \
        const vector half = opaque - (vector){0};                                                  \
        vector sums[CHAINS];                                                                       \
        for (int i = 0; i < CHAINS; i++) {                                                         \
            sums[i] = opaque - (vector){0};                                                        \
        }                                                                                          \
        for (int step = 0; step < CHAIN_STEPS; step++) {                                           \
            _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) {                            \
                sums[i] = multiply_add(sums[i], half, half);                                       \
            }                                                                                      \
        }                                                                                          \
        for (int i = 0; i < CHAINS; i++) {                                                         \
            opaque = sums[i][i % (lanes)];                                                         \
        }                                                                                          \
        return (double)CHAIN_STEPS * CHAINS * (lanes);                                             \
    }

#define PLAIN_MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
CHAINS_OF(portable_chains, , 4, PLAIN_MULTIPLY_ADD)
#ifdef __x86_64__
CHAINS_OF(avx2_chains, __attribute__((target("avx2,fma"))), 8, _mm256_fmadd_ps)
CHAINS_OF(avx512_chains, __attribute__((target("avx512f"))), 16, _mm512_fmadd_ps)
#endif

static double multiply_adds(const bench *b) {
#ifdef __x86_64__
    if (b->cpu->isa->kernels != &sfit_portable_kernels) {
        return b->cpu->isa->kernels == &sfit_avx2_kernels ? avx2_chains() : avx512_chains();
    }
#endif
    (void)b;
    return portable_chains();
}

/* Reads and writes back this thread's share of all four regions. Returns the bytes moved. */
static double memory_traffic(const bench *b) {
    const size_t share = (size_t)REGION_BYTES / (size_t)omp_get_num_threads();
    uint32_t *words = (uint32_t *)b->x + share * (size_t)omp_get_thread_num();
    for (size_t i = 0; i < share; i++) {
        words[i] = ~words[i];
    }
    return 2.0 * (double)share * sizeof *words;
}

static double best_rate(const bench *b, double (*work)(const bench *b)) {
    double best = 0;
    for (int run = 0; run < RUNS; run++) {
        double done = 0;
        const double start = now(b);
#pragma omp parallel num_threads(b->cpu->threads) reduction(+ : done)
        done += work(b);
        best = fmax(best, done / (now(b) - start));
    }
    return best;
}

/* ---- The products -------------------------------------------------------------------------- */

static double draw(uint64_t *state) {
    *state = *state * UINT64_C(6364136223846793005) + 1;
    return (double)(*state >> 40U) / (1 << 24);
}

/* With values from 1/128 to 1/64, whether read as fp32 or as bf16. */
static void fill_reals(void *data, int64_t bytes) {
    uint64_t state = 1;
    for (int64_t i = 0; i < bytes / 2; i++) {
        ((uint16_t *)data)[i] = (uint16_t)(0x3C00 + 128 * draw(&state));
    }
}

/* Counts are 0, 1 or 2. */
static void fill_spikes(const sfit_tensor *x, double rate) {
    const int64_t bytes = sfit_tensor_bytes(x);
    uint8_t *data = x->data;
    uint64_t state = 1;
    for (int64_t i = 0; i < bytes; i++) {
        unsigned byte = 0;
        for (int bit = 0; bit < (x->storage == SFIT_BITS ? 8 : 1); bit++) {
            byte = 2 * byte + (draw(&state) < rate);
        }
        data[i] = (uint8_t)(x->storage == SFIT_COUNTS && draw(&state) < rate ? 2 * byte : byte);
    }
}

static sfit_op op_of(const bench *b, const layer *l, sfit_product_pass pass) {
    const bool real = pass == SFIT_INPUT_GRADIENT || l->storage == SFIT_F32;
    const int32_t side = (l->side - 1) / l->stride + 1;
    const int32_t pad = l->size / 2;
    return (sfit_op){
        .kind = (sfit_op_kind)(SFIT_OP_CONV + pass),
        .conv = {.x = {b->x, real ? b->real : l->storage, 1, l->frames, 1, l->side, l->side, l->in},
                 .y = {b->y, b->real, 1, l->frames, 1, side, side, l->out},
                 .weight = {b->weight, SFIT_F32, 1, l->out, 1, l->size, l->size, l->in},
                 .window = {{l->size, l->size}, {l->stride, l->stride}, {pad, pad}}}};
}

/* Prints the GFLOP/s that a direct convolution would need to be as quick. */
static void print_speed(const bench *b, sfit_method method, const sfit_product *p) {
    if (!sfit_method_serves(method, p) ||
        sfit_method_scratch_bytes(b->cpu, method, p) > REGION_BYTES) {
        printf(" %8s", "-");
        return;
    }
    double best = INFINITY;
    for (int run = 0; run < RUNS; run++) {
        const double start = now(b);
        sfit_method_run(b->cpu, method, p, b->scratch);
        best = fmin(best, now(b) - start);
    }
    printf(" %8.0f", 2e-9 * (double)sfit_rows(&p->y) * p->taps * p->in * p->out / best);
}

static void print_pass(const bench *b, const layer *l, sfit_product_pass pass) {
    static const char *const NAMES[] = {"forward", "input", "weight"};
    const sfit_op op = op_of(b, l, pass);
    const sfit_product p = sfit_cpu_product(b->cpu, &op);
    if (!sfit_cpu_is_own_product(&op)) {
        return;
    }
    fill_reals(b->x, sfit_tensor_bytes(&p.x));
    fill_reals(b->y, sfit_tensor_bytes(&p.y));
    fill_reals(b->weight, sfit_tensor_bytes(&op.conv.weight));
    printf("%-12s %-8s", l->name, NAMES[pass]);
    print_speed(b, SFIT_BY_PATCHES, &p);
    print_speed(b, SFIT_BY_WINOGRAD, &p);
    const sfit_method_choice choice = sfit_choose_method(b->cpu, &p);
    if (sfit_method_serves(choice.sparse, &p)) {
        for (size_t i = 0; i < sizeof RATES / sizeof *RATES; i++) {
            fill_spikes(&p.x, RATES[i]);
            print_speed(b, choice.sparse, &p);
        }
        const double elements = (double)sfit_pixels(&p.x) * p.in;
        printf(" %7.0f%%", 100 * choice.break_even / elements);
    }
    printf("\n");
    (void)fflush(stdout);
}

/* ---- The cells ----------------------------------------------------------------------------- */

typedef struct cell_layer {
    int32_t samples, steps, side, channels, pool;
} cell_layer;

static const cell_layer CELLS[] = {
    {1, 10, 224, 64, 2}, {2, 10, 112, 128, 1}, {8, 10, 28, 512, 1}, {32, 4, 14, 1536, 1}};

/* A norm and a leaky neuron. The norm's operands lie in the weights' region. */
static sfit_op cell_of(const bench *b, const cell_layer *l, sfit_op_kind kind) {
    const int32_t side = l->side / l->pool;
    const sfit_tensor z = {b->x, b->real, 1, l->samples, l->steps, l->side, l->side, l->channels};
    const sfit_tensor constants = {.data = b->weight};
    const sfit_tensor sums = {.data = b->weight + REGION_BYTES / 2};
    sfit_op op = {.kind = kind, .at.batch = l->samples, .scratch.data = b->scratch};
    if (kind == SFIT_OP_NORM_SUMS) {
        op.norm = (sfit_norm_args){.x = z, .sums = sums};
        return op;
    }
    op.cell = (sfit_cell_args){
        .z = z,
        .y = {b->y, kind == SFIT_OP_CELL ? SFIT_BITS : b->real, 1, l->samples, l->steps, side, side,
              l->channels},
        .dz = kind == SFIT_OP_CELL_BACKWARD ? z : (sfit_tensor){0},
        .statistics = constants,
        .sums = sums,
        .gamma = constants,
        .beta = constants,
        .has_norm = true,
        .has_neuron = true,
        .neuron =
            {.gain = 1, .decay = 0.5F, .threshold = 1, .fire_at = 1, .subtract = 1, .alpha = 2},
        .pooling = l->pool > 1 ? SFIT_POOL_MAX : SFIT_POOL_NONE,
        .pool_size = {l->pool, l->pool}};
    return op;
}

static void print_cells(const bench *b, double bandwidth) {
    static const sfit_op_kind KINDS[] = {SFIT_OP_NORM_SUMS, SFIT_OP_CELL, SFIT_OP_CELL_SUMS,
                                         SFIT_OP_CELL_BACKWARD};
    printf("\n%-22s %15s %15s %15s %15s\n", "cell, GB/s", "norm sums", "forward", "sums",
           "backward");
    fill_reals(b->weight, 1 << 20);
    fill_reals(b->x, REGION_BYTES);
    for (const cell_layer *l = CELLS; l < CELLS + sizeof CELLS / sizeof *CELLS; l++) {
        printf("%3dx%-3d x %-4d pool %d ", l->side, l->side, l->channels, l->pool);
        for (size_t i = 0; i < sizeof KINDS / sizeof *KINDS; i++) {
            const sfit_op op = cell_of(b, l, KINDS[i]);
            double best = 0;
            if (op.kind == SFIT_OP_CELL_SUMS) {
                fill_reals(b->y, sfit_tensor_bytes(&op.cell.y));
            }
            for (int run = 0; run < RUNS; run++) {
                const double start = now(b);
                sfit_cpu_run(b->cpu, &op);
                best = fmax(best, sfit_op_bytes_moved(&op) / (now(b) - start));
            }
            printf(" %8.1f (%3.0f%%)", 1e-9 * best, 100 * best / bandwidth);
        }
        printf("\n");
    }
}

static bool is_wanted(const char *name, int count, char **names) {
    bool wanted = count <= 0;
    for (int i = 0; i < count; i++) {
        wanted = wanted || strcmp(names[i], name) == 0;
    }
    return wanted;
}

static void print_tables(const bench *b, int count, char **names) {
    const double bandwidth = best_rate(b, memory_traffic);
    printf("%s, %d threads: %.0f GFLOP/s of fp32 multiply-adds, ", b->cpu->isa->name,
           b->cpu->threads, 2e-9 * best_rate(b, multiply_adds));
    printf("%.1f GB/s to and from memory\n\n", 1e-9 * bandwidth);
    printf("%-12s %-8s %8s %8s", "layer", "pass", "patches", "winograd");
    for (size_t i = 0; i < sizeof RATES / sizeof *RATES; i++) {
        printf(" %7.0f%%", 100 * RATES[i]);
    }
    printf(" %8s\n", "switch");
    for (size_t i = 0; i < sizeof LAYERS / sizeof *LAYERS; i++) {
        for (int pass = 0; is_wanted(LAYERS[i].name, count, names) && pass < SFIT_PASSES; pass++) {
            print_pass(b, &LAYERS[i], (sfit_product_pass)pass);
        }
    }
    if (is_wanted("cells", count, names)) {
        print_cells(b, bandwidth);
    }
}

int main(int argc, char **argv) {
    const long threads = argc > 1 ? strtol(argv[1], NULL, 10) : omp_get_max_threads();
    const char *precision = argc > 2 ? argv[2] : "fp32";
    const bool bf16 = strcmp(precision, "bf16") == 0;
    if (threads < 1 || threads > 1024 || !(bf16 || strcmp(precision, "fp32") == 0)) {
        fprintf(stderr, "usage: products_benchmark [THREADS [fp32|bf16 [LAYER...]]]\n");
        return 2;
    }
    const sfit_runtime *runtime = sfit_cpu_backend.runtime;
    const sfit_device_config config = {
        .threads = (int32_t)threads, .precision = bf16 ? SFIT_PRECISION_BF16 : SFIT_PRECISION_FP32};
    const sfit_memory_request request = {.arena_bytes = UINT64_C(4) * REGION_BYTES};
    sfit_error error;
    void *device = NULL;
    void *arena = NULL;
    if (runtime->open(&config, &device, &error) != SFIT_OK ||
        runtime->allocate(device, &request, &arena, &error) != SFIT_OK) {
        fprintf(stderr, "%s\n", error.message);
        runtime->close(device);
        return 1;
    }
    char *x = arena;
    const bench b = {device,           bf16 ? SFIT_BF16 : SFIT_F32, x,
                     x + REGION_BYTES, x + 2 * REGION_BYTES,        x + 3 * REGION_BYTES};
    print_tables(&b, argc - 3, argv + sfit_min(argc, 3));
    runtime->close(device);
    return 0;
}
