/* For tools/count-instructions: gives one layer to the real launchers, and stands in for the CUDA
 * runtime to pass on which kernels they launch, and with what. No operand is ever touched. */
#include "kernels/op.h"

#include <stdlib.h>

/* As count.py has them. */
typedef struct layer {
    int32_t samples, steps, side, channels;
    int32_t is_bf16, has_norm, per_step, pools, surrogate, resets_hard, emits_bits;
} layer;

typedef void launch_watcher(const char *kernel, uint32_t blocks, uint32_t threads,
                            const void *arguments);

int sfit_cuda_cell(const sfit_op *op, void *stream);
int sfit_cuda_cell_sums(const sfit_op *op, void *stream);
int sfit_cuda_cell_backward(const sfit_op *op, void *stream);
int launch_layer(const layer *l, int pass, launch_watcher *watch);

enum {
    MOST_KERNELS = 256,
    OPERAND_BITS = 40 /* operand n has the addresses from n << 40 on, and z is the first */
};

static struct {
    const void *function;
    const char *name;
} kernels[MOST_KERNELS];
static int kernel_count;
static launch_watcher *watcher;

static sfit_tensor operand(uintptr_t number, sfit_storage storage, const layer *l, int32_t side) {
    void *data = (void *)(number << OPERAND_BITS); // NOLINT(performance-no-int-to-ptr)
    return (sfit_tensor){data, storage, 1.0F, l->samples, l->steps, side, side, l->channels};
}

/* SpikingJelly's LIFNode. */
static sfit_neuron neuron_of(const layer *l) {
    return (sfit_neuron){.gain = 0.5F,
                         .decay = 0.5F,
                         .threshold = 1.0F,
                         .fire_at = 1.0F,
                         .subtract = l->resets_hard ? 0.0F : 0.5F,
                         .hard_reset = l->resets_hard ? 1.0F : 0.0F,
                         .reset_gradient = 1.0F,
                         .alpha = 2.0F,
                         .surrogate = (sfit_surrogate)l->surrogate};
}

/* The pass is 0 for CELL, 1 for CELL_SUMS and 2 for CELL_BACKWARD. */
int launch_layer(const layer *l, int pass, launch_watcher *watch) {
    const sfit_storage real = l->is_bf16 ? SFIT_BF16 : SFIT_F16;
    const int32_t size = l->pools ? 2 : 1;
    sfit_op op = {.kind = (sfit_op_kind)(SFIT_OP_CELL + pass),
                  .at = {.batch = l->samples, .timesteps = l->steps},
                  .scratch = operand(4, SFIT_F32, l, 1)};
    op.cell = (sfit_cell_args){
        .z = operand(1, real, l, l->side),
        .y = operand(2, pass == 0 && l->emits_bits ? SFIT_BITS : real, l, l->side / size),
        .has_norm = l->has_norm,
        .per_step = l->per_step,
        .has_neuron = true,
        .neuron = neuron_of(l),
        .pooling = l->pools ? SFIT_POOL_MAX : SFIT_POOL_NONE,
        .pool_size = {size, size}};
    sfit_cell_args *cell = &op.cell;
    if (l->has_norm) {
        cell->statistics = cell->sums = cell->gamma = cell->beta = operand(5, SFIT_F32, l, 1);
    }
    if (pass == 0) {
        cell->fired = operand(6, SFIT_F32, l, 1);
    } else if (pass == 2) {
        cell->dz = operand(3, real, l, l->side);
    }
    watcher = watch;
    if (pass == 0) {
        return sfit_cuda_cell(&op, NULL);
    }
    return pass == 1 ? sfit_cuda_cell_sums(&op, NULL) : sfit_cuda_cell_backward(&op, NULL);
}

/* ---- What nvcc's code calls. The loader binds the rest lazily, so never. ------------------- */

typedef struct extent {
    uint32_t x, y, z;
} extent;

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's
void *__cudaRegisterFatBinary(void *binary);
void __cudaRegisterFatBinaryEnd(void *handle);
void __cudaUnregisterFatBinary(void *handle);
void __cudaRegisterFunction(void *handle, const void *function, const char *name);
int cudaLaunchKernel(const void *function, extent grid, extent block, void **arguments);

void *__cudaRegisterFatBinary(void *binary) {
    return binary;
}

void __cudaRegisterFatBinaryEnd(void *handle) {
    (void)handle;
}

void __cudaUnregisterFatBinary(void *handle) {
    (void)handle;
}

void __cudaRegisterFunction(void *handle, const void *function, const char *name) {
    (void)handle;
    if (kernel_count == MOST_KERNELS) {
        abort();
    }
    kernels[kernel_count].function = function;
    kernels[kernel_count++].name = name;
}
// NOLINTEND(bugprone-reserved-identifier)

int cudaLaunchKernel(const void *function, extent grid, extent block, void **arguments) {
    for (int i = 0; i < kernel_count; i++) {
        if (kernels[i].function == function) {
            watcher(kernels[i].name, grid.x, block.x, arguments[0]);
            return 0;
        }
    }
    return 1;
}
