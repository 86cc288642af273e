/* The format: a signature, a version, a length, a Python dictionary of that length such as
 * {'descr': '<f8', 'fortran_order': False, 'shape': (16, 2, 128, 128), }, then the elements. */
#include "data/formats/npy.h"

#include <stdio.h>
#include <string.h>

#include "base/error.h"

#define SIGNATURE "\x93NUMPY"
#define SIGNATURE_BYTES 6
#define ZIP_NAME_OFFSET 30
#define PIECE_BYTES (32 * 1024)

bool sfit_is_numpy_file(const char *path) {
    if (sfit_path_ends_with(path, ".npy") || sfit_path_ends_with(path, ".npz")) {
        return true;
    }
    uint8_t start[ZIP_NAME_OFFSET + 64];
    sfit_file_peek(path, start, sizeof start);
    return memcmp(start, SIGNATURE, SIGNATURE_BYTES) == 0 ||
           (memcmp(start, "PK\3\4", 4) == 0 &&
            memmem(start + ZIP_NAME_OFFSET, sizeof start - ZIP_NAME_OFFSET, ".npy", 4));
}

/* ---- The header. Each `take` moves past what it is asked for, if that comes next. ----------- */

static bool take(const char **text, const char *token) {
    *text += strspn(*text, " \t\r\n");
    const bool is_next = strncmp(*text, token, strlen(token)) == 0;
    *text += is_next ? strlen(token) : 0;
    return is_next;
}

typedef struct word {
    char text[16]; /* empty if it is too long to be one that is known */
} word;

static bool take_string(const char **text, word *found) {
    const char *end = take(text, "'") || take(text, "\"") ? strchr(*text, (*text)[-1]) : NULL;
    if (!end) {
        return false;
    }
    *found = (word){""};
    if ((size_t)(end - *text) < sizeof found->text) {
        memcpy(found->text, *text, (size_t)(end - *text));
    }
    *text = end + 1;
    return true;
}

static bool take_size(const char **text, int64_t *size) {
    const char *start = *text;
    uint64_t value = 0;
    for (; **text >= '0' && **text <= '9'; ++*text) {
        value = sfit_add(sfit_mul(value, 10), (uint64_t)(**text - '0'));
    }
    *size = (int64_t)value;
    const bool is_size = *text > start && value <= INT64_MAX;
    (void)take(text, "L"); /* Python 2's long */
    return is_size;
}

static bool take_shape(const char **text, sfit_stored_shape *shape) {
    shape->rank = 0;
    if (!take(text, "(")) {
        return false;
    }
    while (!take(text, ")")) {
        if (shape->rank == SFIT_STORED_MAX_RANK || !take_size(text, &shape->dims[shape->rank++])) {
            return false;
        }
        if (!take(text, ",")) {
            return take(text, ")");
        }
    }
    return true;
}

static bool take_dtype(const char **text, sfit_npy_header *header) {
    static const char codes[SFIT_DTYPE_OTHER][3] = {
        [SFIT_DTYPE_F16] = "f2", [SFIT_DTYPE_F32] = "f4", [SFIT_DTYPE_F64] = "f8",
        [SFIT_DTYPE_U8] = "u1",  [SFIT_DTYPE_U16] = "u2", [SFIT_DTYPE_U32] = "u4",
        [SFIT_DTYPE_U64] = "u8", [SFIT_DTYPE_I8] = "i1",  [SFIT_DTYPE_I16] = "i2",
        [SFIT_DTYPE_I32] = "i4", [SFIT_DTYPE_I64] = "i8", [SFIT_DTYPE_BOOL] = "b1",
    };
    word name;
    if (!take_string(text, &name)) {
        return false;
    }
    const char *code = name.text + strspn(name.text, "<>|=");
    header->is_big_endian = name.text[0] == '>';
    header->dtype = SFIT_DTYPE_OTHER;
    for (int dtype = 0; *code && dtype < SFIT_DTYPE_OTHER; dtype++) {
        header->dtype = strcmp(codes[dtype], code) == 0 ? (sfit_dtype)dtype : header->dtype;
    }
    return true;
}

static bool parse_dictionary(const char *text, sfit_npy_header *header) {
    bool has_dtype = false;
    bool has_order = false;
    bool has_shape = false;
    bool is_sound = take(&text, "{");
    while (is_sound && !take(&text, "}")) {
        word key;
        if (!take_string(&text, &key) || !take(&text, ":")) {
            return false;
        }
        if (strcmp(key.text, "descr") == 0) {
            if (take(&text, "[")) { /* records, which nest without limit and are of no use */
                header->dtype = SFIT_DTYPE_OTHER;
                return true;
            }
            is_sound = has_dtype = take_dtype(&text, header);
        } else if (strcmp(key.text, "fortran_order") == 0) {
            header->is_column_major = take(&text, "True");
            is_sound = has_order = header->is_column_major || take(&text, "False");
        } else {
            is_sound = has_shape =
                strcmp(key.text, "shape") == 0 && take_shape(&text, &header->shape);
        }
        (void)take(&text, ",");
    }
    return is_sound && has_dtype && has_order && has_shape;
}

