/* Norm, formula and pool in one pass over time, backward. See formula_worker.cuh.
 *
 * A place is replayed, which leaves each step's states in scratch, and then walked back. Under a
 * maximum all of a window's places are run once before that, to find each step's winner. */
#include "kernels/cuda/broadcast_sums.cuh"
#include "kernels/cuda/formula_worker.cuh"

namespace {

struct backward_args : formula_args {
    sfit_tensor dx[SFIT_FORMULA_INPUTS];
    bool adds[SFIT_FORMULA_INPUTS];
    bool only_sums;
    uint32_t learning, by_step; /* a bit for each parameter */
    double *partials;
    int64_t partials_at[SFIT_FORMULA_PARAMETERS];
};

class backward_worker : public formula_worker {
  public:
    SFIT_DEVICE_FUNCTION explicit backward_worker(const backward_args &given)
        : formula_worker(given), more(given) {}

    /* Visits below 0 look for the winners. */
    SFIT_DEVICE_FUNCTION void run_site() {
#pragma unroll 1
        for (int visit = takes_maximum() ? -args.window : 0; visit < args.window; visit++) {
            const int place = visit < 0 ? visit + args.window : visit;
            go_to(place);
            if (visit < 0 || args.f.back_replays) {
                replay(place, visit < 0);
            }
            if (visit >= 0) {
                go_back(place);
            }
        }
    }

  private:
    [[nodiscard]] SFIT_DEVICE_FUNCTION bool takes_maximum() const {
        return args.cell.pooling == SFIT_POOL_MAX;
    }

