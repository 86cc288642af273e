#include "data/file_reader.h"

#include <string.h>

void sfit_file_reader_begin(sfit_file_reader *reader, const sfit_file *file, uint64_t start,
                            uint64_t end) {
    reader->file = file;
    reader->position = start;
    reader->end = end;
    reader->buffer_start = start;
    reader->buffered = 0;
    reader->status = SFIT_OK;
}

static void refill(sfit_file_reader *reader) {
    const uint64_t left = reader->end - reader->position;
    reader->buffer_start = reader->position;
    reader->buffered = left < sizeof reader->buffer ? left : sizeof reader->buffer;
    reader->status = sfit_file_read(reader->file, reader->position, reader->buffer,
                                    reader->buffered, &reader->error);
}

size_t sfit_file_reader_next(sfit_file_reader *reader, size_t most, const uint8_t **bytes) {
    if (reader->status != SFIT_OK || reader->position >= reader->end) {
        return 0;
    }
    if (reader->position < reader->buffer_start ||
        reader->position >= reader->buffer_start + reader->buffered) {
        refill(reader);
    }
    if (reader->status != SFIT_OK) {
        return 0;
    }
    const size_t offset = reader->position - reader->buffer_start;
    const size_t count = reader->buffered - offset < most ? reader->buffered - offset : most;
    *bytes = reader->buffer + offset;
    reader->position += count;
    return count;
}

size_t sfit_file_reader_read(sfit_file_reader *reader, void *bytes, size_t count) {
    size_t done = 0;
    while (done < count) {
        const uint8_t *piece = NULL;
        const size_t length = sfit_file_reader_next(reader, count - done, &piece);
        if (length == 0) {
            break;
        }
        memcpy((uint8_t *)bytes + done, piece, length);
        done += length;
    }
    return done;
}
