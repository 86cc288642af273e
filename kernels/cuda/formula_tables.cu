/* The small ops around a formula's, and its short cut for bits. */
#include "kernels/cuda/access.cuh"
#include "kernels/cuda/broadcast_sums.cuh"

namespace {

/* A formula reaches the card in kernels' arguments. So it needs no memory outside the arena and no
 * copy from the host, and a graph can hold it. */
struct piece_task {
    uint32_t *to;
    uint32_t words[SFIT_FORMULA_PIECE_BYTES / sizeof(uint32_t)];

    SFIT_DEVICE_FUNCTION void operator()(int64_t index) const {
        to[index] = words[index];
    }
};

struct coefficient_task {
    sfit_table_args table; /* whose code is the card's copy */

    SFIT_DEVICE_FUNCTION void operator()(int64_t index) const {
        const sfit_formula *f = table.code;
        const sfit_coefficient *coefficient = f->coefficient + f->coefficients - 1;
        while (coefficient->part.offset > index) {
            coefficient--;
        }
        float registers[SFIT_FORMULA_REGISTERS];
        sfit_load_constants(f, registers);
        sfit_fill_coefficient(f, &table, coefficient, index - coefficient->part.offset, registers);
    }
};

struct delivery_task {
    sfit_formula_parameter parameter;
    const double *table;
    float *gradient;

    SFIT_DEVICE_FUNCTION void operator()(int64_t index) const {
        sfit_deliver_gradient(&parameter, table, gradient, index);
    }
};

struct gather_task {
    sfit_tensor x, y;
    bool accumulate;

    [[nodiscard]] SFIT_DEVICE_FUNCTION double term(int64_t element) const {
        return static_cast<double>(load_real<odd_rows>(x, element, 1).at[0]);
    }

    SFIT_DEVICE_FUNCTION void put(int64_t element, double sum) const {
        const float before = accumulate ? load_real<odd_rows>(y, element, 1).at[0] : 0.0F;
        store_real<odd_rows>(y, element, 1, {{before + static_cast<float>(sum)}});
    }
};

struct logic_task {
    const uint32_t *x[SFIT_FORMULA_INPUTS]; /* an absent input repeats the first */
    sfit_tensor y;
    uint32_t truth;
    int inputs;

    SFIT_DEVICE_FUNCTION void operator()(int64_t index) const {
        uint32_t word = 0;
        for (uint32_t pattern = 0; truth >> pattern != 0; pattern++) {
            uint32_t matches = (truth >> pattern & 1U) != 0 ? ~0U : 0U;
#pragma unroll
            for (int at = 0; at < SFIT_FORMULA_INPUTS; at++) {
                const bool is_set = (pattern >> (at < inputs ? at : 0) & 1U) != 0;
                matches &= is_set ? x[at][index] : ~x[at][index];
            }
            word |= matches;
        }
        const bool is_last = (index + 1) % row_words(y) == 0;
        static_cast<uint32_t *>(y.data)[index] = is_last ? word & sfit_last_word_mask(&y) : word;
    }
};

} // namespace

cudaError_t sfit_cuda_formula_table(const sfit_op *op, cudaStream_t stream) {
    const sfit_formula *f = op->table.code;
    char *copy = static_cast<char *>(op->table.table.data) + sfit_formula_copy_offset(f);
    for (int64_t done = 0; done < sfit_formula_bytes(f); done += SFIT_FORMULA_PIECE_BYTES) {
        const int64_t bytes = sfit_min(SFIT_FORMULA_PIECE_BYTES, sfit_formula_bytes(f) - done);
        piece_task piece = {reinterpret_cast<uint32_t *>(copy + done), {}};
        memcpy(piece.words, reinterpret_cast<const char *>(f) + done, static_cast<size_t>(bytes));
        SFIT_LAUNCH_TRY(launch_each(bytes / 4, stream, piece));
    }
    coefficient_task task = {op->table};
    task.table.code = reinterpret_cast<const sfit_formula *>(copy);
    return launch_each(f->table_floats, stream, task);
}

cudaError_t sfit_cuda_formula_gradients(const sfit_op *op, cudaStream_t stream) {
    const sfit_formula *f = op->table.code;
    for (int32_t at = 0; at < f->parameters; at++) {
        const delivery_task task = {f->parameter[at],
                                    static_cast<const double *>(op->table.table.data),
                                    static_cast<float *>(op->table.parameters[at].data)};
        SFIT_LAUNCH_TRY(launch_each(
            task.parameter.learns ? sfit_part_elements(&task.parameter.part) : 0, stream, task));
    }
    return cudaSuccess;
}

cudaError_t sfit_cuda_formula_gather(const sfit_op *op, cudaStream_t stream) {
    const sfit_tensor &y = op->map.y;
    const sfit_tensor &x = op->map.x.data ? op->map.x : y;
    const broadcast shape = {op->map.x.data ? 1 : 0,
                             sfit_frames(&y),
                             {x.height, x.width, x.channels},
                             {y.height, y.width, y.channels}};
    return launch_broadcast_sums(gather_task{x, y, op->accumulate}, shape, stream);
}

cudaError_t sfit_cuda_formula_logic(const sfit_op *op, cudaStream_t stream) {
    const sfit_cell_args &cell = op->cell;
    logic_task task = {{}, cell.y, sfit_formula_truth(&cell), cell.formula.code->inputs};
    for (int at = 0; at < SFIT_FORMULA_INPUTS; at++) {
        task.x[at] = static_cast<const uint32_t *>(
            sfit_formula_input(&cell, at < task.inputs ? at : 0)->data);
    }
    return launch_each(sfit_tensor_bytes(&cell.y) / 4, stream, task);
}
