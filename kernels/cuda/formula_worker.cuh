/* What a formula's forward and backward kernels share: a thread's way through its neurons, and the
 * step forward.
 *
 * A *site* is a pixel of y in one sample, and a *place* one neuron of its pool window. A thread
 * takes a place through all of time before the next, so the states stay in the formula's registers.
 * formula_geometry.h shares out the sites. */
#ifndef SFIT_KERNELS_CUDA_FORMULA_WORKER_CUH
#define SFIT_KERNELS_CUDA_FORMULA_WORKER_CUH

#include "kernels/cuda/formula_registers.cuh"
#include "kernels/equations/lengths.h"
#include "kernels/equations/norm.h"

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares the name
#define SFIT_FOR_INPUTS(i) _Pragma("unroll") for (int i = 0; i < SFIT_FORMULA_INPUTS; i++)

/* What every step needs of a formula, among the kernel's arguments, where it costs no load. */
struct formula_outline {
    int states, parameters, coefficients, registers;
    int bank[SFIT_BANKS];
    sfit_code step, back;
    bool back_replays, reads_time;
    uint64_t changing; /* bit i: coefficient i varies from step to step */
};

struct formula_args {
    sfit_cell_args cell; /* whose code is the card's copy */
    sfit_position at;
    formula_outline f;
    /* Only unrolled loops index these, which keeps them in the constant bank. An input has no data
     * if the op does not read it. */
    sfit_tensor x[SFIT_FORMULA_INPUTS];
    sfit_cuda_formula_grid grid;
    int first, end, window; /* the steps that the op runs; the places */
    stored_four *held;      /* [sfit_cuda_held_values][threads] */
    stored_four *registers; /* [warps][rows][32], if shared memory is too small for them */
};

/* The norm's constants for a thread's channels. */
struct worker_norm {
    four gamma, beta, mean, inverse_deviation;
    int group;
};

class formula_worker {
  public:
    const formula_args &args;
    const register_file registers;
    const int stripe, channel, count;
    worker_norm norm = {{}, {}, {}, {}, -1};
    sfit_spot site = {}, neuron = {};

    SFIT_DEVICE_FUNCTION explicit formula_worker(const formula_args &given)
        : args(given), registers(registers_of_warp(given)), stripe(thread() / row_threads()),
          channel(thread() % row_threads() * odd_rows::width),
          count(channels_from<odd_rows>(channel, given.cell.y.channels)) {
        for (int at = 0; at < code()->constants; at++) {
            registers.set(code()->constant[at].to, all_equal<odd_rows>(code()->constant[at].value));
        }
        if (args.cell.has_norm) {
            norm.gamma = of_channels(args.cell.gamma, 0);
            norm.beta = of_channels(args.cell.beta, 0);
        }
    }

    /* Calls visit(exists) with `site` set, equally often in every thread. */
    template <typename Visit>
    SFIT_DEVICE_FUNCTION void for_sites(const Visit &visit) {
        const sfit_tensor &y = args.cell.y;
        const auto pixel_stripes = static_cast<int>(args.grid.pixel_stripes);
        const int own_sample = stripe / pixel_stripes;
        for (int64_t samples = 0; samples < y.samples; samples += args.grid.sample_stripes) {
            for (int64_t pixels = 0; pixels < sfit_pixels(&y); pixels += pixel_stripes) {
                const auto pixel = static_cast<unsigned>(pixels + stripe % pixel_stripes);
                const auto width = static_cast<unsigned>(y.width);
                site = {samples + own_sample, 0, static_cast<int>(pixel / width),
                        static_cast<int>(pixel % width)};
                visit(own_sample < args.grid.sample_stripes && site.sample < y.samples &&
                      site.row < y.height);
            }
        }
    }

