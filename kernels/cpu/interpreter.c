#include "kernels/cpu/interpreter.h"

#include "kernels/equations/operations.h"

typedef void plane_operation(sfit_instruction instruction, const sfit_plane *planes,
                             int64_t floats);

/* The result may take an operand's place, since each float depends only on those at its own. */
#define DEFINE_OPERATION(name, operands, value)                                                    \
    static void run_##name(sfit_instruction instruction, const sfit_plane *planes,                 \
                           int64_t floats) {                                                       \
        float *to = planes[instruction.to].at;                                                     \
        sfit_plane first = planes[instruction.a];                                                  \
        sfit_plane second = planes[instruction.b];                                                 \
        sfit_plane third = planes[instruction.c];                                                  \
        for (const float *end = to + floats; to < end; to += SFIT_PLANE_CHUNK) {                   \
            SIMD for (int i = 0; i < SFIT_PLANE_CHUNK; i++) {                                      \
                const float a = first.at[i];                                                       \
                __attribute__((unused)) const float b = second.at[i];                              \
                __attribute__((unused)) const float c = third.at[i];                               \
                to[i] = (value);                                                                   \
            }                                                                                      \
            first.at += first.advance;                                                             \
            second.at += second.advance;                                                           \
            third.at += third.advance;                                                             \
        }                                                                                          \
    }

SFIT_OPERATIONS(DEFINE_OPERATION)

#define LIST_OPERATION(name, operands, value) run_##name,

void VARIANT(interpret)(const sfit_instruction *instructions, sfit_code code,
                        const sfit_plane *planes, int64_t floats) {
    static plane_operation *const OPERATIONS[] = {SFIT_OPERATIONS(LIST_OPERATION)};
    for (int32_t at = code.begin; at < code.end; at++) {
        OPERATIONS[instructions[at].operation](instructions[at], planes, floats);
    }
}
