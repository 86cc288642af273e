#include "tests/ops/trial.h"

#include "kernels/equations/random.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

namespace op_cases {
namespace {

constexpr size_t GUARD_BYTES = 256;
constexpr uint8_t GUARD = 0xA5;
constexpr uint8_t POISON = 0xFF; // a NaN in every floating-point type

size_t size_of(Type type) {
    const size_t sizes[] = {4, 2, 2, 8, 4, 4, 1};
    return sizes[static_cast<int>(type)];
}

Type type_of(sfit_storage storage) {
    const Type types[] = {Type::F32, Type::F16, Type::BF16, Type::U32, Type::U8};
    return types[storage];
}

sfit_storage storage_of(sfit_precision precision) {
    const sfit_storage storages[] = {SFIT_F32, SFIT_BF16, SFIT_F16};
    return storages[precision];
}

// The 16-bit formats, by their bits of fraction.
int fraction_bits(Type type) {
    return type == Type::F16 ? 10 : 7;
}

int least_exponent(int fraction) {
    return 2 - (1 << (14 - fraction));
}

uint16_t encode_half(double value, int fraction) {
    if (std::isnan(value)) {
        return 0x7FFF;
    }
    const int least = least_exponent(fraction);
    const int exponent = value == 0 ? least : std::max(std::ilogb(value), least);
    const long digits = std::lrint(std::ldexp(std::fabs(value), fraction - exponent));
    return static_cast<uint16_t>((value < 0 ? 0x8000 : 0) + ((exponent - least) << fraction) +
                                 digits);
}

double decode_half(uint16_t bits, int fraction) {
    const int field = (bits & 0x7FFF) >> fraction;
    const int digits = (bits & ((1 << fraction) - 1)) + (field > 0 ? 1 << fraction : 0);
    if (field == 0x7FFF >> fraction) {
        return NAN;
    }
    return std::ldexp(bits & 0x8000 ? -digits : digits,
                      std::max(field - 1, 0) + least_exponent(fraction) - fraction);
}

template <typename T>
void put(uint8_t *at, double value) {
    const T typed = static_cast<T>(value);
    std::memcpy(at, &typed, sizeof typed);
}

template <typename T>
T get(const uint8_t *at) {
    T typed;
    std::memcpy(&typed, at, sizeof typed);
    return typed;
}

void encode(uint8_t *at, Type type, double value) {
    switch (type) {
    case Type::F32:
        return put<float>(at, value);
    case Type::F64:
        return put<double>(at, value);
    case Type::I32:
        return put<int32_t>(at, value);
    case Type::U32:
        return put<uint32_t>(at, value);
    case Type::U8:
        return put<uint8_t>(at, value);
    default:
        return put<uint16_t>(at, encode_half(value, fraction_bits(type)));
    }
}

double decode(const uint8_t *at, Type type) {
    switch (type) {
    case Type::F32:
        return get<float>(at);
    case Type::F64:
        return get<double>(at);
    case Type::I32:
        return get<int32_t>(at);
    case Type::U32:
        return get<uint32_t>(at);
    case Type::U8:
        return *at;
    default:
        return decode_half(get<uint16_t>(at), fraction_bits(type));
    }
}

// The numbers that hold a tensor's values: words of bits, counts, or the values themselves.
Values stored(const sfit_tensor &t, const Values &values) {
    if (!sfit_is_packed(t.storage) || values.empty()) {
        return values;
    }
    const size_t channels = t.channels;
    const size_t in_one = t.storage == SFIT_BITS ? 32 : 1;
    const size_t in_row = (channels + in_one - 1) / in_one;
    Values numbers(values.size() / channels * in_row);
    for (size_t i = 0; i < values.size(); i++) {
        const size_t c = i % channels;
        numbers[i / channels * in_row + c / in_one] +=
            std::ldexp(std::round(values[i] / t.scale), static_cast<int>(c % in_one));
    }
    return numbers;
}

sfit_tensor &member_at(sfit_op &op, size_t member) {
    return *reinterpret_cast<sfit_tensor *>(reinterpret_cast<char *>(&op) + member);
}

} // namespace

sfit_tensor tensor_of(Shape s, sfit_storage storage, double scale) {
    return {nullptr, storage,   static_cast<float>(scale), s.samples, s.steps, s.height,
            s.width, s.channels};
}

Shape with_steps(Shape shape, int32_t steps) {
    shape.steps = steps;
    return shape;
}

size_t count_of(const sfit_tensor &t) {
    return sfit_elements(&t);
}

size_t index_of(const sfit_tensor &t, int64_t sample, int64_t step, int64_t pixel,
                int64_t channel) {
    return ((sample * t.steps + step) * sfit_pixels(&t) + pixel) * t.channels + channel;
}

Place place_of(const sfit_tensor &t, size_t index) {
    const auto row = static_cast<int64_t>(index / t.channels);
    const int64_t frame = row / sfit_pixels(&t);
    return {frame / t.steps, frame % t.steps, row % sfit_pixels(&t),
            static_cast<int64_t>(index % t.channels)};
}

double rounded(double value, sfit_storage storage) {
    uint8_t bytes[sizeof value];
    encode(bytes, type_of(storage), value);
    return decode(bytes, type_of(storage));
}

Trial::Trial(sfit_op_kind kind, int32_t growth) : growth(growth), before(GUARD_BYTES, GUARD) {
    std::memset(&op, 0, sizeof op);
    op.kind = kind;
}

size_t Trial::member_of(const sfit_tensor &operand) const {
    return reinterpret_cast<const char *>(&operand) - reinterpret_cast<const char *>(&op);
}

size_t Trial::offset_of(const sfit_tensor &operand) const {
    size_t i = 0;
    while (operands.at(i).member != member_of(operand)) {
        i++;
    }
    return operands[i].offset;
}

size_t Trial::reserve(sfit_tensor &operand, size_t size, size_t misalignment, bool grows) {
    const size_t offset = before.size() + misalignment % GUARD_BYTES;
    before.resize(((offset + size) / GUARD_BYTES + 2) * GUARD_BYTES, GUARD);
    std::memset(&before[offset], POISON, size);
    operands.push_back({member_of(operand), offset, true, grows});
    return offset;
}

void Trial::write(size_t offset, Type type, const Values &values) {
    for (size_t i = 0; i < values.size(); i++) {
        encode(&before[offset + i * size_of(type)], type, values[i]);
    }
}

void Trial::place(sfit_tensor &operand, const sfit_tensor &shape, const Values &values) {
    operand = shape;
    write(reserve(operand, sfit_tensor_bytes(&shape), sfit_row_bytes(&shape), true),
          type_of(shape.storage), stored(shape, values));
}

void Trial::place_fixed(sfit_tensor &operand, const sfit_tensor &shape, const Values &values) {
    place(operand, shape, values);
    operands.back().grows = false;
}

void Trial::place_unaligned(sfit_tensor &operand, const sfit_tensor &shape, const Values &values) {
    operand = shape;
    write(reserve(operand, sfit_tensor_bytes(&shape), sizeof(float), true), Type::F32, values);
}

void Trial::place_channels(sfit_tensor &operand, size_t count, const Values &values) {
    place_unaligned(operand, tensor_of({1, 1, 1, 1, static_cast<int32_t>(count)}), values);
    operands.back().grows = false;
}

void Trial::place_raw(sfit_tensor &operand, Type type, size_t count, const Values &values) {
    const size_t size = count * size_of(type);
    operand = tensor_of({1, 1, 1, 1, static_cast<int32_t>((size + 3) / 4)});
    write(reserve(operand, size, 0, false), type, values);
}

void Trial::place_bytes(sfit_tensor &operand, const void *bytes, size_t size) {
    place_raw(operand, Type::U8, size);
    std::memcpy(&before[offset_of(operand)], bytes, size);
}

void Trial::describe(sfit_tensor &operand, const sfit_tensor &shape) {
    operand = shape;
    operands.push_back({member_of(operand), 0, false, true});
}

void Trial::alias(sfit_tensor &operand, const sfit_tensor &placed) {
    operand = placed;
    operands.push_back({member_of(operand), offset_of(placed), true, true});
}

void Trial::expect(const sfit_tensor &operand, const Values &values, double tolerance) {
    const Type type = type_of(operand.storage);
    if (sfit_is_packed(operand.storage)) {
        tolerance = 0;
    } else if (type != Type::F32 && tolerance > 0) {
        tolerance += std::ldexp(1.0, -fraction_bits(type)); // two roundings
    }
    expect_raw(operand, type, stored(operand, values), tolerance);
}

void Trial::expect_raw(const sfit_tensor &operand, Type type, const Values &values,
                       double tolerance, size_t first_byte, size_t stride) {
    double largest = 0;
    for (const double value : values) {
        largest = std::fmax(largest, std::fabs(value));
    }
    checks.push_back({offset_of(operand) + first_byte, stride > 0 ? stride : size_of(type), type,
                      values, tolerance * largest});
}

sfit_op Trial::to_prepare() const {
    sfit_op largest = op;
    largest.at = {};
    for (const Operand &operand : operands) {
        sfit_tensor &t = member_at(largest, operand.member);
        t.samples += operand.grows ? growth : 0;
        t.steps += operand.grows && t.steps > 1 ? growth : 0;
    }
    return largest;
}

void Trial::reserve_scratch(int64_t bytes) {
    op.scratch_bytes = bytes;
    if (bytes > 0) {
        place_raw(op.scratch, Type::U8, bytes);
    }
}

sfit_op Trial::to_launch(void *arena) const {
    sfit_op bound = op;
    for (const Operand &operand : operands) {
        member_at(bound, operand.member).data =
            operand.has_data ? static_cast<char *>(arena) + operand.offset : nullptr;
    }
    return bound;
}

std::string Trial::judge(Bytes &after) const {
    char text[160];
    if (op.scratch_bytes > 0) {
        std::memset(&after[offset_of(op.scratch)], POISON, op.scratch_bytes);
    }
    Bytes rest = after;
    for (size_t which = 0; which < checks.size(); which++) {
        const Check &check = checks[which];
        for (size_t i = 0; i < check.wanted.size(); i++) {
            const size_t at = check.offset + i * check.stride;
            const double wanted = check.wanted[i];
            const double got = decode(&after[at], check.type);
            if (!std::isnan(wanted) && !(std::fabs(got - wanted) <= check.allowed)) {
                std::snprintf(text, sizeof text, "output %zu[%zu] is %.12g, not %.12g +- %.2g",
                              which, i, got, wanted, check.allowed);
                return text;
            }
            std::memcpy(&rest[at], &before[at], size_of(check.type));
        }
    }
    if (rest == before) {
        return "";
    }
    const auto changed = std::mismatch(rest.begin(), rest.end(), before.begin()).first;
    return "byte " + std::to_string(changed - rest.begin()) + ", in a guard or an input, changed";
}

Maker::Maker(sfit_precision precision) : real(storage_of(precision)) {}

Trial &Maker::add(sfit_op_kind kind) {
    return trials.emplace_back(kind, between(0, 2));
}

double Maker::uniform(double low, double high) {
    return low + (high - low) * sfit_uniform(sfit_philox(draws++, 0, 0, 0, 0).word[0]);
}

int32_t Maker::between(int32_t low, int32_t high) {
    return low + static_cast<int32_t>(uniform(0, high - low + 1));
}

bool Maker::coin() {
    return between(0, 1) == 1;
}

int32_t Maker::channels() {
    const int32_t edges[] = {1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 96};
    return edges[between(0, std::size(edges) - 1)];
}

Values Maker::floats(size_t count, double low, double high, sfit_storage storage) {
    Values values(count);
    for (double &value : values) {
        value = rounded(uniform(low, high), storage);
    }
    return values;
}

Values Maker::fill(const sfit_tensor &t) {
    if (!sfit_is_packed(t.storage)) {
        return floats(count_of(t), -1, 1, t.storage);
    }
    Values values(count_of(t));
    for (double &value : values) {
        const int32_t count = t.storage == SFIT_BITS ? between(0, 2) / 2 : between(0, 4);
        value = static_cast<double>(t.scale) * count;
    }
    return values;
}

Values Maker::lengths(int32_t samples, int32_t longest) {
    Values values(samples);
    for (double &value : values) {
        value = between(1, longest);
    }
    return values;
}

sfit_tensor Maker::any(Shape shape, int turn) {
    const sfit_storage storages[] = {real, SFIT_BITS, SFIT_COUNTS};
    const double scales[] = {1, coin() ? 1.0 : 2.0, coin() ? 1 : 0.25};
    return tensor_of(shape, storages[turn % 3], scales[turn % 3]);
}

void Maker::output(Trial &trial, sfit_tensor &operand, const sfit_tensor &shape, Values result) {
    const Values old = trial.op.accumulate ? fill(shape) : Values{};
    for (size_t i = 0; i < old.size(); i++) {
        result[i] += old[i];
    }
    trial.place(operand, shape, old);
    trial.expect(operand, result);
}

} // namespace op_cases
