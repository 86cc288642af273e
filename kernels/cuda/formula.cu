/* Norm, formula and pool in one pass over time, forward and backward.
 *
 * A thread interprets the code for one channel of a site, place by place in its window. All of a
 * warp runs the same instruction, so choosing it never splits the warp, and the formula's registers
 * lie in local memory, where a warp's are one cache line. formula_geometry.h has the workers. */
#include "kernels/cuda/access.cuh"
#include "kernels/cuda/broadcast_sums.cuh"
#include "kernels/equations/lengths.h"
#include "kernels/equations/norm.h"

namespace {

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares the name
#define FOR_INPUTS(i) _Pragma("unroll") for (int i = 0; i < SFIT_FORMULA_INPUTS; i++)

struct formula_args {
    sfit_cell_args cell; /* whose code is the card's copy */
    sfit_position at;
    /* Only unrolled loops index these, which keeps them in the constant bank. An input has no data
     * if the op does not read it. */
    sfit_tensor x[SFIT_FORMULA_INPUTS], dx[SFIT_FORMULA_INPUTS];
    bool adds[SFIT_FORMULA_INPUTS];
    sfit_cuda_formula_grid grid;
    int first, end, window; /* the steps that the op runs; the places */
    bool replays, only_sums, learns;
    double *partials;
    int64_t partials_at[SFIT_FORMULA_PARAMETERS];
    float *held; /* [sfit_cuda_place_floats][window][threads] */
};

/* A thread, at the site that it has come to. */
struct worker {
    const formula_args &args;
    const sfit_formula *f;
    float *registers;
    int channel;
    int64_t stripe;
    sfit_spot site;

