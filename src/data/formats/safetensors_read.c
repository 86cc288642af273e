/* The format: a 64-bit length, a JSON header of that length, then the tensors' bytes. */
#include "data/safetensors.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/error.h"
#include "base/hooks.h"
#include "data/file_reader.h"
#include "data/stored.h"

/* Parsing takes up to a few hundred bytes for each JSON value, however short. */
#define MAX_HEADER_VALUES 1000000
#define MAX_HEADER_CONTAINERS 200000 /* a tensor has three, and about ten values */
#define MAX_HEADER_DEPTH 8
#define VALUE_BYTES 160
#define LISTED_NAME_BYTES 112 /* of a class, on its way from weights to a data set */
#define LETTER_BYTES 4        /* Jansson holds a string twice, once in a buffer that doubles */
#define USUAL_HEADER_BYTES (UINT64_C(2) << 20U) /* once parsed: some 1,000 tensors */
#define METADATA_KEY "__metadata__"

typedef struct entry {
    sfit_stored_tensor tensor;
    uint64_t end;
} entry;

struct sfit_safetensors {
    const sfit_hooks *hooks;
    char *path;
    sfit_file file;
    json_t *header; /* owns the names and the metadata */
    uint64_t data_offset;
    entry *entries;
    size_t count;
    bool skips_metadata;
    uint64_t bytes; /* that parsing took */
};

/* What a header holds, found without parsing it. */
typedef struct outline {
    uint64_t values, containers;
    uint64_t commas_in_text; /* a list of classes is a string that will be parsed in turn */
    int64_t depth, deepest;
    bool in_string, is_escaped;
    char string[sizeof METADATA_KEY + 1]; /* the start of the latest */
    size_t string_length;
    uint64_t metadata_start, metadata_end, metadata_values; /* between its braces */
} outline;

static void outline_string(outline *self, char letter) {
    self->in_string = self->is_escaped || letter != '"';
    self->is_escaped = !self->is_escaped && letter == '\\';
    self->commas_in_text += letter == ',';
    if (self->in_string && self->string_length < sizeof self->string - 1) {
        self->string[self->string_length++] = letter;
    }
    self->string[self->string_length] = '\0';
}

static void outline_letter(outline *self, char letter, uint64_t position) {
    const bool opens = letter == '{' || letter == '[';
    const bool in_metadata = self->metadata_start > self->metadata_end;
    self->in_string = letter == '"';
    self->string_length = 0;
    self->values += opens || letter == ',';
    self->metadata_values += in_metadata && (opens || letter == ',');
    self->containers += opens;
    self->depth += opens - (letter == '}' || letter == ']');
    self->deepest = self->depth > self->deepest ? self->depth : self->deepest;
    if (opens && self->depth == 2 && !self->metadata_start &&
        strcmp(self->string, METADATA_KEY) == 0) {
        self->metadata_start = position + 1;
    } else if (in_metadata && self->depth == 1) {
        self->metadata_end = position;
    }
}

static sfit_status outline_header(sfit_file_reader *reader, outline *self, sfit_error *error) {
    *self = (outline){0};
    const uint8_t *text = NULL;
    for (size_t count = 0; (count = sfit_file_reader_next(reader, SIZE_MAX, &text)) > 0;) {
        for (size_t i = 0; i < count; i++) {
            if (self->in_string) {
                outline_string(self, (char)text[i]);
            } else {
                outline_letter(self, (char)text[i], reader->position - count + i);
            }
        }
    }
    if (reader->status != SFIT_OK) {
        return SFIT_FAIL(error, reader->status, "%s", reader->error.message);
    }
    if (self->values > MAX_HEADER_VALUES || self->containers > MAX_HEADER_CONTAINERS ||
        self->deepest > MAX_HEADER_DEPTH) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s has a header past the limits of %d values, %d lists and objects, "
                         "and %d levels; store fewer and larger tensors",
                         reader->file->path, MAX_HEADER_VALUES, MAX_HEADER_CONTAINERS,
                         MAX_HEADER_DEPTH);
    }
    return SFIT_OK;
}

