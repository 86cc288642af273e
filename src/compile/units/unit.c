#include "compile/units/unit.h"

const sfit_unit_type *sfit_unit_type_of(const sfit_layer *layer) {
    static const sfit_unit_type *const TYPES[SFIT_LAYER_KINDS] = {
        [SFIT_LAYER_CONV] = &sfit_fused_unit,
        [SFIT_LAYER_LINEAR] = &sfit_fused_unit,
        [SFIT_LAYER_NORM] = &sfit_fused_unit,
        [SFIT_LAYER_NEURON] = &sfit_fused_unit,
        [SFIT_LAYER_EQUATIONS] = &sfit_fused_unit,
        [SFIT_LAYER_TRANSPOSED] = &sfit_fused_unit,
        [SFIT_LAYER_POOL] = &sfit_pool_unit,
        [SFIT_LAYER_ADAPTIVE_POOL] = &sfit_pool_unit,
        [SFIT_LAYER_FRAME_NORM] = &sfit_frame_norm_unit,
        [SFIT_LAYER_MIX] = &sfit_mix_unit,
        [SFIT_LAYER_RESHAPE] = &sfit_reshape_unit,
        [SFIT_LAYER_DROPOUT] = &sfit_dropout_unit,
        [SFIT_LAYER_ADD] = &sfit_add_unit,
        [SFIT_LAYER_CONCAT] = &sfit_concat_unit,
        [SFIT_LAYER_PLACE] = &sfit_place_unit,
        [SFIT_LAYER_PERMUTE] = &sfit_permute_unit,
        [SFIT_LAYER_REDUCE] = &sfit_reduce_unit,
        [SFIT_LAYER_MATMUL] = &sfit_matmul_unit,
        [SFIT_LAYER_UPSAMPLE] = &sfit_upsample_unit,
        [SFIT_LAYER_ACTIVATION] = &sfit_activation_unit,
    };
    return TYPES[layer->kind];
}
