/* Each codec begins the canvas and adds rows until the image or the file ends. If it fails with
 * SFIT_INVALID after adding some, the caller keeps them. */
#ifndef SFIT_DATA_FORMATS_IMAGE_CODECS_H
#define SFIT_DATA_FORMATS_IMAGE_CODECS_H

#include "data/file_reader.h"
#include "data/transforms/canvas.h"

typedef sfit_status sfit_codec(sfit_file_reader *reader, sfit_canvas *canvas, sfit_error *error);

sfit_codec sfit_decode_bmp, sfit_decode_gif, sfit_decode_jpeg, sfit_decode_netpbm, sfit_decode_png;
sfit_codec sfit_decode_tiff, sfit_decode_webp;

/* For a codec that uses the heap: the most that it takes for this file. */
typedef sfit_status sfit_codec_measure(sfit_file_reader *reader, uint64_t *bytes,
                                       sfit_error *error);

sfit_codec_measure sfit_measure_tiff, sfit_measure_webp;

#endif