typedef struct header_text {
    sfit_file_reader reader;
    uint64_t gap_start, gap_end; /* passed over */
} header_text;

static size_t next_text(void *buffer, size_t most, void *context) {
    header_text *self = context;
    sfit_file_reader *reader = &self->reader;
    if (reader->position == self->gap_start) {
        reader->position = self->gap_end;
    }
    const uint64_t left =
        reader->position < self->gap_start ? self->gap_start - reader->position : most;
    return sfit_file_reader_read(reader, buffer, left < most ? left : most);
}

static sfit_status parse_header(sfit_safetensors *self, sfit_error *error) {
    const uint64_t length = self->data_offset - sizeof length;
    header_text text = {0};
    outline about;
    sfit_file_reader_begin(&text.reader, &self->file, sizeof length, self->data_offset);
    SFIT_TRY(outline_header(&text.reader, &about, error));
    if (self->skips_metadata && about.metadata_start) {
        text.gap_start = about.metadata_start;
        text.gap_end = about.metadata_end ? about.metadata_end : self->data_offset;
        about.values -= about.metadata_values;
    }
    self->bytes =
        VALUE_BYTES * about.values + LETTER_BYTES * (length - (text.gap_end - text.gap_start));
    text.reader.position = sizeof length;
    json_error_t problem;
    self->header = json_load_callback(next_text, &text, JSON_REJECT_DUPLICATES, &problem);
    if (text.reader.status != SFIT_OK) {
        return SFIT_FAIL(error, text.reader.status, "%s", text.reader.error.message);
    }
    return self->header ? SFIT_OK
                        : SFIT_FAIL(error, SFIT_INVALID, "%s has a damaged header: %s", self->path,
                                    problem.text);
}

static const char *advice_for(const uint8_t *start) {
    const bool is_pickle = start[0] == 0x80 && start[1] >= 2 && start[1] <= 5;
    if (is_pickle || memcmp(start, "PK\3\4", 4) == 0) {
        return "; if torch.save wrote it, load it in Python and save its tensors with "
               "safetensors.torch.save_file";
    }
    return memcmp(start, "version ", 8) == 0 ? " but a Git LFS pointer; run `git lfs pull`" : "";
}

static sfit_status find_header(sfit_safetensors *self, sfit_error *error) {
    uint8_t start[sizeof(uint64_t) + 1] = {0};
    if (self->file.size >= sizeof start) {
        SFIT_TRY(sfit_file_read(&self->file, 0, start, sizeof start, error));
    }
    uint64_t length = 0;
    memcpy(&length, start, sizeof length);
    if (start[sizeof length] != '{' || length == 0 || length > UINT32_MAX) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s is not a safetensors file%s", self->path,
                         self->file.size ? advice_for(start) : ": it is empty");
    }
    if (length > SFIT_SAFETENSORS_MAX_HEADER_BYTES) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s has a header of %s, past the limit of %s; store less metadata",
                         self->path, sfit_size_format(length).text,
                         sfit_size_format(SFIT_SAFETENSORS_MAX_HEADER_BYTES).text);
    }
    self->data_offset = sizeof length + length;
    if (self->data_offset > self->file.size) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s is cut short inside its header; copy it again",
                         self->path);
    }
    return SFIT_OK;
}

uint64_t sfit_header_bytes(const char *path) {
    sfit_safetensors self = {.path = (char *)path};
    sfit_file_reader reader;
    outline about = {0};
    uint64_t bytes = 0;
    if (sfit_file_open(path, &self.file, NULL) == SFIT_OK && find_header(&self, NULL) == SFIT_OK) {
        sfit_file_reader_begin(&reader, &self.file, sizeof(uint64_t), self.data_offset);
        if (outline_header(&reader, &about, NULL) == SFIT_OK) {
            bytes = VALUE_BYTES * about.values + LISTED_NAME_BYTES * about.commas_in_text +
                    LETTER_BYTES * self.data_offset;
        }
    }
    sfit_file_close(&self.file);
    return bytes > USUAL_HEADER_BYTES ? bytes - USUAL_HEADER_BYTES : 0;
}

