/* oneDNN's C API where versions 2 and 3 differ, and its statuses as ours. */
#ifndef SFIT_DEVICE_CPU_ONEDNN_H
#define SFIT_DEVICE_CPU_ONEDNN_H

#include "base/error.h"
#include "kernels/op.h"

#include <oneapi/dnnl/dnnl.h>

#if DNNL_VERSION_MAJOR >= 3
typedef dnnl_memory_desc_t sfit_dnnl_layout;
typedef const_dnnl_memory_desc_t sfit_dnnl_layout_view;
#else
typedef dnnl_memory_desc_t *sfit_dnnl_layout;
typedef const dnnl_memory_desc_t *sfit_dnnl_layout_view;
#endif

#define DNNL_TRY(call)                                                                             \
    do {                                                                                           \
        const dnnl_status_t dnnl_try_status = (call);                                              \
        if (dnnl_try_status != dnnl_success) {                                                     \
            return dnnl_try_status;                                                                \
        }                                                                                          \
    } while (0)

/* Of fp32. Destroy it even if creating it failed. */
dnnl_status_t sfit_dnnl_layout_create(sfit_dnnl_layout *layout, int rank, const dnnl_dims_t dims,
                                      dnnl_format_tag_t tag);
void sfit_dnnl_layout_destroy(sfit_dnnl_layout layout);

typedef struct sfit_dnnl_conv {
    sfit_dnnl_layout x, y, weight;
    dnnl_dims_t stride, gaps, padding;
} sfit_dnnl_conv;

/* Its input's gradient. */
dnnl_status_t sfit_dnnl_conv_describe(dnnl_primitive_desc_t *description, dnnl_engine_t engine,
                                      const sfit_dnnl_conv *conv, const_dnnl_primitive_attr_t attr);

/* oneDNN takes its threads from the calling thread's OpenMP settings, so those are set to one
 * around every call into it, and then put back. */
int sfit_dnnl_enter(void);
void sfit_dnnl_leave(int callers_threads);

sfit_status sfit_dnnl_check(dnnl_status_t status, const char *doing, sfit_error *error);

#endif