    /* A step holds its greatest output and the place of that, under a maximum, then its states. */
    [[nodiscard]] SFIT_DEVICE_FUNCTION stored_four &of_step(int step, int which) const {
        return held(int64_t{which} * (args.end - args.first) + step - args.first);
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION stored_four &history(int step, int state) const {
        return of_step(step, (takes_maximum() ? SFIT_FORMULA_WINNER_VALUES : 0) + state);
    }

    SFIT_DEVICE_FUNCTION void compete(int step, int place, const four &output) const {
        stored_four best = {output};
        stored_four winner = {};
        if (place > 0) {
            best = of_step(step, 0);
            winner = of_step(step, 1);
            SFIT_FOR_FOUR(i) {
                const bool wins = output.at[i] > best.value.at[i];
                best.value.at[i] = wins ? output.at[i] : best.value.at[i];
                winner.value.at[i] = wins ? static_cast<float>(place) : winner.value.at[i];
            }
        }
        of_step(step, 0) = best;
        of_step(step, 1) = winner;
    }

    /* Only a search for winners needs the last step to be run. */
    SFIT_DEVICE_FUNCTION void replay(int place, bool competes) {
        load_states(SFIT_BANK_STATE, args.cell.state_in, code()->start);
        for (int step = args.first; step < args.end; step++) {
#pragma unroll 1
            for (int at = 0; !competes && at < args.f.states; at++) {
                history(step, at) = stored_four{registers.get(args.f.bank[SFIT_BANK_STATE] + at)};
            }
            const four output = competes || step + 1 < args.end ? advance(step) : four{};
            if (competes) {
                compete(step, place, output);
            }
        }
    }

    [[nodiscard]] SFIT_DEVICE_FUNCTION four output_gradient(int step, int place) const {
        four dy = load_any<odd_rows>(args.cell.y, y_row(step), channel, count);
        const stored_four winner = takes_maximum() ? of_step(step, 1) : stored_four{};
        SFIT_FOR_FOUR(i) {
            const bool won = winner.value.at[i] == static_cast<float>(place);
            dy.at[i] = takes_maximum() ? sfit_select(won, dy.at[i], 0.0F)
                                       : 1.0F / static_cast<float>(args.window) * dy.at[i];
        }
        return dy;
    }

    SFIT_DEVICE_FUNCTION void load_gradients(int step, const four &dy) const {
        const int *bank = args.f.bank;
        const bool is_cut = sfit_neuron_is_cut_after(args.at.first_step + step, args.cell.truncate);
#pragma unroll 1
        for (int at = 0; is_cut && at < args.f.states; at++) {
            registers.set(bank[SFIT_BANK_D_NEXT] + at, {});
        }
        const auto *of_rate = static_cast<const float *>(args.cell.rate_gradient.data);
        four d_fired = all_equal<odd_rows>(of_rate && is_alive(step) ? *of_rate : 0.0F);
        if (bank[SFIT_BANK_D_FIRED] == bank[SFIT_BANK_D_OUTPUT]) {
            add_to(d_fired, dy);
        } else {
            registers.set(bank[SFIT_BANK_D_OUTPUT], dy);
        }
        registers.set(bank[SFIT_BANK_D_FIRED], d_fired);
    }

    /* Leaves the gradients in the registers. Returns the norm's xhat. */
    SFIT_DEVICE_FUNCTION four retreat(int step, int place) {
        const int *bank = args.f.bank;
        const four dy = output_gradient(step, place);
        const four xhat = load_sources(step);
#pragma unroll 1
        for (int at = 0; args.f.back_replays && at < args.f.states; at++) {
            const stored_four state = history(step, at);
            registers.set(bank[SFIT_BANK_STATE] + at, state.value);
        }
        load_gradients(step, dy);
        registers.run(code(), args.f.back);
        registers.copy(bank[SFIT_BANK_D_NEXT], bank[SFIT_BANK_D_STATE], args.f.states);
        return xhat;
    }

    /* A place's steps are summed in fp32, and the places in double. */
    SFIT_DEVICE_FUNCTION void add_partial(int64_t element, const four &sum) const {
        double *partial = more.partials + element + channel;
        SFIT_FOR_FOUR(i) {
            if (i < count) {
                partial[i] += static_cast<double>(sum.at[i]);
            }
        }
    }

    SFIT_DEVICE_FUNCTION void add_norm_sums(int step, const four &xhat) {
        const four d = registers.get(args.f.bank[SFIT_BANK_D_INPUT]);
        SFIT_FOR_FOUR(i) {
            over_time[0].at[i] += d.at[i];
            over_time[1].at[i] += d.at[i] * xhat.at[i];
        }
        if (args.cell.per_step || step == args.first) {
            const int64_t groups = args.cell.per_step ? args.cell.y.steps : 1;
            const int64_t row = (stripe * groups + group(step)) * 2;
            add_partial(row * args.cell.y.channels, over_time[0]);
            add_partial((row + 1) * args.cell.y.channels, over_time[1]);
            over_time[0] = over_time[1] = {};
        }
    }

    SFIT_DEVICE_FUNCTION void load_means(int step) {
        const sfit_cell_args &cell = args.cell;
        const double *sums = static_cast<const double *>(cell.sums.data) +
                             int64_t{group(step)} * 2 * cell.y.channels + channel;
        const double share = sfit_norm_share(&cell, &args.at, step);
        SFIT_FOR_FOUR(i) {
            means[0].at[i] = i < count ? static_cast<float>(sums[i] * share) : 0.0F;
            means[1].at[i] =
                i < count ? static_cast<float>(sums[cell.y.channels + i] * share) : 0.0F;
        }
        group_of_means = group(step);
    }

    SFIT_DEVICE_FUNCTION void go_back_through_norm(int step, const four &xhat, four &d) {
        if (args.cell.sums.data && group_of_means != group(step)) {
            load_means(step);
        }
        SFIT_FOR_FOUR(i) {
            d.at[i] = sfit_norm_backward(d.at[i], xhat.at[i], means[0].at[i], means[1].at[i],
                                         norm.gamma.at[i] * norm.inverse_deviation.at[i]);
        }
    }

    /* An input of one step gets the sum over time. */
    SFIT_DEVICE_FUNCTION void store_input_gradients(int step, const four &xhat) {
        SFIT_FOR_INPUTS(i) {
            const sfit_tensor &dx = more.dx[i];
            if (!dx.data) {
                continue;
            }
            four d = registers.get(args.f.bank[SFIT_BANK_D_INPUT] + i);
            if (i == 0 && args.cell.has_norm) {
                go_back_through_norm(step, xhat, d);
            }
            add_to(over_time[i], d);
            if (dx.steps > 1 || step == args.first) {
                const int64_t element = row_in(dx, step) * dx.channels + channel;
                if (more.adds[i]) {
                    add_to(over_time[i], load_real<odd_rows>(dx, element, count));
                }
                store_real<odd_rows>(dx, element, count, over_time[i]);
                over_time[i] = {};
            }
        }
    }

    /* See sfit_cuda_partial_steps. */
    [[nodiscard]] SFIT_DEVICE_FUNCTION int64_t partial_row(const sfit_table_part &part,
                                                           int step) const {
        const auto pixel_stripes = static_cast<int>(args.grid.pixel_stripes);
        const int64_t width = int64_t{args.cell.y.width} * args.cell.pool_size[1];
        int64_t row = stripe / pixel_stripes;
        if (part.extent[SFIT_BY_STEP] > 1) {
            row = row * (args.end - args.first) + step - args.first;
        }
        return sfit_varies_by_place(&part) ? row * sfit_pixels(&args.cell.y) * args.window +
                                                 neuron.row * width + neuron.column
                                           : row * pixel_stripes + stripe % pixel_stripes;
    }

    /* Their sums over time follow the formula's own registers. */
    SFIT_DEVICE_FUNCTION void add_parameter_gradients(int step) const {
#pragma unroll 1
        for (int at = 0; more.learning >> at != 0; at++) {
            if ((more.learning >> at & 1U) == 0) {
                continue;
            }
            const bool by_step = (more.by_step >> at & 1U) != 0;
            four sum = registers.get(args.f.bank[SFIT_BANK_D_PARAMETER] + at);
            if (!by_step && step + 1 < args.end) {
                add_to(sum, registers.get(args.f.registers + at));
            }
            registers.set(args.f.registers + at, sum);
            if (by_step || step == args.first) {
                const int64_t row = partial_row(code()->parameter[at].part, step);
                add_partial(more.partials_at[at] + row * args.cell.y.channels, sum);
            }
        }
    }

    SFIT_DEVICE_FUNCTION void go_back(int place) {
        load_states(SFIT_BANK_D_NEXT, args.cell.carry, nullptr);
        for (int step = args.end - 1; step >= args.first; step--) {
            const four xhat = retreat(step, place);
            if (more.only_sums) {
                add_norm_sums(step, xhat);
            } else {
                store_input_gradients(step, xhat);
                add_parameter_gradients(step);
            }
        }
        if (!more.only_sums) {
            store_states(SFIT_BANK_D_NEXT, args.cell.carry);
        }
    }

    const backward_args &more;
    four over_time[SFIT_FORMULA_INPUTS] = {}; /* of the inputs' gradients, or the norm's two sums */
    four means[2] = {};
    int group_of_means = -1;
};

SFIT_KERNEL formula_backward_kernel(const backward_args args) {
    backward_worker w(args);
    w.for_sites([&](bool exists) {
        if (exists) {
            w.run_site();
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

backward_args backward_args_for(const sfit_op *op) {
    const sfit_formula *f = op->cell.formula.code;
    backward_args args = {formula_args_for(op), {}, {}, false, 0, 0, nullptr, {}};
    for (int32_t at = 0; at < f->inputs; at++) {
        args.dx[at] = *sfit_formula_input_gradient(&op->cell, at);
        args.adds[at] = sfit_formula_adds(op, at);
    }
    args.only_sums = op->kind == SFIT_OP_FORMULA_SUMS;
    for (int32_t at = 0; sfit_formula_learns(op) && at < f->parameters; at++) {
        args.learning |= f->parameter[at].learns ? 1U << at : 0U;
        args.by_step |= f->parameter[at].part.extent[SFIT_BY_STEP] > 1 ? 1U << at : 0U;
    }
    args.partials = formula_sums(op, args);
    return args;
}

cudaError_t total_parameter_gradients(const sfit_op *op, const backward_args &args,
                                      cudaStream_t stream) {
    const sfit_formula *f = op->cell.formula.code;
    for (int32_t at = 0; args.learning != 0 && at < f->parameters; at++) {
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

cudaError_t sfit_cuda_formula_backward(const sfit_op *op, cudaStream_t stream) {
    backward_args args = backward_args_for(op);
    const int64_t stripes = args.grid.sample_stripes * args.grid.pixel_stripes;
    const int64_t norm_sums = sfit_cuda_formula_norm_sums(op) * op->cell.y.channels;
    int64_t doubles = stripes * norm_sums;
    for (int32_t at = 0; at < op->cell.formula.code->parameters; at++) {
        const broadcast shape = partials_of(op, args.grid, at);
        args.partials_at[at] = doubles;
        doubles += shape.copies * shape.frames * shape.large[0] * shape.large[1] * shape.large[2];
    }
    SFIT_LAUNCH_TRY(launch_each(doubles, stream, clear_task{args.partials}));
    SFIT_LAUNCH_TRY(launch_workers(formula_backward_kernel, args, stream));
    return args.only_sums
               ? add_stripes(args.partials, stripes, norm_sums, op->cell.sums.data, stream)
               : total_parameter_gradients(op, args, stream);
}
