/* Reading and writing a few neighbouring channels of a row, in any storage.
 *
 * Kernels are templates over an access type A. With `whole_vectors` a thread moves 16 aligned
 * bytes at once, and the storage is known when compiling; with `odd_rows` it moves up to four
 * elements one by one. `count` is how many of a thread's channels exist: the rest read as zero. */
#ifndef SFIT_KERNELS_CUDA_ACCESS_CUH
#define SFIT_KERNELS_CUDA_ACCESS_CUH

#include "kernels/cuda/launch.cuh"

#include <math.h>

template <sfit_storage STORAGE>
struct whole_vectors {
    static constexpr bool whole = true;
    static constexpr sfit_storage storage = STORAGE;
    static constexpr int width = STORAGE == SFIT_F32 ? 4 : 8;
};

struct odd_rows {
    static constexpr bool whole = false;
    static constexpr int width = 4;
};

/* Calls launch(A()) with the access type for real operands of this storage. */
template <typename Launch>
static cudaError_t with_access(sfit_storage real, bool whole, const Launch &launch) {
    if (!whole) {
        return launch(odd_rows());
    }
    if (real == SFIT_F32) {
        return launch(whole_vectors<SFIT_F32>());
    }
    return real == SFIT_F16 ? launch(whole_vectors<SFIT_F16>())
                            : launch(whole_vectors<SFIT_BF16>());
}

static inline bool is_aligned(const sfit_tensor &t) {
    return reinterpret_cast<uintptr_t>(t.data) % SFIT_CUDA_VECTOR_BYTES == 0;
}

static inline bool has_whole_vectors(const sfit_tensor &t, sfit_storage real) {
    return t.channels % sfit_cuda_vector_channels(real) == 0;
}

template <typename Launch>
static cudaError_t with_access(const sfit_tensor &real, const Launch &launch) {
    return with_access(real.storage, has_whole_vectors(real, real.storage), launch);
}

template <int COUNT>
struct alignas(4 * COUNT) words {
    unsigned at[COUNT];
};

/* Real values as they were loaded: widening them later lets several loads be in flight. */
using raw_vector = words<4>;

template <typename A>
struct values {
    float at[A::width];
};

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares the name
#define SFIT_FOR_CHANNELS(i) _Pragma("unroll") for (int i = 0; i < A::width; i++)

template <typename A>
SFIT_DEVICE_FUNCTION int channels_from(int64_t channel, int64_t channels) {
    return static_cast<int>(sfit_max(sfit_min(channels - channel, A::width), 0));
}

template <typename A>
SFIT_DEVICE_FUNCTION values<A> all_equal(float value) {
    values<A> result;
    SFIT_FOR_CHANNELS(i) {
        result.at[i] = value;
    }
    return result;
}

template <typename A>
SFIT_DEVICE_FUNCTION void add_to(values<A> &sum, const values<A> &term) {
    SFIT_FOR_CHANNELS(i) {
        sum.at[i] += term.at[i];
    }
}

static SFIT_DEVICE_FUNCTION float from_16_bits(sfit_storage storage, unsigned bits) {
    const auto low = static_cast<uint16_t>(bits);
    return storage == SFIT_F16 ? f16_to_float(low) : bf16_to_float(low);
}

static SFIT_DEVICE_FUNCTION uint16_t to_16_bits(sfit_storage storage, float value) {
    return storage == SFIT_F16 ? float_to_f16(value) : float_to_bf16(value);
}

/* One by one, so they need no alignment. */
template <typename A>
SFIT_DEVICE_FUNCTION values<A> load_each(const void *data, int64_t element, int count) {
    values<A> result;
    SFIT_FOR_CHANNELS(i) {
        result.at[i] = i < count ? static_cast<const float *>(data)[element + i] : 0.0F;
    }
    return result;
}

