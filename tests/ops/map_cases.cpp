// Ops that move values without weights or state.
#include "tests/ops/trial.h"

#include "kernels/equations/random.h"

namespace op_cases {

Shape some_shape(Maker &make, int turn) {
    const Shape large[] = {{2, 2, 1, 1, 4096}, {2, 3, 3, 4, 300}, {3, 2, 13, 11, 32}};
    if (turn % 4 == 3) {
        return large[turn / 12 % 3];
    }
    return {make.between(1, 3), make.between(1, 4), make.between(1, 5), make.between(1, 5),
            make.channels()};
}

size_t planar_index(const sfit_tensor &t, const Place &at, int64_t step) {
    return ((at.sample * t.steps + step) * t.channels + at.channel) * sfit_pixels(&t) + at.pixel;
}

Trial &add_map(Maker &make, sfit_op_kind kind, const sfit_tensor &y) {
    Trial &trial = make.add(kind);
    trial.op.accumulate = !sfit_is_packed(y.storage) && make.coin();
    return trial;
}

namespace {

void zero_case(Maker &make, size_t bytes) {
    Trial &trial = make.add(SFIT_OP_ZERO);
    trial.op.zero.bytes = static_cast<int64_t>(bytes);
    trial.place_raw(trial.op.map.y, Type::U8, bytes);
    trial.expect_raw(trial.op.map.y, Type::U8, Values(bytes), 0);
}

// IMPORT, EXPORT and COPY: between a window of time and the whole of it.
void window_case(Maker &make, sfit_op_kind kind, int turn) {
    const Shape shape = some_shape(make, turn);
    const bool copy = kind == SFIT_OP_COPY;
    const bool inward = copy ? make.coin() : kind == SFIT_OP_IMPORT;
    const int32_t first = make.between(0, 2);
    const bool is_whole = make.coin();
    const sfit_tensor window = make.any(shape, kind == SFIT_OP_IMPORT ? 0 : turn);
    sfit_tensor whole = copy ? window : tensor_of(shape);
    whole.steps += is_whole ? first + make.between(0, 1) : 0;

    Trial &trial = make.add(kind);
    sfit_map_args &a = trial.op.map;
    trial.op.accumulate = copy && !sfit_is_packed(window.storage) && make.coin();
    trial.op.at.first_step = first;
    (inward ? a.x_is_whole : a.y_is_whole) = is_whole;
    Values in_whole = make.fill(whole);
    Values in_window = make.fill(window);
    if (copy) {
        trial.place(inward ? a.x : a.y, whole, in_whole);
    } else {
        trial.place_unaligned(inward ? a.x : a.y, whole, in_whole);
    }
    trial.place(inward ? a.y : a.x, window, in_window);
    for (size_t i = 0; i < in_window.size(); i++) {
        const Place at = place_of(window, i);
        const int64_t step = at.step + (is_whole ? first : 0);
        const size_t j = copy ? index_of(whole, at.sample, step, at.pixel, at.channel)
                              : planar_index(whole, at, step);
        double &to = inward ? in_window[i] : in_whole[j];
        to = (trial.op.accumulate ? to : 0) + (inward ? in_whole[j] : in_window[i]);
    }
    trial.expect(a.y, inward ? in_window : in_whole);
}

// COPY makes reals of fp32, which may lie anywhere, and of bits and counts.
void conversion_case(Maker &make, int turn) {
    const Shape shape = some_shape(make, turn);
    const sfit_tensor x = turn % 3 == 0 ? tensor_of(shape) : make.any(shape, turn);
    const sfit_tensor y = tensor_of(shape, make.real);
    const Values values = make.fill(x);
    Trial &trial = add_map(make, SFIT_OP_COPY, y);
    if (x.storage == SFIT_F32 && make.coin()) {
        trial.place_unaligned(trial.op.map.x, x, values);
    } else {
        trial.place(trial.op.map.x, x, values);
    }
    make.output(trial, trial.op.map.y, y, values);
}

// IMPORT, EXPORT and COPY of fp32 in every precision, as for a caller's filters.
void filters_case(Maker &make, sfit_op_kind kind, int turn) {
    const sfit_tensor t = tensor_of(with_steps(some_shape(make, turn), 1));
    const Values values = make.fill(t);
    Trial &trial = add_map(make, kind, t);
    const Values old = trial.op.accumulate ? make.fill(t) : Values{};
    const auto place = [&](sfit_tensor &operand, const Values &contents) {
        if (make.coin()) {
            trial.place_unaligned(operand, t, contents);
        } else {
            trial.place(operand, t, contents);
        }
    };
    place(trial.op.map.x, values);
    place(trial.op.map.y, old);
    Values result = old;
    result.resize(values.size());
    for (size_t i = 0; i < values.size(); i++) {
        const size_t planar = planar_index(t, place_of(t, i), 0);
        result[kind == SFIT_OP_EXPORT ? planar : i] += values[kind == SFIT_OP_IMPORT ? planar : i];
    }
    trial.expect(trial.op.map.y, result);
}

// A window of time, within a whole that may go on after it.
Trial &add_fold(Maker &make, sfit_op_kind kind, Shape shape, int turn) {
    Trial &trial = make.add(kind);
    trial.op.port.fold = turn % 2 == 0 ? SFIT_FOLD_SUM : SFIT_FOLD_LAST;
    trial.op.port.gain = make.coin() ? 0.3F : 0;
    trial.op.at.first_step = make.between(0, 1);
    trial.op.at.timesteps = trial.op.at.first_step + shape.steps + make.between(0, 2) / 2;
    return trial;
}

void folded_import_case(Maker &make, int turn) {
    const Shape shape = some_shape(make, turn);
    const sfit_tensor x = tensor_of(with_steps(shape, 1));
    const sfit_tensor y = tensor_of(shape, make.real);
    const Values values = make.fill(x);
    Trial &trial = add_fold(make, SFIT_OP_IMPORT, shape, turn);
    sfit_map_args &a = trial.op.map;
    const bool has_data = turn % 5 > 0;
    trial.op.accumulate = make.coin();
    if (has_data) {
        trial.place_unaligned(a.x, x, values);
    } else {
        trial.describe(a.x, x);
    }
    Values result(count_of(y));
    for (size_t i = 0; has_data && i < result.size(); i++) {
        const Place at = place_of(y, i);
        const bool last = trial.op.at.first_step + at.step == trial.op.at.timesteps - 1;
        if (trial.op.port.fold == SFIT_FOLD_SUM || last) {
            result[i] =
                values[planar_index(x, at, 0)] * (trial.op.port.gain == 0 ? 1 : trial.op.port.gain);
        }
    }
    make.output(trial, a.y, y, result);
}

void folded_export_case(Maker &make, int turn) {
    const Shape shape = some_shape(make, turn);
    const sfit_tensor x = make.any(shape, turn);
    const sfit_tensor y = tensor_of(with_steps(shape, 1));
    const Values values = make.fill(x);
    Trial &trial = add_fold(make, SFIT_OP_EXPORT, shape, turn);
    sfit_map_args &a = trial.op.map;
    Values result =
        trial.op.port.fold == SFIT_FOLD_SUM && trial.op.at.first_step > 0 ? make.fill(y) : Values{};
    trial.place(a.x, x, values);
    trial.place_unaligned(a.y, y, result);
    result.resize(count_of(y));
    for (size_t i = 0; i < values.size(); i++) {
        const Place at = place_of(x, i);
        if (trial.op.port.fold == SFIT_FOLD_SUM || at.step == x.steps - 1) {
            result[planar_index(y, at, 0)] +=
                values[i] * (trial.op.port.gain == 0 ? 1 : trial.op.port.gain);
        }
    }
    trial.expect(a.y, result);
}

void rate_case(Maker &make) {
    Trial &trial = make.add(SFIT_OP_RATE);
    const uint64_t fired = 6000000000;
    trial.op.port.gain = 0.125F;
    trial.place_bytes(trial.op.map.x, &fired, sizeof fired);
    trial.place_channels(trial.op.map.y, 1, {});
    trial.expect(trial.op.map.y, {750000000});
}

// REPEAT and SUM_TIME.
void time_case(Maker &make, sfit_op_kind kind, int turn) {
    const Shape shape = some_shape(make, turn);
    const bool repeat = kind == SFIT_OP_REPEAT;
    const sfit_tensor x = make.any(repeat ? with_steps(shape, 1) : shape, turn);
    const sfit_tensor y =
        repeat ? tensor_of(shape, x.storage, x.scale) : tensor_of(with_steps(shape, 1), make.real);
    const sfit_tensor &many = repeat ? y : x;
    const Values values = make.fill(x);
    Values result(count_of(y));
    for (size_t i = 0; i < count_of(many); i++) {
        const Place at = place_of(many, i);
        const size_t one = index_of(repeat ? x : y, at.sample, 0, at.pixel, at.channel);
        result[repeat ? i : one] += values[repeat ? one : i];
    }
    Trial &trial = add_map(make, kind, y);
    trial.place(trial.op.map.x, x, values);
    make.output(trial, trial.op.map.y, y, result);
}

void add_case(Maker &make, int turn) {
    const Shape shape = some_shape(make, turn);
    const sfit_tensor x = make.any(shape, turn);
    const sfit_tensor x2 = make.any(shape, turn / 3);
    const bool packed = sfit_is_packed(x.storage) && sfit_is_packed(x2.storage);
    const sfit_tensor y = packed ? tensor_of(shape, SFIT_COUNTS, std::fmin(x.scale, x2.scale))
                                 : tensor_of(shape, make.real);
    Values values = make.fill(x);
    const Values more = make.fill(x2);
    Trial &trial = add_map(make, SFIT_OP_ADD, y);
    trial.place(trial.op.map.x, x, values);
    trial.place(trial.op.map.x2, x2, more);
    for (size_t i = 0; i < values.size(); i++) {
        values[i] += more[i];
    }
    make.output(trial, trial.op.map.y, y, values);
}

void reshape_case(Maker &make, int turn) {
    const Shape image = some_shape(make, turn);
    const Shape flat = {image.samples, image.steps, 1, 1,
                        image.height * image.width * image.channels};
    const bool flatten = make.coin();
    const sfit_tensor x = make.any(flatten ? image : flat, turn);
    const sfit_tensor y = tensor_of(flatten ? flat : image, x.storage, x.scale);
    const Values values = make.fill(x);
    Values result(values.size());
    for (size_t i = 0; i < values.size(); i++) {
        const Place at = place_of(tensor_of(image), i);
        const size_t j = planar_index(tensor_of(image), at, at.step);
        result[flatten ? j : i] = values[flatten ? i : j];
    }
    Trial &trial = add_map(make, SFIT_OP_RESHAPE, y);
    trial.place(trial.op.map.x, x, values);
    make.output(trial, trial.op.map.y, y, result);
}

void move_somewhere(Maker &make, sfit_position &at, int turn) {
    at.seed = 0x123456789AULL + turn;
    at.training_step = make.between(0, 9);
    at.first_sample = make.between(0, 9);
    at.first_step = make.between(0, 9);
}

double draw_for(uint64_t key, const sfit_position &at, const sfit_tensor &t, const Place &place,
                bool each_step) {
    const int64_t element = place.pixel * t.channels + place.channel;
    const sfit_draw draw =
        sfit_dropout_draw(key, element, each_step ? at.first_step + place.step : 0,
                          at.first_sample + place.sample, at.training_step);
    return sfit_uniform(draw.word[element % 4]);
}

void dropout_case(Maker &make, int turn) {
    const sfit_tensor x = make.any(some_shape(make, turn), turn);
    Trial &trial = add_map(make, SFIT_OP_DROPOUT, x);
    sfit_dropout_args &a = trial.op.dropout;
    a.over = static_cast<sfit_dropped>((turn / 3 + turn / 12) % 3);
    move_somewhere(make, trial.op.at, turn);
    a.mask_per_step = make.coin();
    a.layer = make.between(0, 9);
    a.p = make.coin() ? 0.25F : 0.5F;
    a.keep_scale = 1 / (1 - a.p);
    sfit_tensor y = x;
    y.scale *= sfit_is_packed(x.storage) ? a.keep_scale : 1;
    Values values = make.fill(x);
    trial.place(a.map.x, x, values);
    const uint64_t key = sfit_random_key(trial.op.at.seed, SFIT_RANDOM_DROPOUT, a.layer);
    for (size_t i = 0; i < values.size(); i++) {
        Place at = place_of(x, i);
        at.pixel = a.over == SFIT_DROPS_ELEMENTS ? at.pixel : 0;
        at.channel = a.over == SFIT_DROPS_SAMPLES ? 0 : at.channel;
        const double draw = draw_for(key, trial.op.at, x, at, a.mask_per_step);
        values[i] *= draw >= a.p ? a.keep_scale : 0;
    }
    make.output(trial, a.map.y, y, values);
}

void encode_case(Maker &make, int turn) {
    const Shape shape = some_shape(make, turn);
    const sfit_tensor x = tensor_of(with_steps(shape, 1));
    const sfit_tensor y = tensor_of(shape, SFIT_BITS);
    const Values rates = make.floats(count_of(x), -0.25, 1.25);
    Trial &trial = make.add(SFIT_OP_ENCODE);
    move_somewhere(make, trial.op.at, turn);
    trial.place_unaligned(trial.op.map.x, x, rates);
    const uint64_t key = sfit_random_key(trial.op.at.seed, SFIT_RANDOM_ENCODING, 0);
    Values spikes(count_of(y));
    for (size_t i = 0; i < spikes.size(); i++) {
        const Place at = place_of(y, i);
        spikes[i] = draw_for(key, trial.op.at, y, at, true) < rates[planar_index(x, at, 0)] ? 1 : 0;
    }
    make.output(trial, trial.op.map.y, y, spikes);
}

// MASK, and IMPORT with lengths. Both must make zeros of the NaNs past a sample's length.
void lengths_case(Maker &make, sfit_op_kind kind, int turn) {
    const Shape shape = some_shape(make, turn);
    const int32_t first = make.between(0, 2);
    const sfit_tensor x = tensor_of(with_steps(shape, first + shape.steps + make.between(0, 1)));
    const sfit_tensor y = tensor_of(shape, make.real);
    const Values lengths = make.lengths(shape.samples, x.steps);
    Values whole(count_of(x), NAN);
    Values window(count_of(y), NAN);
    Values result = make.fill(y);
    for (size_t i = 0; i < result.size(); i++) {
        const Place at = place_of(y, i);
        if (first + at.step < std::lround(lengths[at.sample])) {
            window[i] = whole[planar_index(x, at, first + at.step)] = result[i];
        } else {
            result[i] = 0;
        }
    }
    Trial &trial = make.add(kind);
    sfit_map_args &a = trial.op.map;
    trial.op.at.first_step = first;
    trial.place_raw(trial.op.port.lengths, Type::I32, lengths.size(), lengths);
    if (kind == SFIT_OP_IMPORT) {
        a.x_is_whole = true;
        trial.place_unaligned(a.x, x, whole);
    }
    trial.place(a.y, y, kind == SFIT_OP_MASK ? window : Values{});
    trial.expect(a.y, result, 0);
}

} // namespace

void map_cases(Maker &make) {
    for (const size_t bytes : {4, 60, 64, 1000, 70004}) {
        zero_case(make, bytes);
    }
    rate_case(make);
    for (int turn = 0; turn < 36; turn++) {
        for (const sfit_op_kind kind : {SFIT_OP_IMPORT, SFIT_OP_EXPORT, SFIT_OP_COPY}) {
            window_case(make, kind, turn);
        }
        time_case(make, SFIT_OP_REPEAT, turn);
        time_case(make, SFIT_OP_SUM_TIME, turn);
        add_case(make, turn);
        reshape_case(make, turn);
        dropout_case(make, turn);
    }
    for (int turn = 8; turn < 28; turn++) {
        for (const sfit_op_kind kind : {SFIT_OP_IMPORT, SFIT_OP_EXPORT, SFIT_OP_COPY}) {
            filters_case(make, kind, turn);
        }
        conversion_case(make, turn);
        folded_import_case(make, turn);
        folded_export_case(make, turn);
        encode_case(make, turn);
        lengths_case(make, SFIT_OP_IMPORT, turn);
        lengths_case(make, SFIT_OP_MASK, turn);
    }
}

} // namespace op_cases
