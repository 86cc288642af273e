#include "device/cpu/cpu.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

static const char *const ISA_NAMES[] = {"portable", "avx2", "avx512"};

static const sfit_cpu_isa ISAS[] = {
    {"portable", &sfit_portable_kernels, &sfit_portable_products, 20e9, 1.5e9},
#ifdef __x86_64__
    {"avx2", &sfit_avx2_kernels, &sfit_avx2_products, 50e9, 3e9},
    {"avx512", &sfit_avx512_kernels, &sfit_avx512_products, 100e9, 4e9},
#endif
};

static size_t widest_isa(void) {
#ifdef __x86_64__
    if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
          __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2"))) {
        return 0;
    }
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        return 2;
    }
    return 1;
#else
    return 0;
#endif
}

sfit_status sfit_cpu_choose_isa(const sfit_cpu_isa **isa, sfit_error *error) {
    const char *cap = getenv("SPIKEFIT_ISA");
    const size_t widest = widest_isa();
    *isa = &ISAS[widest];
    if (!cap || !*cap) {
        return SFIT_OK;
    }
    for (size_t i = 0; i < sizeof ISA_NAMES / sizeof *ISA_NAMES; i++) {
        if (strcmp(cap, ISA_NAMES[i]) == 0) {
            *isa = &ISAS[i < widest ? i : widest];
            return SFIT_OK;
        }
    }
    return SFIT_FAIL(error, SFIT_INVALID,
                     "SPIKEFIT_ISA is \"%.64s\"; set it to portable, avx2 or avx512, or unset it",
                     cap);
}

bool sfit_cpu_has_bf16(const sfit_cpu_isa *isa) {
#ifdef __x86_64__
    return isa->kernels == &sfit_avx512_kernels && __builtin_cpu_supports("avx512bf16");
#else
    (void)isa;
    return false;
#endif
}

typedef struct kernel_call {
    const sfit_cpu_kernels *kernels;
    const sfit_op *op;
} kernel_call;

static void run_part(void *context, sfit_cpu_part part) {
    const kernel_call *call = context;
    call->kernels->run[call->op->kind](call->op, part);
}

void sfit_cpu_run(const sfit_cpu *cpu, const sfit_op *op) {
    kernel_call call = {cpu->isa->kernels, op};
    const int32_t parts = sfit_cpu_parts(sfit_cpu_work(op), cpu->threads);
    sfit_team_run(cpu->team, parts, run_part, &call);
    if (call.kernels->join[op->kind]) {
        call.kernels->join[op->kind](op, parts);
    }
}
