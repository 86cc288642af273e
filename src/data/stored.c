#include "data/stored.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/checked.h"
#include "base/error.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read without swapping bytes");

static float from_bfloat16(uint16_t half) {
    const uint32_t bits = (uint32_t)half << 16U;
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float from_float16(uint16_t half) {
    const uint32_t exponent = (half >> 10U) & 31U;
    const uint32_t fraction = half & 1023U;
    float magnitude = (float)fraction * 0x1p-24F;
    if (exponent == 31) {
        magnitude = fraction ? NAN : INFINITY;
    } else if (exponent > 0) {
        magnitude = (float)(fraction + 1024) * (float)(1U << exponent) * 0x1p-25F;
    }
    return half >> 15U ? -magnitude : magnitude;
}

#define CONVERTER(name, type, expression)                                                          \
    static void name(const uint8_t *bytes, size_t count, float *values) {                          \
        for (size_t i = 0; i < count; i++) {                                                       \
            type stored;                                                                           \
            memcpy(&stored, bytes + i * sizeof stored, sizeof stored);                             \
            values[i] = (float)(expression);                                                       \
        }                                                                                          \
    }

CONVERTER(convert_f32, float, stored)
CONVERTER(convert_f64, double, stored)
CONVERTER(convert_f16, uint16_t, from_float16(stored))
CONVERTER(convert_bf16, uint16_t, from_bfloat16(stored))
CONVERTER(convert_bool, uint8_t, stored != 0)
CONVERTER(convert_u8, uint8_t, stored)
CONVERTER(convert_i8, int8_t, stored)
CONVERTER(convert_u16, uint16_t, stored)
CONVERTER(convert_i16, int16_t, stored)
CONVERTER(convert_u32, uint32_t, stored)
CONVERTER(convert_i32, int32_t, stored)
CONVERTER(convert_u64, uint64_t, stored)
CONVERTER(convert_i64, int64_t, stored)

static const struct {
    const char *name;
    size_t size;
    bool is_integer;
    void (*convert)(const uint8_t *bytes, size_t count, float *values);
} dtypes[] = {
    [SFIT_DTYPE_F32] = {"F32", 4, false, convert_f32},
    [SFIT_DTYPE_F64] = {"F64", 8, false, convert_f64},
    [SFIT_DTYPE_F16] = {"F16", 2, false, convert_f16},
    [SFIT_DTYPE_BF16] = {"BF16", 2, false, convert_bf16},
    [SFIT_DTYPE_BOOL] = {"BOOL", 1, true, convert_bool},
    [SFIT_DTYPE_U8] = {"U8", 1, true, convert_u8},
    [SFIT_DTYPE_I8] = {"I8", 1, true, convert_i8},
    [SFIT_DTYPE_U16] = {"U16", 2, true, convert_u16},
    [SFIT_DTYPE_I16] = {"I16", 2, true, convert_i16},
    [SFIT_DTYPE_U32] = {"U32", 4, true, convert_u32},
    [SFIT_DTYPE_I32] = {"I32", 4, true, convert_i32},
    [SFIT_DTYPE_U64] = {"U64", 8, true, convert_u64},
    [SFIT_DTYPE_I64] = {"I64", 8, true, convert_i64},
    [SFIT_DTYPE_OTHER] = {"unsupported", 0, false, NULL},
};

sfit_dtype sfit_dtype_named(const char *name) {
    int dtype = 0;
    while (dtype < SFIT_DTYPE_OTHER && strcmp(dtypes[dtype].name, name) != 0) {
        dtype++;
    }
    return (sfit_dtype)dtype;
}

const char *sfit_dtype_name(sfit_dtype dtype) {
    return dtypes[dtype].name;
}

size_t sfit_dtype_size(sfit_dtype dtype) {
    return dtypes[dtype].size;
}

bool sfit_dtype_is_integer(sfit_dtype dtype) {
    return dtypes[dtype].is_integer;
}

void sfit_stored_convert(sfit_dtype dtype, const uint8_t *bytes, size_t count, float *values) {
    dtypes[dtype].convert(bytes, count, values);
}

sfit_status sfit_stored_read(const sfit_file *file, sfit_dtype dtype, uint64_t offset,
                             uint64_t first, size_t count, float *values, sfit_error *error) {
    const size_t size = dtypes[dtype].size;
    offset += first * size;
    if (dtype == SFIT_DTYPE_F32) {
        return sfit_file_read(file, offset, values, count * size, error);
    }
    uint8_t bytes[32 * 1024];
    const size_t most = sizeof bytes / size;
    for (size_t done = 0; done < count; done += most) {
        const size_t piece = count - done < most ? count - done : most;
        SFIT_TRY(sfit_file_read(file, offset + done * size, bytes, piece * size, error));
        sfit_stored_convert(dtype, bytes, piece, values + done);
    }
    return SFIT_OK;
}

uint64_t sfit_stored_elements(const sfit_stored_shape *shape) {
    uint64_t elements = 1;
    for (int32_t axis = 0; axis < shape->rank; axis++) {
        elements = sfit_mul(elements, (uint64_t)shape->dims[axis]);
    }
    return elements;
}

sfit_stored_shape sfit_stored_shape_of(const sfit_shape *shape) {
    sfit_stored_shape stored = {.rank = shape->rank};
    memcpy(stored.dims, shape->dims, sizeof shape->dims);
    return stored;
}

bool sfit_stored_shape_equal(const sfit_stored_shape *a, const sfit_stored_shape *b) {
    return a->rank == b->rank && memcmp(a->dims, b->dims, (size_t)a->rank * sizeof *a->dims) == 0;
}

sfit_stored_shape sfit_stored_squeeze(const sfit_stored_shape *shape) {
    sfit_stored_shape squeezed = {0};
    for (int32_t axis = 0; axis < shape->rank; axis++) {
        if (shape->dims[axis] != 1) {
            squeezed.dims[squeezed.rank++] = shape->dims[axis];
        }
    }
    return squeezed;
}

bool sfit_stored_shapes_agree(const sfit_stored_shape *a, const sfit_stored_shape *b) {
    const sfit_stored_shape first = sfit_stored_squeeze(a);
    const sfit_stored_shape second = sfit_stored_squeeze(b);
    return sfit_stored_shape_equal(&first, &second);
}

sfit_shape_text sfit_stored_shape_text(const sfit_stored_shape *shape) {
    sfit_shape_text result = {"["};
    size_t length = 1;
    for (int32_t axis = 0; axis < shape->rank; axis++) {
        length += (size_t)snprintf(result.text + length, sizeof result.text - length, "%s%" PRId64,
                                   axis ? ", " : "", shape->dims[axis]);
    }
    result.text[length] = ']';
    return result;
}
