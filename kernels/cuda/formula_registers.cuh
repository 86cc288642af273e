/* A thread's copy of a formula's registers, and the interpreter that works on them.
 *
 * A card cannot index its real registers, so these lie in shared memory. Each holds four channels,
 * which share the cost of fetching and choosing an instruction. All of a warp runs the same
 * instruction, so choosing it never splits the warp. */
#ifndef SFIT_KERNELS_CUDA_FORMULA_REGISTERS_CUH
#define SFIT_KERNELS_CUDA_FORMULA_REGISTERS_CUH

#include "kernels/cuda/access.cuh"

using four = values<odd_rows>;
static_assert(odd_rows::width == SFIT_FORMULA_CHANNELS);

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares the name
#define SFIT_FOR_FOUR(i) _Pragma("unroll") for (int i = 0; i < odd_rows::width; i++)

/* One access of memory. */
struct alignas(16) stored_four {
    four value;
};

// NOLINTNEXTLINE(bugprone-macro-parentheses): it is a term of a sum
#define SFIT_COUNT_OPERATION(name, operands, value) +1
constexpr int FIRST_LIBRARY_OPERATION =
    SFIT_OPERATION_COUNT - (0 SFIT_LIBRARY_OPERATIONS(SFIT_COUNT_OPERATION));

#define SFIT_APPLY_OPERATION(name, operands, value)                                                \
    case SFIT_##name##_OF:                                                                         \
        apply<(operands), (SFIT_##name##_OF >= FIRST_LIBRARY_OPERATION)>(                          \
            instruction, first, second,                                                            \
            [](float a, [[maybe_unused]] float b, [[maybe_unused]] float c) { return (value); });  \
        break;

class register_file {
  public:
    /* `of_warp` has a row of 32 for each register. */
    SFIT_DEVICE_FUNCTION explicit register_file(stored_four *of_warp)
        : column(of_warp + thread_in_block()) {}

    [[nodiscard]] SFIT_DEVICE_FUNCTION four get(int index) const {
        const stored_four whole = column[index * SFIT_CUDA_WARP];
        return whole.value;
    }

    SFIT_DEVICE_FUNCTION void set(int index, const four &value) const {
        column[index * SFIT_CUDA_WARP] = stored_four{value};
    }

    /* For a loop over channels that is not unrolled. */
    [[nodiscard]] SFIT_DEVICE_FUNCTION float &one(int index, int channel) const {
        return column[index * SFIT_CUDA_WARP].value.at[channel];
    }

    SFIT_DEVICE_FUNCTION void copy(int to, int from, int count) const {
#pragma unroll 1
        for (int at = 0; at < count; at++) {
            set(to + at, get(from + at));
        }
    }

    /* The next instruction is on its way while this one runs. */
    SFIT_DEVICE_FUNCTION void run(const sfit_formula *f, sfit_code code) const {
        sfit_instruction next = code.begin < code.end ? f->code[code.begin] : sfit_instruction{};
#pragma unroll 1
        for (int at = code.begin; at < code.end; at++) {
            const sfit_instruction instruction = next;
            next = f->code[at + 1 < code.end ? at + 1 : at];
            const four first = get(instruction.a);
            const four second = get(instruction.b);
            switch (instruction.operation) {
                SFIT_OPERATIONS(SFIT_APPLY_OPERATION)
            default:
                break;
            }
        }
    }

  private:
    /* The library's functions are long, so their code is not repeated for each channel. */
    template <int OPERANDS, bool IS_LONG, typename Operation>
    SFIT_DEVICE_FUNCTION void apply(const sfit_instruction &i, const four &a, const four &b,
                                    const Operation &operation) const {
        if constexpr (IS_LONG) {
#pragma unroll 1
            for (int k = 0; k < odd_rows::width; k++) {
                one(i.to, k) = operation(one(i.a, k), one(i.b, k), one(i.c, k));
            }
        } else {
            const four c = OPERANDS == 3 ? get(i.c) : a;
            four result;
            SFIT_FOR_FOUR(k) {
                result.at[k] = operation(a.at[k], b.at[k], c.at[k]);
            }
            set(i.to, result);
        }
    }

    stored_four *column;
};

#endif