    [[nodiscard]] SFIT_DEVICE_FUNCTION bool has_channel() const {
        return channel < args.cell.y.channels;
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION float &bank(sfit_bank which, int index = 0) const {
        return registers[f->bank[which] + index];
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION float &held(int64_t which, int place) const {
        const sfit_cuda_formula_grid &grid = args.grid;
        const int64_t threads =
            grid.tiles * grid.sample_stripes * grid.pixel_stripes * SFIT_FORMULA_LANES;
        return args.held[(which * args.window + place) * threads + thread_in_grid()];
    }

    /* The states that a step began with and, after them, its output if a maximum needs that. */
    [[nodiscard]] SFIT_DEVICE_FUNCTION float &history(int step, int which, int place) const {
        const int64_t each = f->states + (args.cell.pooling == SFIT_POOL_MAX ? 1 : 0);
        return held(f->states + f->inputs + (step - args.first) * each + which, place);
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION sfit_spot neuron(int64_t step, int place) const {
        const int across = args.cell.pool_size[1];
        return {site.sample, step, site.row * args.cell.pool_size[0] + place / across,
                site.column * across + place % across};
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION int64_t y_row(int step) const {
        return sfit_row_serving(&args.cell.y, {site.sample, step, site.row, site.column});
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION float load(const sfit_tensor &t, sfit_spot spot) const {
        const int channels = args.cell.y.channels;
        return load_one(t, sfit_row_serving(&t, spot),
                        t.channels == channels ? channel : channel / (channels / t.channels));
    }

    SFIT_DEVICE_FUNCTION void store(const sfit_tensor &t, int64_t row, float value) const {
        store_real<odd_rows>(t, row * t.channels + channel, 1, {{value}});
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION float of_channel(const sfit_tensor &t,
                                                        int64_t row = 0) const {
        return static_cast<const float *>(t.data)[row * args.cell.y.channels + channel];
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION int group(int step) const {
        return args.cell.per_step ? step : 0;
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION bool is_alive(int step) const {
        return step <
               sfit_steps_alive(args.cell.lengths.data, site.sample, args.at.first_step, args.end);
    }
};

template <typename Visit>
SFIT_DEVICE_FUNCTION void for_sites(const formula_args &args, const Visit &visit) {
    const sfit_cuda_formula_grid &grid = args.grid;
    const sfit_tensor &y = args.cell.y;
    const int64_t warp = thread_in_grid() / SFIT_FORMULA_LANES;
    float registers[SFIT_FORMULA_REGISTERS];
    worker w = {args,
                args.cell.formula.code,
                registers,
                static_cast<int>(warp % grid.tiles * SFIT_FORMULA_LANES +
                                 thread_in_grid() % SFIT_FORMULA_LANES),
                warp / grid.tiles,
                {}};
    if (w.stripe >= grid.sample_stripes * grid.pixel_stripes) {
        return;
    }
    sfit_load_constants(w.f, registers);
    for (int64_t sample = w.stripe / grid.pixel_stripes; sample < y.samples;
         sample += grid.sample_stripes) {
        for (int64_t pixel = w.stripe % grid.pixel_stripes; pixel < sfit_pixels(&y);
             pixel += grid.pixel_stripes) {
            w.site = {sample, 0, static_cast<int>(pixel / y.width),
                      static_cast<int>(pixel % y.width)};
            visit(w);
        }
    }
}

/* Fills the inputs, the time and the coefficients. Returns the norm's xhat. */
SFIT_DEVICE_FUNCTION float load_sources(const worker &w, int step, int place) {
    const sfit_cell_args &cell = w.args.cell;
    sfit_spot spot = w.neuron(step, place);
    FOR_INPUTS(i) {
        if (w.args.x[i].data) {
            w.bank(SFIT_BANK_INPUT, i) = w.load(w.args.x[i], spot);
        }
    }
    w.bank(SFIT_BANK_TIME) = static_cast<float>(w.args.at.first_step + step);
    spot.sample = 0;
    for (int at = 0; at < w.f->coefficients; at++) {
        const sfit_coefficient &coefficient = w.f->coefficient[at];
        sfit_tensor values = sfit_part_shape(&coefficient.part);
        values.data = static_cast<float *>(cell.formula.table.data) + coefficient.part.offset;
        spot.step = sfit_min(w.args.at.first_step + step, values.steps - 1);
        w.registers[coefficient.to] = w.load(values, spot);
    }
    if (!cell.has_norm) {
        return 0.0F;
    }
    float &x = w.bank(SFIT_BANK_INPUT);
    const float xhat = sfit_norm_standardize(x, w.of_channel(cell.statistics, 2 * w.group(step)),
                                             w.of_channel(cell.statistics, 2 * w.group(step) + 1));
    x = sfit_norm_apply(xhat, w.of_channel(cell.gamma), w.of_channel(cell.beta));
    return xhat;
}

/* A tensor of states has them where others have steps. Without data they are `otherwise`, or 0. */
SFIT_DEVICE_FUNCTION void hold_states(const worker &w, const sfit_tensor &states,
                                      const float *otherwise) {
    for (int place = 0; place < w.args.window; place++) {
        for (int at = 0; at < w.f->states; at++) {
            const float absent = otherwise ? otherwise[at] : 0.0F;
            w.held(at, place) = states.data ? w.load(states, w.neuron(at, place)) : absent;
        }
    }
}

SFIT_DEVICE_FUNCTION void store_states(const worker &w, const sfit_tensor &states) {
    for (int place = 0; states.data && place < w.args.window; place++) {
        for (int at = 0; at < w.f->states; at++) {
            w.store(states, sfit_row_serving(&states, w.neuron(at, place)), w.held(at, place));
        }
    }
}

/* Forward and replay both come here, so they agree to the bit. Returns the output. */
SFIT_DEVICE_FUNCTION float advance(const worker &w, int step, int place) {
    (void)load_sources(w, step, place);
    for (int at = 0; at < w.f->states; at++) {
        w.bank(SFIT_BANK_STATE, at) = w.held(at, place);
    }
    sfit_run_code(w.f, w.f->step, w.registers);
    for (int at = 0; at < w.f->states; at++) {
        w.held(at, place) = w.bank(SFIT_BANK_NEXT, at);
    }
    return w.bank(SFIT_BANK_OUTPUT);
}

/* ---- Forward ------------------------------------------------------------------------------- */

SFIT_DEVICE_FUNCTION float pooled_step(const worker &w, int step, unsigned &fired) {
    const bool takes_maximum = w.args.cell.pooling == SFIT_POOL_MAX;
    const bool counts = w.args.cell.fired.data && w.is_alive(step);
    float y = 0.0F;
    for (int place = 0; place < w.args.window; place++) {
        const float output = advance(w, step, place);
        y = place == 0 ? output : sfit_select(takes_maximum, sfit_greater(y, output), y + output);
        fired += counts ? static_cast<unsigned>(rintf(fmaxf(w.bank(SFIT_BANK_FIRED), 0.0F))) : 0U;
    }
    return takes_maximum ? y : y * (1.0F / static_cast<float>(w.args.window));
}

/* The whole warp must call this. */
SFIT_DEVICE_FUNCTION void store_output(const worker &w, int step, float value) {
    const sfit_tensor &y = w.args.cell.y;
    if (y.storage == SFIT_BITS) {
        unsigned word = value != 0.0F ? 1U << (w.channel % SFIT_FORMULA_LANES) : 0U;
        for (int distance = 1; distance < SFIT_FORMULA_LANES; distance *= 2) {
            word |= exchange(word, distance);
        }
        if (w.channel % SFIT_FORMULA_LANES == 0) {
            static_cast<uint32_t *>(y.data)[w.y_row(step) * row_words(y) + w.channel / 32] = word;
        }
    } else if (y.storage == SFIT_COUNTS && w.has_channel()) {
        static_cast<uint8_t *>(y.data)[w.y_row(step) * y.channels + w.channel] =
            static_cast<uint8_t>(rintf(fmaxf(value * (1.0F / y.scale), 0.0F)));
    } else if (w.has_channel()) {
        w.store(y, w.y_row(step), value);
    }
}

SFIT_KERNEL formula_kernel(const formula_args args) {
    unsigned fired = 0;
    for_sites(args, [&](const worker &w) {
        if (w.has_channel()) {
            hold_states(w, args.cell.state_in, w.f->start);
        }
        for (int step = args.first; step < args.end; step++) {
            store_output(w, step, w.has_channel() ? pooled_step(w, step, fired) : 0.0F);
        }
        if (w.has_channel()) {
            store_states(w, args.cell.state_out);
        }
    });
    if (args.cell.fired.data) {
        add_count(args.cell.fired.data, fired);
    }
}

/* ---- Backward ------------------------------------------------------------------------------ */

/* Only a maximum needs the last step to be run. */
SFIT_DEVICE_FUNCTION void replay(const worker &w) {
    const bool takes_maximum = w.args.cell.pooling == SFIT_POOL_MAX;
    hold_states(w, w.args.cell.state_in, w.f->start);
    for (int step = w.args.first; step < w.args.end; step++) {
        for (int place = 0; place < w.args.window; place++) {
            for (int at = 0; at < w.f->states; at++) {
                w.history(step, at, place) = w.held(at, place);
            }
            const bool runs = takes_maximum || step + 1 < w.args.end;
            const float output = runs ? advance(w, step, place) : 0.0F;
            if (takes_maximum) {
                w.history(step, w.f->states, place) = output;
            }
        }
    }
}

SFIT_DEVICE_FUNCTION int first_maximum(const worker &w, int step) {
    int first = 0;
    for (int place = 1; place < w.args.window; place++) {
        if (w.history(step, w.f->states, place) > w.history(step, w.f->states, first)) {
            first = place;
        }
    }
    return first;
}

/* Leaves the gradients in the registers. Returns the norm's xhat. */
SFIT_DEVICE_FUNCTION float retreat(const worker &w, int step, int place, float dy) {
    const sfit_cell_args &cell = w.args.cell;
    const bool is_cut = sfit_neuron_is_cut_after(w.args.at.first_step + step, cell.truncate);
    const float xhat = load_sources(w, step, place);
    for (int at = 0; at < w.f->states; at++) {
        w.bank(SFIT_BANK_STATE, at) = w.args.replays ? w.history(step, at, place) : 0.0F;
        w.bank(SFIT_BANK_D_NEXT, at) = is_cut ? 0.0F : w.held(at, place);
    }
    w.bank(SFIT_BANK_D_FIRED) = 0.0F; /* which may be the next one's register */
    w.bank(SFIT_BANK_D_OUTPUT) = dy;
    if (cell.rate_gradient.data && w.is_alive(step)) {
        w.bank(SFIT_BANK_D_FIRED) += *static_cast<const float *>(cell.rate_gradient.data);
    }
    sfit_run_code(w.f, w.f->back, w.registers);
    for (int at = 0; at < w.f->states; at++) {
        w.held(at, place) = w.bank(SFIT_BANK_D_STATE, at);
    }
    return xhat;
}

SFIT_DEVICE_FUNCTION void add_norm_sums(const worker &w, int step, float xhat) {
    const int64_t channels = w.args.cell.y.channels;
    const int64_t groups = w.args.cell.per_step ? w.args.cell.y.steps : 1;
    double *sums = w.args.partials + (w.stripe * groups + w.group(step)) * 2 * channels + w.channel;
    sums[0] += static_cast<double>(w.bank(SFIT_BANK_D_INPUT));
    sums[channels] += static_cast<double>(w.bank(SFIT_BANK_D_INPUT) * xhat);
}

SFIT_DEVICE_FUNCTION void go_back_through_norm(const worker &w, int step, float xhat) {
    const sfit_cell_args &cell = w.args.cell;
    float means[2] = {};
    if (cell.sums.data) {
        const double *sums = static_cast<const double *>(cell.sums.data) +
                             static_cast<int64_t>(w.group(step)) * 2 * cell.y.channels + w.channel;
        const double share = sfit_norm_share(&cell, &w.args.at, step);
        means[0] = static_cast<float>(sums[0] * share);
        means[1] = static_cast<float>(sums[cell.y.channels] * share);
    }
    const float slope =
        w.of_channel(cell.gamma) * w.of_channel(cell.statistics, 2 * w.group(step) + 1);
    float &d = w.bank(SFIT_BANK_D_INPUT);
    d = sfit_norm_backward(d, xhat, means[0], means[1], slope);
}

/* An input of one step gets the sum over time. */
SFIT_DEVICE_FUNCTION void store_input_gradients(const worker &w, int step, int place) {
    const sfit_spot spot = w.neuron(step, place);
    FOR_INPUTS(i) {
        const sfit_tensor &dx = w.args.dx[i];
        if (!dx.data) {
            continue;
        }
        float gradient = w.bank(SFIT_BANK_D_INPUT, i);
        if (dx.steps == 1) {
            float &total = w.held(w.f->states + i, place);
            gradient = total = step + 1 < w.args.end ? total + gradient : gradient;
        }
        if (dx.steps > 1 || step == w.args.first) {
            w.store(dx, sfit_row_serving(&dx, spot),
                    w.args.adds[i] ? w.load(dx, spot) + gradient : gradient);
        }
    }
}

SFIT_DEVICE_FUNCTION void add_parameter_gradients(const worker &w, int step, int place) {
    const formula_args &args = w.args;
    const sfit_spot spot = w.neuron(step, place);
    const int64_t width = static_cast<int64_t>(args.cell.y.width) * args.cell.pool_size[1];
    for (int at = 0; at < w.f->parameters; at++) {
        const sfit_formula_parameter &parameter = w.f->parameter[at];
        if (!parameter.learns) {
            continue;
        }
        int64_t row = w.stripe / args.grid.pixel_stripes;
        if (parameter.part.extent[SFIT_BY_STEP] > 1) {
            row = row * (args.end - args.first) + step - args.first;
        }
        row = sfit_varies_by_place(&parameter.part)
                  ? row * sfit_pixels(&args.cell.y) * args.window + spot.row * width + spot.column
                  : row * args.grid.pixel_stripes + w.stripe % args.grid.pixel_stripes;
        args.partials[args.partials_at[at] + row * args.cell.y.channels + w.channel] +=
            static_cast<double>(w.bank(SFIT_BANK_D_PARAMETER, at));
    }
}

SFIT_DEVICE_FUNCTION void step_back(const worker &w, int step) {
    const formula_args &args = w.args;
    const bool takes_maximum = args.cell.pooling == SFIT_POOL_MAX;
    const int winner = takes_maximum ? first_maximum(w, step) : 0;
    const float dy = load_one(args.cell.y, w.y_row(step), w.channel);
    for (int place = 0; place < args.window; place++) {
        const float share = takes_maximum ? sfit_select(place == winner, dy, 0.0F)
                                          : 1.0F / static_cast<float>(args.window) * dy;
        const float xhat = retreat(w, step, place, share);
        if (args.only_sums) {
            add_norm_sums(w, step, xhat);
            continue;
        }
        if (args.cell.has_norm) {
            go_back_through_norm(w, step, xhat);
        }
        store_input_gradients(w, step, place);
        if (args.learns) {
            add_parameter_gradients(w, step, place);
        }
    }
}

SFIT_KERNEL formula_backward_kernel(const formula_args args) {
    for_sites(args, [&](const worker &w) {
        if (!w.has_channel()) {
            return;
        }
        if (args.replays) {
            replay(w);
        }
        hold_states(w, args.cell.carry, nullptr);
        for (int step = args.end - 1; step >= args.first; step--) {
            step_back(w, step);
        }
        if (!args.only_sums) {
            store_states(w, args.cell.carry);
        }
    });
}

/* ---- Launching ----------------------------------------------------------------------------- */

struct clear_task {
    double *sums;

    SFIT_DEVICE_FUNCTION void operator()(int64_t index) const {
        sums[index] = 0.0;
    }
};

struct total_task {
    const double *partials;
    double *totals;

    [[nodiscard]] SFIT_DEVICE_FUNCTION double term(int64_t element) const {
        return partials[element];
    }

    SFIT_DEVICE_FUNCTION void put(int64_t element, double sum) const {
        totals[element] += sum;
    }
};

/* From a parameter's partial sums to the op's steps of its part of the table. */
broadcast partials_of(const sfit_op *op, const sfit_cuda_formula_grid &grid, int32_t index) {
    const sfit_table_part &part = op->cell.formula.code->parameter[index].part;
    const sfit_tensor neurons = sfit_formula_neurons(&op->cell);
    const bool by_place = sfit_varies_by_place(&part);
    return {grid.sample_stripes,
            sfit_cuda_partial_steps(op, index),
            {by_place ? neurons.height : static_cast<int>(grid.pixel_stripes),
             by_place ? neurons.width : 1, neurons.channels},
            {part.extent[SFIT_BY_ROW], part.extent[SFIT_BY_COLUMN], part.extent[SFIT_BY_CHANNEL]}};
}

formula_args formula_args_for(const sfit_op *op) {
    const sfit_cell_args &cell = op->cell;
    const sfit_formula *f = cell.formula.code;
    formula_args args = {};
    args.cell = cell;
    args.cell.formula.code = reinterpret_cast<const sfit_formula *>(
        static_cast<const char *>(cell.formula.table.data) + sfit_formula_copy_offset(f));
    args.cell.fired.data = op->at.replay ? nullptr : cell.fired.data;
    args.at = op->at;
    for (int32_t at = 0; at < f->inputs; at++) {
        if ((sfit_formula_reads(op) >> at & 1U) != 0) {
            args.x[at] = *sfit_formula_input(&cell, at);
        }
        args.dx[at] = *sfit_formula_input_gradient(&cell, at);
        args.adds[at] = sfit_formula_adds(op, at);
    }
    args.grid = sfit_cuda_formula_grid_for(op);
    args.first = cell.formula.first_step;
    args.end = args.first + sfit_formula_steps(&cell);
    args.window = sfit_cell_window(&cell);
    args.replays = sfit_formula_replays(op);
    args.only_sums = op->kind == SFIT_OP_FORMULA_SUMS;
    args.learns = sfit_formula_learns(op);
    args.partials = static_cast<double *>(op->scratch.data);
    return args;
}

cudaError_t total_parameter_gradients(const sfit_op *op, const formula_args &args,
                                      cudaStream_t stream) {
    const sfit_formula *f = op->cell.formula.code;
    for (int32_t at = 0; args.learns && at < f->parameters; at++) {
        const sfit_table_part &part = f->parameter[at].part;
        const int64_t steps = part.extent[SFIT_BY_STEP];
        const int64_t first = steps > 1 ? op->at.first_step + args.first : 0;
        double *totals = static_cast<double *>(op->cell.formula.gradients.data) + part.offset +
                         first * (sfit_part_elements(&part) / steps);
        SFIT_LAUNCH_TRY(
            launch_broadcast_sums(total_task{args.partials + args.partials_at[at], totals},
                                  partials_of(op, args.grid, at), stream));
    }
    return cudaSuccess;
}

} // namespace

cudaError_t sfit_cuda_formula(const sfit_op *op, cudaStream_t stream) {
    if (sfit_formula_is_logic(op)) {
        return sfit_cuda_formula_logic(op, stream);
    }
    formula_args args = formula_args_for(op);
    const int64_t stripes = args.grid.sample_stripes * args.grid.pixel_stripes;
    const int64_t norm_sums = sfit_cuda_formula_norm_sums(op) * op->cell.y.channels;
    int64_t doubles = stripes * norm_sums;
    for (int32_t at = 0; at < op->cell.formula.code->parameters; at++) {
        const broadcast shape = partials_of(op, args.grid, at);
        args.partials_at[at] = doubles;
        doubles += shape.copies * shape.frames * shape.large[0] * shape.large[1] * shape.large[2];
    }
    args.held = reinterpret_cast<float *>(args.partials + doubles);
    SFIT_LAUNCH_TRY(launch_each(doubles, stream, clear_task{args.partials}));
    const int64_t blocks = sfit_ceil_div(args.grid.tiles * stripes * SFIT_FORMULA_LANES, THREADS);
    SFIT_LAUNCH_TRY(
        launch_blocks(op->kind == SFIT_OP_FORMULA ? formula_kernel : formula_backward_kernel,
                      blocks, stream, args));
    return args.only_sums
               ? add_stripes(args.partials, stripes, norm_sums, op->cell.sums.data, stream)
               : total_parameter_gradients(op, args, stream);
}
