/* Telling data sets apart without reading them whole. Checkpoints hold fingerprints, so a later
 * release must compute the same ones. */
#include "base/error.h"
#include "data/sets/dataset.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define PROBES 15
#define PROBE_BYTES 65536
#define DIGITS 8

_Static_assert(sizeof(sfit_fingerprint) > DIGITS * (1 + PROBES), "room for every checksum");

/* Of the start of a sample's own file; 0 for a row of an array, and for what cannot be read. */
static uint32_t probe(const sfit_dataset *dataset, int64_t index) {
    sfit_path path;
    sfit_file file;
    uint32_t crc = 0;
    if (sfit_dataset_locate(dataset, index, &path) < 0 &&
        sfit_file_open(path.text, &file, NULL) == SFIT_OK) {
        (void)sfit_file_crc(&file, 0, file.size < PROBE_BYTES ? file.size : PROBE_BYTES, &crc,
                            NULL);
        sfit_file_close(&file);
    }
    return crc;
}

/* Each sample's index before the split. */
static void digest_part(const sfit_dataset *dataset, bool is_held, uint32_t *crc) {
    for (uint32_t origin = 0; origin < sfit_dataset_size(dataset); origin++) {
        if (sfit_is_selected(&dataset->selection, origin) == is_held) {
            sfit_crc_add(crc, &origin, sizeof origin);
        }
    }
}

static sfit_status digest(const sfit_dataset *dataset, uint32_t *crc, sfit_error *error) {
    *crc = 0;
    for (const sfit_source *source = dataset->sources; source < dataset->sources + SFIT_SOURCES;
         source++) {
        sfit_crc_add(crc, &source->samples, sizeof source->samples);
        sfit_names_crc(&source->class_names, crc);
        SFIT_TRY(source->samples > 0 ? source->kind->digest(source, crc, error) : SFIT_OK);
    }
    if (dataset->selection.words) {
        sfit_crc_add(crc, &dataset->train_samples, sizeof dataset->train_samples);
        digest_part(dataset, false, crc);
        digest_part(dataset, true, crc);
    }
    return SFIT_OK;
}

sfit_status sfit_dataset_fingerprint(const sfit_dataset *dataset, sfit_fingerprint *fingerprint,
                                     sfit_error *error) {
    uint32_t crc = 0;
    sfit_status status = SFIT_OK;
    int attempts = 0;
    do {
        status = digest(dataset, &crc, error);
    } while (sfit_retry(status, &attempts));
    SFIT_TRY(status);
    *fingerprint = (sfit_fingerprint){""};
    snprintf(fingerprint->text, DIGITS + 1, "%08" PRIx32, crc);
    for (int64_t at = 0; at < PROBES; at++) {
        snprintf(fingerprint->text + DIGITS * (1 + at), DIGITS + 1, "%08" PRIx32,
                 probe(dataset, sfit_dataset_size(dataset) * at / PROBES));
    }
    return SFIT_OK;
}

/* One copy of a folder may have a few broken files that the other has whole. */
bool sfit_fingerprints_match(const sfit_fingerprint *a, const sfit_fingerprint *b) {
    int alike = 0;
    for (size_t at = 1; at <= PROBES; at++) {
        alike += memcmp(a->text + DIGITS * at, b->text + DIGITS * at, DIGITS) == 0;
    }
    return memcmp(a->text, b->text, DIGITS) == 0 && 2 * alike > PROBES;
}
