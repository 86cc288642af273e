/* How a stored array's axes give the model's input. Axes of size 1 may be added or left out, the
 * channels may come last, and a model may take frames of any size. */
#ifndef SFIT_DATA_SOURCES_ARRANGEMENT_H
#define SFIT_DATA_SOURCES_ARRANGEMENT_H

#include "data/sources/spec.h"
#include "data/transforms/placer.h"

typedef struct sfit_arrangement {
    sfit_extent extent;
    int32_t height, width; /* of a stored frame */
    bool is_channels_last;
} sfit_arrangement;

/* Whether the shape gives inputs, with or without an axis of samples in front. */
bool sfit_arrange(const sfit_sample_spec *spec, const sfit_stored_shape *shape, bool has_rows,
                  sfit_arrangement *found);
/* For a shape that does not: SFIT_INVALID, with the shape that is needed and the likely remedy. */
sfit_status sfit_refuse_shape(const sfit_sample_spec *spec, const sfit_stored_shape *shape,
                              bool has_rows, const char *path, const char *name, sfit_error *error);

bool sfit_is_resized(const sfit_sample_spec *spec, const sfit_arrangement *stored);
/* Whether a sample's values lie just as the model wants them. */
bool sfit_is_plain(const sfit_sample_spec *spec, const sfit_arrangement *stored);

/* Of the first `length` steps of one row, as they are stored; `length` is 1 unless the input is a
 * sequence. */
sfit_stretch sfit_stored_stretch(const sfit_sample_spec *spec, const sfit_arrangement *stored,
                                 int64_t row, int64_t length);
/* For that stretch. It has yet to be begun. */
sfit_placer sfit_placer_for(const sfit_sample_spec *spec, const sfit_arrangement *stored,
                            int64_t row, int64_t length, float *values);

#endif
