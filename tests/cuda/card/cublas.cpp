// Stands in for cuBLAS.
#include "tests/cuda/card/library.h"
#include "tests/cuda/card/stand_ins.h"

#include <optional>

namespace emulator {
namespace {

// Column-major, as stored.
struct Matrix {
    const void *data;
    Real type;
    size_t rows, columns, leading;

    Range range() const {
        return {data, ((columns - 1) * leading + rows) * size_of(type)};
    }
    void *column(size_t j) const {
        return static_cast<char *>(const_cast<void *>(data)) + j * leading * size_of(type);
    }
    // Dense and column-major.
    std::vector<float> load(bool transposed) const {
        std::vector<float> values(rows * columns);
        std::vector<float> line(rows);
        for (size_t j = 0; j < columns; j++) {
            widen(type, column(j), line.data(), rows);
            for (size_t i = 0; i < rows; i++) {
                values[transposed ? i * columns + j : j * rows + i] = line[i];
            }
        }
        return values;
    }
};

struct Product {
    Matrix a, b, c;
    bool transpose_a, transpose_b;
    float alpha, beta;
    Range workspace;

    void operator()() const {
        scribble(workspace);
        const std::vector<float> left = a.load(transpose_a);
        const std::vector<float> right = b.load(transpose_b);
        const size_t depth = left.size() / c.rows;
        std::vector<float> sums;
        for (size_t j = 0; j < c.columns; j++) {
            sums.assign(c.rows, 0);
            for (size_t k = 0; k < depth; k++) {
                for (size_t i = 0; i < c.rows; i++) {
                    sums[i] += left[k * c.rows + i] * right[j * depth + k];
                }
            }
            blend(c.type, alpha, sums.data(), beta, c.column(j), c.rows);
        }
    }
};

std::optional<Real> real_of(cudaDataType type) {
    switch (type) {
    case CUDA_R_32F:
        return Real::f32;
    case CUDA_R_16F:
        return Real::f16;
    case CUDA_R_16BF:
        return Real::bf16;
    default:
        return std::nullopt;
    }
}

bool is_sound(const Product &p) {
    Machine &m = machine();
    for (const Matrix *matrix : {&p.a, &p.b, &p.c}) {
        const size_t size = size_of(matrix->type);
        const bool vectors = matrix->leading * size % 16 == 0;
        if (!m.require(matrix->leading >= matrix->rows, "a leading dimension is too small") ||
            !m.require(matrix->range().aligned(size), "a matrix is misaligned") ||
            !m.require(size == 4 || vectors,
                       "16-bit columns are not whole vectors, as tensor cores need")) {
            return false;
        }
    }
    return m.require(p.workspace.bytes >= 4 * mib,
                     "cuBLAS has no workspace of 4 MiB; cublasSetStream discards it") &&
           check_operands(p.a.range(), p.b.range(), p.c.range(), p.workspace);
}

namespace stand_in {

cublasStatus_t cublasGetProperty(libraryPropertyType type, int *value) {
    *value = type == MAJOR_VERSION ? CUBLAS_VER_MAJOR : 0;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status) {
    return status == CUBLAS_STATUS_ALLOC_FAILED ? "the resource allocation failed" : "a failure";
}

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) {
    *handle = static_cast<cublasHandle_t>(create_handle(Kind::cublas));
    return *handle ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_ALLOC_FAILED;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
    return machine().release(Kind::cublas, handle) ? CUBLAS_STATUS_SUCCESS
                                                   : CUBLAS_STATUS_NOT_INITIALIZED;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
    const auto state = machine().find<LibraryHandle>(Kind::cublas, handle);
    if (!state) {
        return CUBLAS_STATUS_NOT_INITIALIZED;
    }
    state->stream = stream;
    state->workspace = {};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
    const auto state = machine().find<LibraryHandle>(Kind::cublas, handle);
    if (!state) {
        return CUBLAS_STATUS_NOT_INITIALIZED;
    }
    state->sums_in_fp32 = mode == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void *workspace, size_t bytes) {
    const auto state = machine().find<LibraryHandle>(Kind::cublas, handle);
    if (!state) {
        return CUBLAS_STATUS_NOT_INITIALIZED;
    }
    state->workspace = {workspace, bytes};
    return CUBLAS_STATUS_SUCCESS;
}

// NOLINTNEXTLINE(readability-function-size): cuBLAS's parameters
cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                            int m, int n, int k, const void *alpha, const void *a,
                            cudaDataType a_type, int lda, const void *b, cudaDataType b_type,
                            int ldb, const void *beta, void *c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t /*algorithm*/) {
    Machine &card = machine();
    const auto state = card.find<LibraryHandle>(Kind::cublas, handle);
    const auto stream = state ? card.find<Stream>(Kind::stream, state->stream) : nullptr;
    if (!stream || !card.require(m > 0 && n > 0 && k > 0 && lda > 0 && ldb > 0 && ldc > 0,
                                 "a matrix product is empty")) {
        return CUBLAS_STATUS_INVALID_VALUE;
    }
    const bool pedantic = compute == CUBLAS_COMPUTE_32F_PEDANTIC;
    const bool tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32 && a_type == CUDA_R_32F;
    if (!card.require(real_of(a_type) && card_supports(*real_of(a_type)) && b_type == a_type &&
                          (c_type == a_type || c_type == CUDA_R_32F),
                      "cublasGemmEx has no such combination of types on this card") ||
        !card.require((compute == CUBLAS_COMPUTE_32F || pedantic || tf32) &&
                          (c_type == CUDA_R_32F || state->sums_in_fp32),
                      "a product is not summed in fp32")) {
        return CUBLAS_STATUS_NOT_SUPPORTED;
    }
    if (pedantic && a_type != CUDA_R_32F) {
        idle_tensor_cores();
    }
    const Real input = tf32 ? tensor_core_f32() : *real_of(a_type);
    const auto stored = [](const void *data, Real type, bool turned, size_t rows, size_t columns,
                           size_t leading) {
        return Matrix{data, type, turned ? columns : rows, turned ? rows : columns, leading};
    };
    const Product product{stored(a, input, op_a != CUBLAS_OP_N, m, k, lda),
                          stored(b, input, op_b != CUBLAS_OP_N, k, n, ldb),
                          stored(c, *real_of(c_type), false, m, n, ldc),
                          op_a != CUBLAS_OP_N,
                          op_b != CUBLAS_OP_N,
                          *static_cast<const float *>(alpha),
                          *static_cast<const float *>(beta),
                          state->workspace};
    if (!is_sound(product)) {
        return CUBLAS_STATUS_INVALID_VALUE;
    }
    if (card.sticky_error != cudaSuccess || !card.load(Module::cublas)) {
        return CUBLAS_STATUS_EXECUTION_FAILED;
    }
    card.launch(*stream, product);
    return CUBLAS_STATUS_SUCCESS;
}

} // namespace stand_in
} // namespace

void fill_cublas(sfit_cuda_api *api) {
    SFIT_CUBLAS_FUNCTIONS(SFIT_STAND_IN)
    SFIT_STAND_IN(cublasGemmEx)
}

} // namespace emulator