template <typename A>
SFIT_DEVICE_FUNCTION values<A> load_floats(const void *data, int64_t element, int count) {
    const float *first = static_cast<const float *>(data) + element;
    values<A> result = {};
    if constexpr (!A::whole) {
        result = load_each<A>(data, element, count);
    } else if (count > 0) {
        raw_vector vector = {};
        SFIT_FOR_CHANNELS(i) {
            if (i % 4 == 0) {
                vector = load_aligned<raw_vector>(first + i);
            }
            result.at[i] = __uint_as_float(vector.at[i % 4]);
        }
    }
    return result;
}

template <typename A>
SFIT_DEVICE_FUNCTION void store_floats(void *data, int64_t element, int count, const values<A> &v) {
    float *first = static_cast<float *>(data) + element;
    raw_vector vector = {};
    SFIT_FOR_CHANNELS(i) {
        vector.at[i % 4] = __float_as_uint(v.at[i]);
        if (!A::whole && i < count) {
            first[i] = v.at[i];
        } else if (A::whole && i % 4 == 3 && count > 0) {
            store_aligned(first + i - 3, vector);
        }
    }
}

template <typename A>
SFIT_DEVICE_FUNCTION raw_vector load_raw(const sfit_tensor &t, int64_t element, int count) {
    raw_vector raw = {};
    if constexpr (A::whole) {
        if (count > 0) {
            raw = load_aligned<raw_vector>(static_cast<const char *>(t.data) +
                                           element * (SFIT_CUDA_VECTOR_BYTES / A::width));
        }
    } else {
        SFIT_FOR_CHANNELS(i) {
            if (i < count) {
                raw.at[i] = t.storage == SFIT_F32
                                ? __float_as_uint(static_cast<const float *>(t.data)[element + i])
                                : static_cast<const uint16_t *>(t.data)[element + i];
            }
        }
    }
    return raw;
}

template <typename A>
SFIT_DEVICE_FUNCTION values<A> widen(const sfit_tensor &t, const raw_vector &raw) {
    values<A> result;
    SFIT_FOR_CHANNELS(i) {
        if constexpr (A::width == 8) {
            result.at[i] = from_16_bits(A::storage, raw.at[i / 2] >> (i % 2 * 16));
        } else if (A::whole || t.storage == SFIT_F32) {
            result.at[i] = __uint_as_float(raw.at[i]);
        } else {
            result.at[i] = from_16_bits(t.storage, raw.at[i]);
        }
    }
    return result;
}

template <typename A>
SFIT_DEVICE_FUNCTION values<A> load_real(const sfit_tensor &t, int64_t element, int count) {
    return widen<A>(t, load_raw<A>(t, element, count));
}

template <typename A>
SFIT_DEVICE_FUNCTION void store_real(const sfit_tensor &t, int64_t element, int count,
                                     const values<A> &v) {
    if constexpr (A::width == 8) {
        raw_vector raw = {};
        SFIT_FOR_CHANNELS(i) {
            raw.at[i / 2] |= static_cast<unsigned>(to_16_bits(A::storage, v.at[i])) << (i % 2 * 16);
        }
        if (count > 0) {
            store_aligned(static_cast<uint16_t *>(t.data) + element, raw);
        }
    } else if (A::whole || t.storage == SFIT_F32) {
        store_floats<A>(t.data, element, count, v);
    } else {
        SFIT_FOR_CHANNELS(i) {
            if (i < count) {
                static_cast<uint16_t *>(t.data)[element + i] = to_16_bits(t.storage, v.at[i]);
            }
        }
    }
}

/* A byte for each of a thread's channels. */
template <typename A>
using counts = words<A::width / 4>;

template <typename A>
SFIT_DEVICE_FUNCTION counts<A> load_counts(const sfit_tensor &t, int64_t element, int count) {
    const uint8_t *first = static_cast<const uint8_t *>(t.data) + element;
    counts<A> bytes = {};
    if constexpr (!A::whole) {
        SFIT_FOR_CHANNELS(i) {
            bytes.at[0] |= i < count ? static_cast<unsigned>(first[i]) << (i * 8) : 0U;
        }
    } else if (count > 0) {
        bytes = load_aligned<counts<A>>(first);
    }
    return bytes;
}

