/* Buffered reading of a range of a file. An I/O error looks to a decoder like the end of the file
 * and is kept here, so that it is never mistaken for damaged content. */
#ifndef SFIT_DATA_FILE_READER_H
#define SFIT_DATA_FILE_READER_H

#include "data/file.h"

typedef struct sfit_file_reader {
    const sfit_file *file;
    uint64_t position, end; /* set `position` to seek */
    uint64_t buffer_start;
    size_t buffered;
    sfit_status status;
    sfit_error error;
    uint8_t buffer[16 * 1024];
} sfit_file_reader;

void sfit_file_reader_begin(sfit_file_reader *reader, const sfit_file *file, uint64_t start,
                            uint64_t end);

/* Lends up to `most` bytes until the next call, and returns how many: 0 at the end. */
size_t sfit_file_reader_next(sfit_file_reader *reader, size_t most, const uint8_t **bytes);

/* Returns less than `count` only at the end. */
size_t sfit_file_reader_read(sfit_file_reader *reader, void *bytes, size_t count);

#endif
