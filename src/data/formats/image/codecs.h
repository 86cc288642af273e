/* Each codec begins the canvas and adds rows until the image or the file ends. If it fails with
 * SFIT_INVALID after adding some, the caller keeps them. */
#ifndef SFIT_DATA_FORMATS_IMAGE_CODECS_H
#define SFIT_DATA_FORMATS_IMAGE_CODECS_H

#include "data/stream.h"
#include "data/transforms/canvas.h"

typedef sfit_status sfit_codec(sfit_stream *stream, sfit_canvas *canvas, sfit_error *error);

sfit_codec sfit_decode_bmp, sfit_decode_gif, sfit_decode_jpeg, sfit_decode_png;

#endif
