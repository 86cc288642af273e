/* A sequence's values as the bytes or bits that its model holds them in. */
#ifndef SFIT_DATA_LOADER_NARROW_H
#define SFIT_DATA_LOADER_NARROW_H

#include "data/sources/spec.h"

/* Of one sample in a batch, whether it is narrow or not. */
uint64_t sfit_input_bytes(const sfit_sample_spec *spec);

/* Fills a row with all of a sample's steps. SFIT_INVALID if a value would not come back as it is.
 */
sfit_status sfit_narrow(const sfit_sample_spec *spec, const float *values, uint8_t *row,
                        sfit_error *error);

#endif
