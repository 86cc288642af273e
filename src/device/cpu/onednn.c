#include "device/cpu/onednn.h"

#include <omp.h>
#include <oneapi/dnnl/dnnl_debug.h>
#include <stdlib.h>

#if DNNL_VERSION_MAJOR >= 3

dnnl_status_t sfit_dnnl_layout_create(sfit_dnnl_layout *layout, int rank, const dnnl_dims_t dims,
                                      dnnl_format_tag_t tag) {
    *layout = NULL;
    return dnnl_memory_desc_create_with_tag(layout, rank, dims, dnnl_f32, tag);
}

void sfit_dnnl_layout_destroy(sfit_dnnl_layout layout) {
    dnnl_memory_desc_destroy(layout);
}

dnnl_status_t sfit_dnnl_conv_describe(dnnl_primitive_desc_t *description, dnnl_engine_t engine,
                                      const sfit_dnnl_conv *c, const_dnnl_primitive_attr_t attr) {
    return dnnl_convolution_backward_data_primitive_desc_create(
        description, engine, dnnl_convolution_direct, c->x, c->weight, c->y, c->stride, c->gaps,
        c->padding, c->padding, NULL, attr);
}

#else

dnnl_status_t sfit_dnnl_layout_create(sfit_dnnl_layout *layout, int rank, const dnnl_dims_t dims,
                                      dnnl_format_tag_t tag) {
    *layout = malloc(sizeof **layout);
    return *layout ? dnnl_memory_desc_init_by_tag(*layout, rank, dims, dnnl_f32, tag)
                   : dnnl_out_of_memory;
}

void sfit_dnnl_layout_destroy(sfit_dnnl_layout layout) {
    free(layout);
}

dnnl_status_t sfit_dnnl_conv_describe(dnnl_primitive_desc_t *description, dnnl_engine_t engine,
                                      const sfit_dnnl_conv *conv,
                                      const_dnnl_primitive_attr_t attr) {
    dnnl_convolution_desc_t operation;
    const dnnl_status_t status = dnnl_dilated_convolution_backward_data_desc_init(
        &operation, dnnl_convolution_direct, conv->x, conv->weight, conv->y, conv->stride,
        conv->gaps, conv->padding, conv->padding);
    return status != dnnl_success
               ? status
               : dnnl_primitive_desc_create(description, &operation, attr, engine, NULL);
}

#endif

int sfit_dnnl_enter(void) {
    const int callers_threads = omp_get_max_threads();
    omp_set_num_threads(1);
    return callers_threads;
}

void sfit_dnnl_leave(int callers_threads) {
    omp_set_num_threads(callers_threads);
}

sfit_status sfit_dnnl_check(dnnl_status_t status, const char *doing, sfit_error *error) {
    if (status == dnnl_success) {
        return SFIT_OK;
    }
    sfit_error_set(error, "oneDNN could not %s: %s", doing, dnnl_status2str(status));
    if (status == dnnl_out_of_memory) {
        return SFIT_NO_MEMORY;
    }
    return status == dnnl_unimplemented ? SFIT_UNSUPPORTED : SFIT_DEVICE;
}
