/* Which pass the CPU leaves to oneDNN. Reports ask too, so this needs none of oneDNN's headers. */
#ifndef SFIT_DEVICE_CPU_ONEDNN_RULE_H
#define SFIT_DEVICE_CPU_ONEDNN_RULE_H

#include "kernels/op.h"

#define SFIT_THIN_CHANNELS 8 /* fewer would leave most of a vector idle */

/* Of a convolution's input gradient, which is a transposed one's forward pass, and `channels` in
 * its result. With a stride and no gaps, our own product fills its vectors with the phases. */
static inline bool sfit_onednn_takes_gradient(int32_t channels, bool grouped, const sfit_window *w,
                                              const int32_t *gaps) {
    const bool strided = w->stride[0] > 1 || w->stride[1] > 1;
    const bool dilated = gaps[0] > 0 || gaps[1] > 0;
    const bool one_tap = w->size[0] == 1 && w->size[1] == 1;
    return channels < SFIT_THIN_CHANNELS && !grouped && !one_tap && (dilated || !strided);
}

#endif