static sfit_status check_size(const sfit_npy *array, sfit_error *error) {
    const sfit_npy_header *header = &array->header;
    const uint64_t bytes =
        sfit_mul(sfit_stored_elements(&header->shape), sfit_dtype_size(header->dtype));
    if (header->dtype != SFIT_DTYPE_OTHER && bytes != array->member.left) {
        return SFIT_FAIL(error, SFIT_INVALID, "the array is %s than its shape %s says",
                         bytes > array->member.left ? "shorter" : "longer",
                         sfit_stored_shape_text(&header->shape).text);
    }
    return SFIT_OK;
}

static sfit_status read_header(sfit_npy *array, sfit_error *error) {
    uint8_t start[SIGNATURE_BYTES + 2];
    SFIT_TRY(sfit_zip_member_read(&array->member, start, sizeof start, error));
    const unsigned version = start[SIGNATURE_BYTES];
    if (memcmp(start, SIGNATURE, SIGNATURE_BYTES) != 0 || version < 1 || version > 3) {
        return SFIT_FAIL(error, SFIT_INVALID, "not a NumPy array of version 1, 2 or 3");
    }
    uint32_t length = 0;
    SFIT_TRY(sfit_zip_member_read(&array->member, &length, version == 1 ? 2 : 4, error));
    if (length > SFIT_NPY_MAX_HEADER_BYTES) {
        return SFIT_FAIL(error, SFIT_INVALID, "the array's header is longer than %d bytes",
                         SFIT_NPY_MAX_HEADER_BYTES);
    }
    char text[SFIT_NPY_MAX_HEADER_BYTES + 1];
    SFIT_TRY(sfit_zip_member_read(&array->member, text, length, error));
    text[length] = '\0';
    if (!parse_dictionary(text, &array->header)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "the array's header is damaged, or it has more than %d axes",
                         SFIT_STORED_MAX_RANK);
    }
    return check_size(array, error);
}

/* ---- Archives ------------------------------------------------------------------------------ */

static sfit_status note_key(void *context, const sfit_zip_entry *entry, sfit_error *error) {
    (void)error;
    sfit_npz_keys *keys = context;
    const size_t length = strlen(entry->name);
    if (length <= 4 || strcmp(entry->name + length - 4, ".npy") != 0) {
        return SFIT_OK;
    }
    if (keys->count < SFIT_NPZ_KEYS_KEPT && length - 4 < sizeof *keys->names) {
        memcpy(keys->names[keys->count], entry->name, length - 4);
    }
    keys->count++;
    return SFIT_OK;
}

sfit_status sfit_npz_list(const sfit_file *file, sfit_npz_keys *keys, sfit_error *error) {
    *keys = (sfit_npz_keys){0};
    char start[2] = "";
    SFIT_TRY(file->size < sizeof start ? SFIT_OK
                                       : sfit_file_read(file, 0, start, sizeof start, error));
    return memcmp(start, "PK", sizeof start) == 0
               ? sfit_zip_list(file, SFIT_ZIP_MAX_MEMBERS, note_key, keys, error)
               : SFIT_FAIL(error, SFIT_INVALID, "not a .npz file");
}

sfit_npz_text sfit_npz_keys_text(const sfit_npz_keys *keys) {
    sfit_npz_text result = {"none"};
    size_t used = 0;
    for (size_t i = 0; i < keys->count && i < SFIT_NPZ_KEYS_KEPT && used < sizeof result.text;
         i++) {
        used += (size_t)snprintf(result.text + used, sizeof result.text - used, "%s%s",
                                 i ? ", " : "", keys->names[i]);
    }
    return result;
}

static sfit_status open_member(const sfit_file *file, const char *key, sfit_workspace *workspace,
                               sfit_npy *array, sfit_error *error) {
    char name[sizeof((sfit_npz_keys){0}.names[0]) + 4];
    snprintf(name, sizeof name, "%s.npy", key);
    return sfit_zip_member_open(file, name, workspace, &array->member, &array->header.exists,
                                error);
}

