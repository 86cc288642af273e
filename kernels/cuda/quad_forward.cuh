/* The fast CELL kernel. See quad.cuh.
 *
 * A step's eight spikes are gathered in one word, at the bits that suit the way they are stored. */
#ifndef SFIT_KERNELS_CUDA_QUAD_FORWARD_CUH
#define SFIT_KERNELS_CUDA_QUAD_FORWARD_CUH

#include "kernels/cuda/quad_table.cuh"
#include "kernels/cuda/totals.cuh"

/* Four lanes hold a byte's channels. With a byte of the word for each place, two shuffles complete
 * all four bytes in every one of those lanes, and each then stores another place's. */
template <typename F>
class bit_emitter {
  public:
    SFIT_DEVICE_FUNCTION bit_emitter(const quad_args &args, const quad_thread &me, const quad &q)
        : part(me.channel / PAIR & 3),
          next(args.y.first(args.cell.y.data, q, me.channel / 8 + part * me.y.across)),
          stores(q.has_row && me.channel / 32 < row_words(args.cell.y) && part < F::outputs) {}

    static SFIT_DEVICE_FUNCTION unsigned bit_of(int p, int c) {
        return 1U << (8 * p + c);
    }

    /* The whole warp must call this. */
    SFIT_DEVICE_FUNCTION void emit(const quad_thread &me, unsigned spikes) {
        spikes <<= PAIR * part;
        spikes |= exchange(spikes, 1);
        spikes |= exchange(spikes, 2);
        if constexpr (F::pools) {
            spikes |= spikes >> 16U;
        }
        const unsigned byte = F::pools ? spikes | spikes >> 8U : spikes >> (8 * part);
        if (stores) {
            store_aligned(next, static_cast<uint8_t>(byte));
        }
        next += me.y.step;
    }

  private:
    int part;
    char *next;
    bool stores;
};

/* With a half of the word for each channel, one product turns a place's two bits into two 1s. */
template <typename F>
class real_emitter {
  public:
    SFIT_DEVICE_FUNCTION real_emitter(const quad_args &args, const quad_thread & /*me*/,
                                      const quad &q)
        : next(args.y.first(args.cell.y.data, q, q.channel * sizeof(uint16_t))), stores(q.is_busy) {
    }

    static SFIT_DEVICE_FUNCTION unsigned bit_of(int p, int c) {
        return 1U << (16 * c + p);
    }

    SFIT_DEVICE_FUNCTION void emit(const quad_thread &me, unsigned spikes) {
        if constexpr (F::pools) { /* any spike carries into the bit above the places' */
            store_if(stores, next, ones(spikes + 0x000F000FU, PLACES));
        } else {
            SFIT_UNROLLED(p, PLACES) {
                store_if(stores, me.y.beside(next, p), ones(spikes, p));
            }
        }
        next += me.y.step;
    }

  private:
    static SFIT_DEVICE_FUNCTION unsigned ones(unsigned spikes, int bit) {
        constexpr unsigned ONE = F::storage == SFIT_F16 ? 0x3C00U : 0x3F80U;
        return (spikes & 0x00010001U << bit) * (ONE >> bit);
    }

    char *next;
    bool stores;
};

template <typename Emitter>
SFIT_DEVICE_FUNCTION unsigned quad_spikes(const fused_neuron &n, const quad_values &h) {
    unsigned spikes = 0;
    SFIT_FOR_NEURONS(p, c) {
        spikes += n.fires(h.at[p][c]) ? Emitter::bit_of(p, c) : 0U;
    }
    return spikes;
}

template <typename F, template <typename> class Emitter>
static SFIT_KERNEL quad_forward_kernel(const quad_args args) {
    const sfit_cell_args &cell = args.cell;
    const quad_thread me = this_quad_thread(args);
    drive_table drives(me);
    unsigned fired = 0;
    for_quads(args, me, [&](const quad &q) {
        const unsigned mine = in_register(q.is_busy ? ~0U : 0U); /* bits are padded with zeros */
        Emitter<F> emitter(args, me, q);
        char *first =
            global_in_register(args.z.first(cell.z.data, q, q.channel * sizeof(uint16_t)));
        quad_values u = load_quad_state(args, q, cell.state_in, cell.neuron.initial);
#pragma unroll 1
        for (int after = args.segments - 1; after >= 0; after--) {
            const time_span span = span_of(args, after);
            const int row = first_row_of(args, after, span);
            segment_pairs<PLACES> z;
            z.load(me.z, first, span);
            drives.turn_to(args, me, page_of(args, after), [](const auto &, const auto &) {});
            for_ticks(span, [&](int tick) {
                const quad_values h =
                    advance_quad<F>(me.neuron, drives.at(row + tick), z.of[tick], u);
                const unsigned spikes = quad_spikes<Emitter<F>>(me.neuron, h) & mine;
                fired += __popc(spikes);
                emitter.emit(me, spikes);
            });
        }
        store_quad_state(args, q, cell.state_out, u);
    });
    if (cell.fired.data && !args.at.replay) {
        add_count(cell.fired.data, fired);
    }
}

static inline cudaError_t launch_quad_forward(const sfit_op *op, cudaStream_t stream) {
    const quad_args args = quad_args_for(op);
    return with_quad_form(op->cell, [&](auto form) {
        using F = decltype(form);
        return launch_blocks(op->cell.y.storage == SFIT_BITS ? quad_forward_kernel<F, bit_emitter>
                                                             : quad_forward_kernel<F, real_emitter>,
                             quad_blocks(args), stream, args);
    });
}

#endif
