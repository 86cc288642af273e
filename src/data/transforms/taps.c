#include "data/transforms/taps.h"

#include <math.h>

#include "kernels/tensor.h"

/* torchvision's CenterCrop rounds a half to the even neighbour. */
int64_t sfit_crop_start(int64_t resized, int64_t kept) {
    const int64_t spare = resized - kept;
    return spare / 2 + (spare % 4 == 3);
}

/* A triangle filter, widened by the scale when shrinking and cut off at the span's edges. */
static void fill_taps(sfit_resize_taps *taps, double centre, double support, int32_t size) {
    taps->first = (int32_t)sfit_max((int64_t)floor(centre - support - 0.5) + 1, 0);
    taps->count = (int32_t)sfit_min((int64_t)ceil(centre + support - 0.5), size) - taps->first;
    double total = 0;
    for (int32_t i = 0; i < taps->count; i++) {
        taps->weights[i] = (float)(1 - fabs(taps->first + i + 0.5 - centre) / support);
        total += taps->weights[i];
    }
    for (int32_t i = 0; i < taps->count; i++) {
        taps->weights[i] = (float)(taps->weights[i] / total);
    }
}

sfit_resize_taps *sfit_taps_make(sfit_workspace *workspace, sfit_pixel_span span, int64_t resized,
                                 int32_t kept) {
    const double scale = (double)span.size / (double)resized;
    const double support = fmax(scale, 1);
    const size_t most = (size_t)ceil(2 * support) + 1;
    sfit_resize_taps *taps = sfit_workspace_take(workspace, (size_t)kept, sizeof *taps);
    float *weights = sfit_workspace_take(workspace, (size_t)kept * most, sizeof *weights);
    if (!taps || !weights) {
        return NULL;
    }
    const int64_t start = sfit_crop_start(resized, kept);
    for (int32_t i = 0; i < kept; i++) {
        taps[i].weights = weights + (size_t)i * most;
        fill_taps(&taps[i], ((double)(start + i) + 0.5) * scale, support, span.size);
        taps[i].first += span.first;
    }
    return taps;
}