static sfit_status open_in_archive(const sfit_file *file, const char *key, bool is_main,
                                   sfit_workspace *workspace, sfit_npy *array, sfit_error *error) {
    SFIT_TRY(open_member(file, key, workspace, array, error));
    if (array->header.exists || !is_main) {
        return SFIT_OK;
    }
    sfit_npz_keys keys;
    SFIT_TRY(sfit_npz_list(file, &keys, error));
    return keys.count == 1 ? open_member(file, keys.names[0], workspace, array, error) : SFIT_OK;
}

sfit_status sfit_npy_open(const sfit_file *file, const char *key, bool is_main,
                          sfit_workspace *workspace, sfit_npy *array, sfit_error *error) {
    array->header = (sfit_npy_header){.exists = is_main};
    uint8_t start[SIGNATURE_BYTES] = {0};
    if (file->size >= sizeof start) {
        SFIT_TRY(sfit_file_read(file, 0, start, sizeof start, error));
    }
    if (memcmp(start, SIGNATURE, sizeof start) == 0) {
        sfit_zip_member_open_bare(file, &array->member);
    } else if (memcmp(start, "PK", 2) == 0) {
        SFIT_TRY(open_in_archive(file, key, is_main, workspace, array, error));
    } else {
        return SFIT_FAIL(error, SFIT_INVALID,
                         file->size ? "not a .npy or .npz file" : "the file is empty");
    }
    return array->header.exists ? read_header(array, error) : SFIT_OK;
}

/* ---- The elements -------------------------------------------------------------------------- */

static void swap_bytes(uint8_t *bytes, size_t count, size_t size) {
    for (uint8_t *element = bytes; element < bytes + count * size; element += size) {
        for (size_t i = 0; i < size / 2; i++) {
            const uint8_t low = element[i];
            element[i] = element[size - 1 - i];
            element[size - 1 - i] = low;
        }
    }
}

sfit_status sfit_npy_read_bytes(sfit_npy *array, size_t count, uint8_t *bytes, sfit_error *error) {
    const size_t size = sfit_dtype_size(array->header.dtype);
    SFIT_TRY(sfit_zip_member_read(&array->member, bytes, count * size, error));
    if (array->header.is_big_endian) {
        swap_bytes(bytes, count, size);
    }
    return SFIT_OK;
}

sfit_status sfit_npy_skip(sfit_npy *array, uint64_t count, sfit_error *error) {
    return sfit_zip_member_skip(&array->member,
                                sfit_mul(count, sfit_dtype_size(array->header.dtype)), error);
}

sfit_status sfit_npy_read_next(sfit_npy *array, uint64_t count, float *values, sfit_error *error) {
    const size_t size = sfit_dtype_size(array->header.dtype);
    uint8_t bytes[PIECE_BYTES];
    const size_t most = sizeof bytes / size;
    for (uint64_t done = 0; done < count; done += most) {
        const size_t piece = count - done < most ? count - done : most;
        SFIT_TRY(sfit_npy_read_bytes(array, piece, bytes, error));
        sfit_stored_convert(array->header.dtype, bytes, piece, values + done);
    }
    return SFIT_OK;
}

/* What np.save makes of a transposed array. The elements wanted lie all over it. */
static sfit_status read_column_major(sfit_npy *array, uint64_t first, uint64_t count, float *values,
                                     sfit_error *error) {
    const sfit_stored_shape *shape = &array->header.shape;
    const uint64_t elements = sfit_stored_elements(shape);
    float stored[1024];
    const size_t most = sizeof stored / sizeof *stored;
    for (uint64_t at = 0; at < elements; at++) {
        if (at % most == 0) {
            SFIT_TRY(sfit_npy_read_next(array, elements - at < most ? elements - at : most, stored,
                                        error));
        }
        uint64_t place = 0;
        uint64_t rest = at;
        for (int32_t axis = 0; axis < shape->rank; axis++) {
            const uint64_t size = (uint64_t)shape->dims[axis];
            place = place * size + rest % size;
            rest /= size;
        }
        if (place >= first && place - first < count) {
            values[place - first] = stored[at % most];
        }
    }
    return SFIT_OK;
}

sfit_status sfit_npy_read(sfit_npy *array, uint64_t first, uint64_t count, float *values,
                          sfit_error *error) {
    if (array->header.is_column_major) {
        return read_column_major(array, first, count, values, error);
    }
    SFIT_TRY(sfit_npy_skip(array, first, error));
    return sfit_npy_read_next(array, count, values, error);
}

sfit_status sfit_npy_verify(sfit_npy *array, sfit_error *error) {
    sfit_zip_member *member = &array->member;
    uint8_t piece[PIECE_BYTES];
    while (member->is_checked && member->left > 0) {
        SFIT_TRY(sfit_zip_member_read(
            member, piece, member->left < sizeof piece ? member->left : sizeof piece, error));
    }
    return SFIT_OK;
}