static bool read_counts(const json_t *array, size_t most, int64_t *counts) {
    if (!json_is_array(array) || json_array_size(array) > most) {
        return false;
    }
    for (size_t i = 0; i < json_array_size(array); i++) {
        const json_t *count = json_array_get(array, i);
        counts[i] = json_integer_value(count);
        if (!json_is_integer(count) || counts[i] < 0) {
            return false;
        }
    }
    return true;
}

/* Returns what is wrong with the description, or NULL. */
static const char *read_entry(const json_t *description, uint64_t data_offset, entry *result) {
    sfit_stored_tensor *tensor = &result->tensor;
    const char *dtype = json_string_value(json_object_get(description, "dtype"));
    const json_t *shape = json_object_get(description, "shape");
    int64_t span[2] = {0, -1};
    if (!dtype) {
        return "has no dtype";
    }
    if (!read_counts(shape, SFIT_STORED_MAX_RANK, tensor->shape.dims)) {
        return "has a malformed shape, or one of more than 8 axes";
    }
    if (!read_counts(json_object_get(description, "data_offsets"), 2, span) || span[1] < span[0]) {
        return "has malformed data_offsets";
    }
    tensor->dtype = sfit_dtype_named(dtype);
    tensor->shape.rank = (int32_t)json_array_size(shape);
    tensor->elements = sfit_stored_elements(&tensor->shape);
    tensor->offset = data_offset + (uint64_t)span[0];
    result->end = data_offset + (uint64_t)span[1];
    const uint64_t bytes = sfit_mul(tensor->elements, sfit_dtype_size(tensor->dtype));
    if (tensor->dtype != SFIT_DTYPE_OTHER && bytes != result->end - tensor->offset) {
        return "has a shape that does not match its size";
    }
    return NULL;
}

static int by_place(const void *left, const void *right) {
    const entry *a = left;
    const entry *b = right;
    if (a->tensor.offset != b->tensor.offset) {
        return a->tensor.offset < b->tensor.offset ? -1 : 1;
    }
    return (a->end > b->end) - (a->end < b->end);
}

static sfit_status read_entries(sfit_safetensors *self, sfit_error *error) {
    self->entries =
        sfit_allocate(self->hooks, json_object_size(self->header) + 1, sizeof *self->entries);
    if (!self->entries) {
        return SFIT_FAIL_MEMORY(error);
    }
    const char *name = NULL;
    json_t *description = NULL;
    json_object_foreach(self->header, name, description) {
        if (strcmp(name, METADATA_KEY) == 0) {
            continue;
        }
        entry *next = &self->entries[self->count++];
        next->tensor.name = name;
        const char *problem = read_entry(description, self->data_offset, next);
        if (problem) {
            return SFIT_FAIL(error, SFIT_INVALID, "%s: tensor \"%s\" %s", self->path, name,
                             problem);
        }
    }
    qsort(self->entries, self->count, sizeof *self->entries, by_place);
    return SFIT_OK;
}

static sfit_status check_layout(const sfit_safetensors *self, sfit_error *error) {
    uint64_t end = self->data_offset;
    for (size_t i = 0; i < self->count; i++) {
        if (self->entries[i].tensor.offset != end) {
            return SFIT_FAIL(error, SFIT_INVALID,
                             "%s: tensor \"%s\" overlaps another or follows a gap", self->path,
                             self->entries[i].tensor.name);
        }
        end = self->entries[i].end;
    }
    if (end != self->file.size) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s is %s: it has %" PRIu64 " bytes and its header describes %" PRIu64
                         "; copy it again",
                         self->path, end > self->file.size ? "cut short" : "too long",
                         self->file.size, end);
    }
    return SFIT_OK;
}

