/* Reading an image, whose format is told by its content, as one sample. */
#ifndef SFIT_DATA_FORMATS_IMAGE_IMAGE_H
#define SFIT_DATA_FORMATS_IMAGE_IMAGE_H

#include "data/file.h"
#include "data/transforms/canvas.h"

/* The size of workspace that everyday images need, and the size that the widest need. */
uint64_t sfit_image_usual_workspace(const sfit_image_target *target);
uint64_t sfit_image_largest_workspace(const sfit_image_target *target);

typedef enum sfit_image_support {
    SFIT_NOT_AN_IMAGE,
    SFIT_IMAGE_UNREADABLE, /* but of a known format */
    SFIT_IMAGE_READ,
    SFIT_IMAGE_READ_AFTER_0_1_0
} sfit_image_support;

sfit_image_support sfit_image_support_of(const char *path);

static inline bool sfit_is_image(const char *path) {
    return sfit_image_support_of(path) != SFIT_NOT_AN_IMAGE;
}

/* What decoding it takes of the canvas's pool: 0 for most formats, and if it cannot be read. */
sfit_status sfit_image_measure(const sfit_file *file, sfit_image_support *support, uint64_t *bytes,
                               sfit_error *error);

/* The canvas needs its target, workspace, pool and values. SFIT_INVALID means undecodable content,
 * with the reason alone as the message; SFIT_NO_MEMORY that the workspace is too small. */
sfit_status sfit_image_read(const sfit_file *file, sfit_image_support newest, sfit_canvas *canvas,
                            sfit_error *error);

/* The same for bare grey pixels at `offset`. */
sfit_status sfit_image_read_grey(const sfit_file *file, uint64_t offset, uint32_t width,
                                 uint32_t height, sfit_canvas *canvas, sfit_error *error);

#endif
