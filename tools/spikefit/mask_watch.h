/* Masks that were misread train without any error, so the first of them are looked at. */
#ifndef SFIT_TOOL_MASK_WATCH_H
#define SFIT_TOOL_MASK_WATCH_H

#include "session.h"

/* Start from {0}. */
typedef struct sfit_mask_watch {
    int64_t samples;
    int32_t only_class; /* with `has_class` */
    bool has_class, is_over;
} sfit_mask_watch;

/* All ranks call it with each batch. Warns once if the masks do not even have two classes. */
sfit_status sfit_mask_watch_see(sfit_mask_watch *watch, sfit_session *session,
                                const sfit_batch *batch, int64_t all_samples, sfit_error *error);

/* In one mask. */
int64_t sfit_mask_pixels(const sfit_session *session);

#endif
