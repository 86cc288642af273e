#include "device/cuda/choice.h"

typedef enum preference {
    NAMED,
    FAST,
    ANY
} preference;

typedef struct search {
    const sfit_cudnn *cudnn;
    sfit_cuda_product product;
    uint64_t refused;
    preference preference;
} search;

static bool fits(const sfit_cudnn *cudnn, const sfit_cuda_product *product,
                 sfit_cudnn_method *method) {
    return sfit_cudnn_size_workspace(cudnn, product, method) == CUDNN_STATUS_SUCCESS &&
           method->workspace_bytes <= (size_t)product->workspace_bytes;
}

static int named_algorithm(const search *s) {
    return s->cudnn->context->switches->algorithm[sfit_cuda_pass(s->product.kind)];
}

/* cuDNN's best may use tensor cores without saying so, or be faster without them. */
static bool is_preferred(const search *s, const sfit_cudnn_method *method, int place) {
    if (s->preference == NAMED) {
        return method->algorithm == named_algorithm(s);
    }
    return s->preference == ANY || place == 0 || method->tensor_cores;
}

static bool find_method(const search *s, sfit_cudnn_method *found) {
    sfit_cudnn_method methods[SFIT_CUDNN_MOST_METHODS];
    int count = 0;
    if (sfit_cudnn_list(s->cudnn, &s->product, methods, &count) != CUDNN_STATUS_SUCCESS) {
        return false;
    }
    for (int i = 0; i < count; i++) {
        *found = methods[i];
        if (!(s->refused & sfit_cuda_method_bit(found)) && is_preferred(s, found, i) &&
            fits(s->cudnn, &s->product, found)) {
            return true;
        }
    }
    return false;
}

static bool find_by_halving(search s, preference wanted, sfit_cuda_choice *choice) {
    sfit_conv_args *conv = &s.product.conv;
    s.preference = wanted;
    while (!find_method(&s, &choice->method)) {
        if (conv->x.samples == 1) {
            return false;
        }
        conv->x.samples = conv->y.samples = (int32_t)sfit_ceil_div(conv->x.samples, 2);
    }
    choice->frames = conv->x.samples;
    return true;
}

sfit_cuda_choice sfit_cuda_choose(const sfit_cudnn *cudnn, const sfit_cuda_product *product,
                                  uint64_t refused) {
    sfit_cuda_choice choice = {0};
    const search s = {cudnn, *product, refused, ANY};
    sfit_cuda_choice plain = {.frames = product->conv.x.samples, .plain = true};
    if (!cudnn->handle) {
        return plain;
    }
    const bool named = named_algorithm(&s) != SFIT_CUDA_ANY_ALGORITHM;
    if (named && find_by_halving(s, NAMED, &choice)) {
        return choice;
    }
    choice.drawback = named ? "the algorithm in SPIKEFIT_GPU_ALGORITHM cannot do it" : NULL;
    if (cudnn->context->tensor_cores) {
        if (find_by_halving(s, FAST, &choice)) {
            return choice;
        }
        choice.drawback = "no algorithm on tensor cores works within the workspace";
    }
    plain.drawback = "cuDNN has no deterministic algorithm that works within the workspace";
    return find_by_halving(s, ANY, &choice) ? choice : plain;
}

sfit_cuda_choice sfit_cuda_choose_shorter(const sfit_cudnn *cudnn, const sfit_cuda_product *product,
                                          const sfit_cuda_choice *usual, uint64_t refused) {
    sfit_cuda_choice choice = *usual;
    choice.frames = product->conv.x.samples;
    return choice.plain || fits(cudnn, product, &choice.method)
               ? choice
               : sfit_cuda_choose(cudnn, product, refused);
}
