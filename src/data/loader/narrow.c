#include "data/loader/narrow.h"

#include "base/error.h"

#include <math.h>
#include <string.h>

/* A file of floats may hold 3 / 255 rounded otherwise than 3 times a scale of 1 / 255 is. */
#define ROUNDING 1e-6F

static uint64_t frame_bytes(const sfit_sample_spec *spec) {
    const int64_t elements = sfit_frame_elements(spec->input);
    return (uint64_t)(spec->storage == SFIT_BITS ? sfit_ceil_div(elements, 32) * 4 : elements);
}

uint64_t sfit_input_bytes(const sfit_sample_spec *spec) {
    return spec->storage == SFIT_F32 ? sfit_mul(spec->elements, sizeof(float))
                                     : sfit_mul(frame_bytes(spec), (uint64_t)spec->timesteps);
}

static sfit_status refuse(const sfit_sample_spec *spec, float value, sfit_error *error) {
    const bool bits = spec->storage == SFIT_BITS;
    return SFIT_FAIL(error, SFIT_INVALID,
                     "the input has a value of %g, but its \"dtype\" of \"%s\" holds only %s times "
                     "the \"scale\" of %g%s; use --set input.dtype=float32",
                     (double)value, sfit_input_dtype(spec->storage),
                     bits ? "0 or 1" : "a whole number from 0 to 255", (double)spec->scale,
                     spec->resize == SFIT_RESAMPLE_NEVER ? "" : ", also after \"resize\"");
}

sfit_status sfit_narrow(const sfit_sample_spec *spec, const float *values, uint8_t *row,
                        sfit_error *error) {
    const int64_t elements = sfit_frame_elements(spec->input);
    const float most = spec->storage == SFIT_BITS ? 1 : UINT8_MAX;
    memset(row, 0, sfit_input_bytes(spec));
    for (int64_t step = 0; step < spec->timesteps; step++, row += frame_bytes(spec)) {
        for (int64_t at = 0; at < elements; at++, values++) {
            if (*values == 0) { /* as most events' counts are */
                continue;
            }
            const float count = rintf(*values / spec->scale);
            if (!(count <= most && fabsf(count * spec->scale - *values) <= ROUNDING * *values)) {
                return refuse(spec, *values, error);
            }
            if (spec->storage == SFIT_BITS) {
                ((uint32_t *)row)[at / 32] |= 1U << (unsigned)(at % 32);
            } else {
                row[at] = (uint8_t)count;
            }
        }
    }
    return SFIT_OK;
}
