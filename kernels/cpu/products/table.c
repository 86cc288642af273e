#include "kernels/cpu/products/masks.h"

const sfit_product_kernels VARIANT(products) = {
    .run =
        {
            [SFIT_BY_SPIKES] = {VARIANT(spikes_forward), NULL, VARIANT(spikes_weight_gradient)},
            [SFIT_BY_LISTS] = {VARIANT(lists_forward), NULL, VARIANT(lists_weight_gradient)},
            [SFIT_BY_LANES] = {VARIANT(groups), VARIANT(groups), VARIANT(groups_weight_gradient)},
            [SFIT_BY_WINOGRAD] = {VARIANT(winograd), VARIANT(winograd),
                                  VARIANT(winograd_weight_gradient)},
            [SFIT_BY_PATCHES] = {VARIANT(patches), VARIANT(patches),
                                 VARIANT(patches_weight_gradient)},
        },
    .transform_filters = VARIANT(transform_filters),
    .pack_resident = VARIANT(pack_resident),
    .resident = VARIANT(resident),
    .count_set_bits = VARIANT(count_set_bits),
    .lanes = LANES,
};
