#include "data/formats/image/codecs.h"

#include "base/error.h"
#include "data/formats/image/jpeg_memory.h"

#define MAX_SCANS 256 /* encoders write about ten; each costs a pass over the image */

typedef struct decoder {
    struct jpeg_decompress_struct jpeg; /* first, so that a callback can find the rest */
    struct jpeg_error_mgr errors;
    struct jpeg_source_mgr source;
    sfit_jpeg_context context;
    sfit_file_reader *reader;
    sfit_canvas *canvas;
    int whole_scans;
} decoder;

static void fail(j_common_ptr jpeg) {
    sfit_jpeg_context *context = jpeg->client_data;
    char message[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, message);
    sfit_jpeg_check(context, SFIT_FAIL(context->error, SFIT_INVALID, "%s", message));
}

static void ignore_warning(j_common_ptr jpeg, int level) {
    (void)jpeg, (void)level;
}

static void do_nothing(j_decompress_ptr jpeg) {
    (void)jpeg;
}

/* A file that is cut short is given an end marker, and the rest of its image is then grey. */
static boolean fill_buffer(j_decompress_ptr jpeg) {
    static const JOCTET end_marker[] = {0xFF, JPEG_EOI};
    struct jpeg_source_mgr *source = jpeg->src;
    source->bytes_in_buffer =
        sfit_file_reader_next(((decoder *)jpeg)->reader, SIZE_MAX, &source->next_input_byte);
    if (source->bytes_in_buffer == 0) {
        source->next_input_byte = end_marker;
        source->bytes_in_buffer = sizeof end_marker;
    }
    return TRUE;
}

static void skip_bytes(j_decompress_ptr jpeg, long count) {
    struct jpeg_source_mgr *source = jpeg->src;
    const size_t wanted = count > 0 ? (size_t)count : 0;
    const size_t buffered = wanted < source->bytes_in_buffer ? wanted : source->bytes_in_buffer;
    source->next_input_byte += buffered;
    source->bytes_in_buffer -= buffered;
    ((decoder *)jpeg)->reader->position += wanted - buffered;
}

/* The inks are stored inverted, as Adobe's programs write them. */
static void cmyk_to_rgb(uint8_t *row, size_t width) {
    for (size_t x = 0; x < width; x++) {
        const unsigned black = row[4 * x + 3];
        for (size_t c = 0; c < 3; c++) {
            row[3 * x + c] = (uint8_t)((row[4 * x + c] * black + 127) / 255);
        }
    }
}

static void read_scans(decoder *self, int most_scans) {
    int event = JPEG_REACHED_SOS;
    while (self->whole_scans < most_scans && event != JPEG_REACHED_EOI) {
        event = jpeg_consume_input(&self->jpeg);
        self->whole_scans += event == JPEG_SCAN_COMPLETED;
    }
    jpeg_start_output(&self->jpeg, self->jpeg.input_scan_number);
}

static sfit_status read_image(decoder *self, int most_scans) {
    j_decompress_ptr jpeg = &self->jpeg;
    sfit_canvas *canvas = self->canvas;
    jpeg_read_header(jpeg, TRUE);
    if (jpeg->data_precision != 8 || jpeg->out_color_space == JCS_UNKNOWN) {
        return SFIT_FAIL(self->context.error, SFIT_INVALID, "it has %d channels of %d bits",
                         jpeg->num_components, jpeg->data_precision);
    }
    SFIT_TRY(sfit_canvas_begin(canvas, jpeg->image_width, jpeg->image_height, self->context.error));
    jpeg->do_block_smoothing = FALSE;
    jpeg->buffered_image = jpeg_has_multiple_scans(jpeg);
    jpeg_start_decompress(jpeg);
    if (jpeg->buffered_image) {
        read_scans(self, most_scans);
    }
    for (int32_t y = 0; y < canvas->height && jpeg_read_scanlines(jpeg, &canvas->row, 1); y++) {
        if (jpeg->output_components == 4) {
            cmyk_to_rgb(canvas->row, jpeg->output_width);
        }
        sfit_canvas_add_row(canvas, y, jpeg->output_components == 1 ? 1 : 3);
    }
    return SFIT_OK;
}

static sfit_status read_guarded(decoder *self, int most_scans) {
    if (setjmp(self->context.escape)) {
        return self->context.status;
    }
    jpeg_create_decompress(&self->jpeg);
    sfit_jpeg_use_workspace(&self->jpeg);
    self->jpeg.src = &self->source;
    return read_image(self, most_scans);
}

/* Reads at most `*scans` scans, and sets it to the number that were whole. */
static sfit_status decode(sfit_file_reader *reader, sfit_canvas *canvas, int *scans,
                          sfit_error *error) {
    decoder self = {
        .source = {.init_source = do_nothing,
                   .fill_input_buffer = fill_buffer,
                   .skip_input_data = skip_bytes,
                   .resync_to_restart = jpeg_resync_to_restart,
                   .term_source = do_nothing},
        .context = {.error = error, .workspace = canvas->workspace, .scratch = SFIT_NO_FILE},
        .reader = reader,
        .canvas = canvas,
    };
    self.jpeg.client_data = &self.context;
    self.jpeg.err = jpeg_std_error(&self.errors);
    self.errors.error_exit = fail;
    self.errors.emit_message = ignore_warning;
    const sfit_status status = read_guarded(&self, *scans);
    *scans = self.whole_scans;
    jpeg_destroy_decompress(&self.jpeg);
    sfit_file_close(&self.context.scratch);
    return status;
}

sfit_status sfit_decode_jpeg(sfit_file_reader *reader, sfit_canvas *canvas, sfit_error *error) {
    int scans = MAX_SCANS;
    const sfit_status status = decode(reader, canvas, &scans, error);
    if (status != SFIT_INVALID || scans == 0) {
        return status;
    }
    /* libjpeg cannot go on after an error, so start again and stop before the damage. */
    reader->position = 0;
    sfit_workspace_clear(canvas->workspace);
    return decode(reader, canvas, &scans, error);
}