template <typename A>
SFIT_DEVICE_FUNCTION void store_counts(const sfit_tensor &t, int64_t element, int count,
                                       const counts<A> &bytes) {
    uint8_t *first = static_cast<uint8_t *>(t.data) + element;
    if constexpr (!A::whole) {
        SFIT_FOR_CHANNELS(i) {
            if (i < count) {
                first[i] = static_cast<uint8_t>(bytes.at[0] >> (i * 8));
            }
        }
    } else if (count > 0) {
        store_aligned(first, bytes);
    }
}

static SFIT_DEVICE_FUNCTION unsigned exchange(unsigned value, int distance) {
    return __shfl_xor_sync(0xFFFFFFFFU, value, distance);
}

static SFIT_DEVICE_FUNCTION int row_words(const sfit_tensor &t) {
    return static_cast<int>((static_cast<unsigned>(t.channels) + 31U) / 32U);
}

/* The bits from `channel` to the end of its word, lowest first. */
static SFIT_DEVICE_FUNCTION unsigned load_bits(const sfit_tensor &t, int64_t row, int channel) {
    return static_cast<const uint32_t *>(t.data)[row * row_words(t) + channel / 32] >>
           (channel % 32);
}

/* Each run of `lanes` threads, which hold neighbouring channels, joins its bits for its first
 * thread to store: a word, or 8 or 16 bits of one. The whole warp must call this. */
template <typename A>
SFIT_DEVICE_FUNCTION void store_bits(const sfit_tensor &t, int64_t row, int channel, unsigned bits,
                                     int lanes, bool row_exists) {
    for (int distance = 1; distance < lanes; distance *= 2) {
        bits |= exchange(bits, distance) << (distance * A::width);
    }
    const int joined = lanes * A::width;
    if (!row_exists || (channel & (joined - 1)) != 0 || channel / 32 >= row_words(t)) {
        return;
    }
    uint8_t *first = static_cast<uint8_t *>(t.data) + row * row_words(t) * 4 + channel / 8;
    if (joined == 32) {
        store_aligned<uint32_t>(first, bits);
    } else if (joined == 16) {
        store_aligned(first, static_cast<uint16_t>(bits));
    } else {
        *first = static_cast<uint8_t>(bits);
    }
}

/* From any storage; fp32 too where A's is 16 bits. */
template <typename A>
SFIT_DEVICE_FUNCTION values<A> load_any(const sfit_tensor &t, int64_t row, int channel, int count) {
    const int64_t element = row * t.channels + channel;
    values<A> result;
    if (t.storage == SFIT_BITS) {
        const unsigned bits = count > 0 ? load_bits(t, row, channel) : 0U;
        SFIT_FOR_CHANNELS(i) {
            result.at[i] = (bits >> i & 1U) != 0 ? t.scale : 0.0F;
        }
    } else if (t.storage == SFIT_COUNTS) {
        const counts<A> bytes = load_counts<A>(t, element, count);
        SFIT_FOR_CHANNELS(i) {
            result.at[i] = static_cast<float>(bytes.at[i / 4] >> (i % 4 * 8) & 0xFFU) * t.scale;
        }
    } else if (t.storage == SFIT_F32) {
        result = load_floats<A>(t.data, element, count);
    } else {
        result = load_real<A>(t, element, count);
    }
    return result;
}

template <typename A>
SFIT_DEVICE_FUNCTION values<A> load_any(const sfit_tensor &t, int64_t row, int channel) {
    return load_any<A>(t, row, channel, channels_from<A>(channel, t.channels));
}

static SFIT_DEVICE_FUNCTION float load_one(const sfit_tensor &t, int64_t row, int channel) {
    return load_any<odd_rows>(t, row, channel, 1).at[0];
}

#endif