static sfit_status load(sfit_safetensors *self, const char *path, sfit_error *error) {
    bool is_folder = false;
    SFIT_TRY(sfit_path_check(path, &is_folder, error));
    if (is_folder) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s is a folder; name the safetensors file in it",
                         path);
    }
    self->path = sfit_text(self->hooks, "%s", path);
    if (!self->path) {
        return SFIT_FAIL_MEMORY(error);
    }
    SFIT_TRY(sfit_file_open(self->path, &self->file, error));
    SFIT_TRY(find_header(self, error));
    SFIT_TRY(parse_header(self, error));
    SFIT_TRY(read_entries(self, error));
    return check_layout(self, error);
}

static sfit_status open_file(const sfit_hooks *hooks, const char *path, bool skips_metadata,
                             sfit_safetensors **file, sfit_error *error) {
    *file = sfit_allocate(hooks, 1, sizeof **file);
    if (!*file) {
        return SFIT_FAIL_MEMORY(error);
    }
    (*file)->hooks = hooks;
    (*file)->file = SFIT_NO_FILE;
    (*file)->skips_metadata = skips_metadata;
    const sfit_status status = load(*file, path, error);
    if (status != SFIT_OK) {
        sfit_safetensors_close(*file);
        *file = NULL;
    }
    return status;
}

sfit_status sfit_safetensors_open(const sfit_hooks *hooks, const char *path,
                                  sfit_safetensors **file, sfit_error *error) {
    return open_file(hooks, path, false, file, error);
}

sfit_status sfit_safetensors_open_tensors(const sfit_hooks *hooks, const char *path,
                                          sfit_safetensors **file, sfit_error *error) {
    return open_file(hooks, path, true, file, error);
}

uint64_t sfit_safetensors_bytes(const sfit_safetensors *file) {
    return file->bytes;
}

void sfit_safetensors_close(sfit_safetensors *file) {
    if (file) {
        sfit_file_close(&file->file);
        json_decref(file->header);
        sfit_release(file->entries);
        sfit_release(file->path);
        sfit_release(file);
    }
}

const sfit_file *sfit_safetensors_file(const sfit_safetensors *file) {
    return &file->file;
}

const sfit_stored_tensor *sfit_safetensors_tensor(const sfit_safetensors *file, size_t index) {
    return index < file->count ? &file->entries[index].tensor : NULL;
}

const sfit_stored_tensor *sfit_safetensors_find(const sfit_safetensors *file, const char *name) {
    for (size_t i = 0; i < file->count; i++) {
        if (strcmp(file->entries[i].tensor.name, name) == 0) {
            return &file->entries[i].tensor;
        }
    }
    return NULL;
}

const char *sfit_safetensors_metadata(const sfit_safetensors *file, const char *key) {
    return json_string_value(json_object_get(json_object_get(file->header, METADATA_KEY), key));
}

sfit_status sfit_safetensors_read(const sfit_safetensors *file, const sfit_stored_tensor *tensor,
                                  uint64_t first, size_t count, float *values, sfit_error *error) {
    if (tensor->dtype == SFIT_DTYPE_OTHER) {
        const json_t *dtype = json_object_get(json_object_get(file->header, tensor->name), "dtype");
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s: tensor \"%s\" has dtype %s, which cannot be read; save it as float32",
                         file->path, tensor->name, json_string_value(dtype));
    }
    if (sfit_add(first, count) > tensor->elements) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s: tensor \"%s\" has only %" PRIu64 " elements",
                         file->path, tensor->name, tensor->elements);
    }
    return sfit_stored_read(&file->file, tensor->dtype, tensor->offset, first, count, values,
                            error);
}