    SFIT_DEVICE_FUNCTION void go_to(int place) {
        const int across = args.cell.pool_size[1];
        neuron = {site.sample, 0, site.row * args.cell.pool_size[0] + place / across,
                  site.column * across + place % across};
        load_coefficients(~args.f.changing, 0);
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION const sfit_formula *code() const {
        return args.cell.formula.code;
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION stored_four &held(int64_t which) const {
        return args.held[which * args.grid.threads + thread()];
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION int64_t row_in(const sfit_tensor &t, int step) const {
        return sfit_row_serving(&t, {neuron.sample, step, neuron.row, neuron.column});
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION int64_t y_row(int step) const {
        return sfit_row_serving(&args.cell.y, {site.sample, step, site.row, site.column});
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION int group(int step) const {
        return args.cell.per_step ? step : 0;
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION bool is_alive(int step) const {
        return step <
               sfit_steps_alive(args.cell.lengths.data, site.sample, args.at.first_step, args.end);
    }

    /* A tensor of states has them where others have steps. Without data they are `otherwise`, or
     * 0. */
    SFIT_DEVICE_FUNCTION void load_states(sfit_bank to, const sfit_tensor &states,
                                          const float *otherwise) const {
#pragma unroll 1
        for (int at = 0; at < args.f.states; at++) {
            registers.set(args.f.bank[to] + at,
                          states.data ? of_channels(states, row_in(states, at))
                                      : all_equal<odd_rows>(otherwise ? otherwise[at] : 0.0F));
        }
    }

    SFIT_DEVICE_FUNCTION void store_states(sfit_bank from, const sfit_tensor &states) const {
#pragma unroll 1
        for (int at = 0; states.data && at < args.f.states; at++) {
            store_floats<odd_rows>(states.data, row_in(states, at) * states.channels + channel,
                                   count, registers.get(args.f.bank[from] + at));
        }
    }

    /* Fills the inputs, the time and the coefficients that change. Returns the norm's xhat. */
    SFIT_DEVICE_FUNCTION four load_sources(int step) {
        SFIT_FOR_INPUTS(i) {
            if (args.x[i].data && (i > 0 || !args.cell.has_norm)) {
                load(args.f.bank[SFIT_BANK_INPUT] + i, args.x[i], row_in(args.x[i], step));
            }
        }
        if (args.f.reads_time) {
            registers.set(args.f.bank[SFIT_BANK_TIME],
                          all_equal<odd_rows>(static_cast<float>(args.at.first_step + step)));
        }
        if (args.f.changing != 0) {
            load_coefficients(args.f.changing, step);
        }
        return args.cell.has_norm ? load_through_norm(step) : four{};
    }

    /* Forward and replay both come here, so they agree to the bit. Returns the output. */
    SFIT_DEVICE_FUNCTION four advance(int step) {
        (void)load_sources(step);
        registers.run(code(), args.f.step);
        registers.copy(args.f.bank[SFIT_BANK_STATE], args.f.bank[SFIT_BANK_NEXT], args.f.states);
        return registers.get(args.f.bank[SFIT_BANK_OUTPUT]);
    }

  private:
    /* A block is one warp, so that as many run at once as shared memory allows. */
    static SFIT_DEVICE_FUNCTION int thread() {
        return static_cast<int>(blockIdx.x * SFIT_CUDA_WARP + threadIdx.x);
    }

    static SFIT_DEVICE_FUNCTION stored_four *registers_of_warp(const formula_args &given) {
        const int64_t before = int64_t{blockIdx.x} * given.grid.register_rows * SFIT_CUDA_WARP;
        return given.registers ? given.registers + before
                               : static_cast<stored_four *>(shared_memory_of_launch());
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION int row_threads() const {
        return static_cast<int>(args.grid.row_threads);
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION four of_channels(const sfit_tensor &floats,
                                                        int64_t row) const {
        return load_each<odd_rows>(floats.data, row * args.cell.y.channels + channel, count);
    }

    /* Each of the tensor's channels may serve a run of the neurons'. */
    SFIT_DEVICE_FUNCTION void load(int to, const sfit_tensor &t, int64_t row) const {
        if (t.channels == args.cell.y.channels) {
            registers.set(to, load_any<odd_rows>(t, row, channel, count));
            return;
        }
        const int run = args.cell.y.channels / t.channels;
#pragma unroll 1
        for (int i = 0; i < odd_rows::width; i++) {
            registers.one(to, i) = i < count ? load_one(t, row, (channel + i) / run) : 0.0F;
        }
    }

    SFIT_DEVICE_FUNCTION void load_coefficients(uint64_t which, int step) const {
#pragma unroll 1
        for (int at = 0; at < args.f.coefficients; at++) {
            if ((which >> at & 1U) != 0) {
                const sfit_coefficient &coefficient = code()->coefficient[at];
                sfit_tensor table = sfit_part_shape(&coefficient.part);
                table.data =
                    static_cast<float *>(args.cell.formula.table.data) + coefficient.part.offset;
                const int64_t own_step = sfit_min(args.at.first_step + step, table.steps - 1);
                load(coefficient.to, table,
                     sfit_row_serving(&table, {0, own_step, neuron.row, neuron.column}));
            }
        }
    }

    SFIT_DEVICE_FUNCTION four load_through_norm(int step) {
        const four z = load_any<odd_rows>(args.x[0], row_in(args.x[0], step), channel, count);
        if (norm.group != group(step)) {
            norm.group = group(step);
            norm.mean = of_channels(args.cell.statistics, 2 * norm.group);
            norm.inverse_deviation = of_channels(args.cell.statistics, 2 * norm.group + 1);
        }
        four xhat;
        four x;
        SFIT_FOR_FOUR(i) {
            xhat.at[i] =
                sfit_norm_standardize(z.at[i], norm.mean.at[i], norm.inverse_deviation.at[i]);
            x.at[i] = sfit_norm_apply(xhat.at[i], norm.gamma.at[i], norm.beta.at[i]);
        }
        registers.set(args.f.bank[SFIT_BANK_INPUT], x);
        return xhat;
    }
};

/* ---- Launching ----------------------------------------------------------------------------- */

static inline formula_outline outline_of(const sfit_formula *f) {
    formula_outline outline = {f->states, f->parameters, f->coefficients, f->registers,  {},
                               f->step,   f->back,       f->back_replays, f->reads_time, 0};
    for (int bank = 0; bank < SFIT_BANKS; bank++) {
        outline.bank[bank] = f->bank[bank];
    }
    for (int at = 0; at < f->coefficients; at++) {
        outline.changing |=
            f->coefficient[at].part.extent[SFIT_BY_STEP] > 1 ? UINT64_C(1) << at : 0;
    }
    return outline;
}

/* Scratch begins with the held values and any registers. Partial sums follow, at formula_sums. */
static inline formula_args formula_args_for(const sfit_op *op) {
    const sfit_cell_args &cell = op->cell;
    const sfit_formula *f = cell.formula.code;
    formula_args args = {};
    args.cell = cell;
    args.cell.formula.code = reinterpret_cast<const sfit_formula *>(
        static_cast<const char *>(cell.formula.table.data) + sfit_formula_copy_offset(f));
    args.cell.fired.data = op->at.replay ? nullptr : cell.fired.data;
    args.at = op->at;
    args.f = outline_of(f);
    for (int32_t at = 0; at < f->inputs; at++) {
        if ((sfit_formula_reads(op) >> at & 1U) != 0) {
            args.x[at] = *sfit_formula_input(&cell, at);
        }
    }
    args.grid = sfit_cuda_formula_grid_for(op);
    args.first = cell.formula.first_step;
    args.end = args.first + sfit_formula_steps(&cell);
    args.window = sfit_cell_window(&cell);
    args.held = static_cast<stored_four *>(op->scratch.data);
    if (!args.grid.registers_are_shared) {
        args.registers = args.held + sfit_cuda_held_values(op) * args.grid.threads;
    }
    return args;
}

static inline double *formula_sums(const sfit_op *op, const formula_args &args) {
    return reinterpret_cast<double *>(args.held + sfit_cuda_scratch_values(op) * args.grid.threads);
}

template <typename Args>
static cudaError_t launch_workers(void (*kernel)(Args), const Args &args, cudaStream_t stream) {
    const sfit_cuda_formula_grid &grid = args.grid;
    const int64_t rows = grid.registers_are_shared ? grid.register_rows : 0;
    return launch_kernel(kernel, static_cast<unsigned>(grid.threads / SFIT_CUDA_WARP),
                         SFIT_CUDA_WARP, stream, args, rows * SFIT_CUDA_WARP * sizeof(stored_four));
}

#endif
