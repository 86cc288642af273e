/* Finding the folder of images, and that of their masks, for one part of a data set. */
#ifndef SFIT_DATA_SOURCES_MASK_FOLDERS_H
#define SFIT_DATA_SOURCES_MASK_FOLDERS_H

#include "data/sources/source.h"

typedef struct sfit_mask_folders {
    bool exist;
    sfit_path images, masks;
    char origin[96]; /* the two, without the place's own path */
} sfit_mask_folders;

/* Whether the place has such folders for any part. */
bool sfit_has_mask_folders(const sfit_place *place);
/* If the place does not hold both parts, it is `part` itself. */
sfit_status sfit_find_mask_folders(const sfit_place *place, sfit_part part,
                                   sfit_mask_folders *found, sfit_error *error);

#endif
