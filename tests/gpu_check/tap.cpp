#include "tests/gpu_check/tap.h"

namespace probe {
namespace {

using Tensor = cudnnTensorDescriptor_t;
using Filter = cudnnFilterDescriptor_t;
using Window = cudnnConvolutionDescriptor_t;

sfit_cuda_api real;

// What the descriptors were last set to. The back end has one filter and one window.
std::map<Tensor, std::array<int, 4>> tensors;
Problem latest;
cudnnMathType_t latest_math;

void note(Pass pass, Tensor x, Tensor y, int algorithm) {
    const auto &in = tensors.at(x);
    const auto &out = tensors.at(y);
    latest.pass = pass;
    latest.x = {in[1], in[2], in[3]};
    latest.y = {out[1], out[2], out[3]};
    Use &use = heard().problems[latest];
    if (std::pair(algorithm >= 0, in[0]) > std::pair(use.algorithm >= 0, use.frames)) {
        use = {in[0], algorithm, latest_math};
    }
}

cudnnStatus_t note_if_run(cudnnStatus_t status, Pass pass, Tensor x, Tensor y, int algorithm) {
    if (status == CUDNN_STATUS_SUCCESS) {
        note(pass, x, y, algorithm);
    }
    return status;
}

void tap_descriptors(sfit_cuda_api &api) {
    api.cudnnSetTensor4dDescriptor = [](Tensor tensor, auto format, auto type, int n, int c, int h,
                                        int w) {
        tensors[tensor] = {n, c, h, w};
        return real.cudnnSetTensor4dDescriptor(tensor, format, type, n, c, h, w);
    };
    api.cudnnSetFilter4dDescriptor = [](Filter filter, auto type, auto format, int k, int c, int h,
                                        int w) {
        latest.type = type;
        latest.kernel = {h, w};
        return real.cudnnSetFilter4dDescriptor(filter, type, format, k, c, h, w);
    };
    api.cudnnSetConvolution2dDescriptor = [](Window window, int pad_h, int pad_w, int u, int v,
                                             int gap_h, int gap_w, auto... rest) {
        latest.padding = {pad_h, pad_w};
        latest.stride = {u, v};
        latest.dilation = {gap_h, gap_w};
        return real.cudnnSetConvolution2dDescriptor(window, pad_h, pad_w, u, v, gap_h, gap_w,
                                                    rest...);
    };
    api.cudnnSetConvolutionGroupCount = [](Window window, int groups) {
        latest.groups = groups;
        return real.cudnnSetConvolutionGroupCount(window, groups);
    };
    api.cudnnSetConvolutionMathType = [](Window window, cudnnMathType_t math) {
        latest_math = math;
        return real.cudnnSetConvolutionMathType(window, math);
    };
}

void tap_lists(sfit_cuda_api &api) {
    api.cudnnGetConvolutionForwardAlgorithm_v7 = [](auto handle, Tensor x, Filter w, Window window,
                                                    Tensor y, auto... rest) {
        note(to_y, x, y, -1);
        return real.cudnnGetConvolutionForwardAlgorithm_v7(handle, x, w, window, y, rest...);
    };
    api.cudnnGetConvolutionBackwardDataAlgorithm_v7 = [](auto handle, Filter w, Tensor y,
                                                         Window window, Tensor x, auto... rest) {
        note(to_x, x, y, -1);
        return real.cudnnGetConvolutionBackwardDataAlgorithm_v7(handle, w, y, window, x, rest...);
    };
    api.cudnnGetConvolutionBackwardFilterAlgorithm_v7 = [](auto handle, Tensor x, Tensor y,
                                                           auto... rest) {
        note(to_weight, x, y, -1);
        return real.cudnnGetConvolutionBackwardFilterAlgorithm_v7(handle, x, y, rest...);
    };
}

void tap_calls(sfit_cuda_api &api) {
    api.cudnnConvolutionForward = [](auto handle, auto alpha, Tensor x, auto x_data, Filter w,
                                     auto w_data, Window window, auto algorithm, auto space,
                                     auto bytes, auto beta, Tensor y, auto y_data) {
        return note_if_run(real.cudnnConvolutionForward(handle, alpha, x, x_data, w, w_data, window,
                                                        algorithm, space, bytes, beta, y, y_data),
                           to_y, x, y, algorithm);
    };
    api.cudnnConvolutionBackwardData = [](auto handle, auto alpha, Filter w, auto w_data, Tensor y,
                                          auto y_data, Window window, auto algorithm, auto space,
                                          auto bytes, auto beta, Tensor x, auto x_data) {
        return note_if_run(real.cudnnConvolutionBackwardData(handle, alpha, w, w_data, y, y_data,
                                                             window, algorithm, space, bytes, beta,
                                                             x, x_data),
                           to_x, x, y, algorithm);
    };
    api.cudnnConvolutionBackwardFilter = [](auto handle, auto alpha, Tensor x, auto x_data,
                                            Tensor y, auto y_data, Window window, auto algorithm,
                                            auto... rest) {
        return note_if_run(real.cudnnConvolutionBackwardFilter(handle, alpha, x, x_data, y, y_data,
                                                               window, algorithm, rest...),
                           to_weight, x, y, algorithm);
    };
}

} // namespace

Heard &heard() {
    static Heard all;
    return all;
}

} // namespace probe

sfit_status tapped_load(sfit_cuda_api *api, sfit_cuda_library library, sfit_error *error) {
    const sfit_status status = untapped_load(api, library, error);
    if (status != SFIT_OK) {
        return status;
    }
    if (library == SFIT_CUDA_RUNTIME) {
        api->cudaGraphLaunch = [](auto... arguments) {
            probe::heard().graph_launches++;
            return probe::real.cudaGraphLaunch(arguments...);
        };
    } else if (library == SFIT_CUDA_CUDNN) {
        probe::tap_descriptors(*api);
        probe::tap_lists(*api);
        probe::tap_calls(*api);
    }
    return untapped_load(&probe::real, library, error);
}
