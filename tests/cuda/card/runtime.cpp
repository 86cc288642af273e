// Stands in for the CUDA runtime and NVTX.
#include "tests/cuda/card/launch.h"
#include "tests/cuda/card/stand_ins.h"
#include "tests/cuda/simt/simt.h"

#include <cstdio>
#include <cstring>

namespace emulator {
namespace {

struct Event {
    Mark mark;
    int64_t polls = 0;
};

int runtime_version() {
    return settings().card.runtime != 0 ? settings().card.runtime : CUDART_VERSION;
}

cudaError_t driver_status() {
    const Card &card = settings().card;
    if (card.driver / 1000 < runtime_version() / 1000) {
        return cudaErrorInsufficientDriver;
    }
    return card.count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

// What any call that needs a context gives before it does anything.
cudaError_t context_status() {
    if (driver_status() != cudaSuccess) {
        return driver_status();
    }
    record().gpus.insert(current_gpu());
    return machine().load(Module::context) ? machine().sticky_error : cudaErrorMemoryAllocation;
}

cudaError_t free_memory(Space space, void *begin) {
    if (begin == nullptr) {
        return context_status();
    }
    record().host_waits++;
    machine().require(machine().streams.run_all(), "freeing memory would wait for another rank");
    if (!machine().require(machine().memory.release(space, begin), "freeing a stray pointer")) {
        return cudaErrorInvalidValue;
    }
    record().live_objects--;
    return machine().sticky_error;
}

cudaError_t destroy(Kind kind, const void *handle) {
    return machine().release(kind, handle) ? machine().sticky_error
                                           : cudaErrorInvalidResourceHandle;
}

// Gives `use` the stream, if the context and the handle are sound.
template <typename Use>
cudaError_t on_stream(cudaStream_t handle, Use use) {
    if (const cudaError_t status = context_status()) {
        return status;
    }
    const auto stream = handle != nullptr ? machine().find<Stream>(Kind::stream, handle)
                                          : machine().default_stream();
    return stream ? use(*stream) : cudaErrorInvalidResourceHandle;
}

cudaError_t copy(Stream &stream, void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    Machine &m = machine();
    const Space source = m.memory.space_of({from, bytes});
    const Space target = m.memory.space_of({to, bytes});
    const bool up = kind == cudaMemcpyHostToDevice;
    const bool down = kind == cudaMemcpyDeviceToHost;
    if (!m.require(source != Space::straddling && target != Space::straddling,
                   "a copy runs past the end of an allocation") ||
        !m.require((up || down || kind == cudaMemcpyDeviceToDevice) &&
                       (source == Space::device) == !up && (target == Space::device) == !down,
                   "a copy's pointers are not where its kind says") ||
        !m.require(!Range{to, bytes}.overlaps({from, bytes}), "a copy overlaps itself")) {
        return cudaErrorInvalidValue;
    }
    if (source == Space::pageable) { // staged at once, but it still arrives late
        const auto *begin = static_cast<const char *>(from);
        Streams::push(stream, [to, staged = std::vector<char>(begin, begin + bytes)] {
            std::memcpy(to, staged.data(), staged.size());
        });
    } else {
        Streams::push(stream, [=] { std::memcpy(to, from, bytes); });
    }
    m.record.host_waits += source == Space::pageable || target == Space::pageable ? 1 : 0;
    if (target == Space::pageable) {
        m.require(m.streams.run_until(stream.end()), "a copy would wait for another rank");
    }
    m.streams.maybe_hurry(stream);
    return m.sticky_error;
}

bool keeps_barrier(Site site) {
    const char *slash = std::strrchr(site.file, '/');
    static Site last_site{};
    static std::string name;
    if (site.file != last_site.file || site.line != last_site.line || record().barriers.empty()) {
        last_site = site;
        name = std::string(slash ? slash + 1 : site.file) + ":" + std::to_string(site.line);
        record().barriers.insert(name);
    }
    return name != settings().removed_barrier;
}

bool is_device_memory(const void *address, size_t bytes) {
    return machine().memory.space_of({address, bytes}) == Space::device;
}

bool kernels_can_reach(const void *address, size_t bytes) {
    return is_device_memory(address, bytes) ||
           machine().memory.space_of({address, bytes}) == Space::pinned;
}

namespace stand_in {

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "an emulated error";
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = settings().card.driver;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = runtime_version();
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int size, int device) {
    std::snprintf(text, size, "0000:%02x:00.0", device);
    return driver_status();
}

cudaError_t cudaGetDeviceCount(int *count) {
    if (driver_status() == cudaSuccess) {
        *count = settings().card.count;
    }
    return driver_status();
}

cudaError_t cudaGetDevice(int *device) {
    *device = current_gpu();
    return driver_status();
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    const Card &card = settings().card;
    if (driver_status() != cudaSuccess || device < 0 || device >= card.count) {
        return driver_status() != cudaSuccess ? driver_status() : cudaErrorInvalidDevice;
    }
    *properties = {};
    std::snprintf(properties->name, sizeof properties->name, "%s", card.name);
    properties->major = card.major;
    properties->minor = card.minor;
    properties->totalGlobalMem = card.bytes;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    const bool exists = device >= 0 && device < settings().card.count;
    current_gpu() = exists ? device : current_gpu();
    return exists || driver_status() != cudaSuccess ? context_status() : cudaErrorInvalidDevice;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    if (const cudaError_t status = context_status()) {
        return status;
    }
    *free = machine().free_bytes();
    *total = settings().card.bytes;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **begin, size_t bytes) {
    Machine &m = machine();
    if (const cudaError_t status = context_status()) {
        return status;
    }
    if (bytes > m.free_bytes()) {
        return cudaErrorMemoryAllocation;
    }
    *begin = m.memory.allocate(Space::device, bytes);
    m.record.live_objects++;
    m.record.device_allocations++;
    m.record.allocated_bytes = bytes;
    m.record.handles_before_allocation = m.count(Kind::cublas) + m.count(Kind::cudnn);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **begin, size_t bytes, unsigned /*flags*/) {
    if (const cudaError_t status = context_status()) {
        return status;
    }
    *begin = machine().memory.allocate(Space::pinned, bytes);
    record().live_objects++;
    record().pinned_allocations++;
    return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void **mapped, void *host, unsigned flags) {
    const bool pinned = machine().memory.space_of({host, 1}) == Space::pinned;
    *mapped = host;
    return pinned && flags == 0 ? context_status() : cudaErrorInvalidValue;
}

cudaError_t cudaFree(void *begin) {
    return free_memory(Space::device, begin);
}

cudaError_t cudaFreeHost(void *begin) {
    return free_memory(Space::pinned, begin);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t handle) {
    return on_stream(handle, [&](Stream &stream) {
        return bytes == 0 ? cudaSuccess : copy(stream, to, from, bytes, kind);
    });
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t handle) {
    return on_stream(handle, [&](Stream &stream) {
        if (!machine().require(bytes == 0 || is_device_memory(to, bytes),
                               "a memset lies outside device memory")) {
            return cudaErrorInvalidValue;
        }
        machine().launch(stream, [=] { std::fill_n(static_cast<char *>(to), bytes, byte); });
        return cudaSuccess;
    });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *handle, unsigned flags) {
    Machine &m = machine();
    if (const cudaError_t status = context_status()) {
        return status;
    }
    m.require(flags == cudaStreamNonBlocking, "a stream would wait for the default stream");
    *handle = static_cast<cudaStream_t>(m.adopt(Kind::stream, m.streams.create()));
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
    return destroy(Kind::stream, handle);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event_handle, unsigned /*flags*/) {
    return on_stream(handle, [&](Stream &stream) {
        const auto event = machine().find<Event>(Kind::event, event_handle);
        record().waiting_streams.insert(stream.number);
        if (event && event->mark.stream != nullptr &&
            stream.number != settings().stream_that_never_waits &&
            event->mark.stream->number != settings().stream_never_waited_for) {
            Streams::push_wait(stream, event->mark);
        }
        return event ? cudaSuccess : cudaErrorInvalidResourceHandle;
    });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *handle, unsigned /*flags*/) {
    if (const cudaError_t status = context_status()) {
        return status;
    }
    *handle = static_cast<cudaEvent_t>(machine().adopt(Kind::event, std::make_shared<Event>()));
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
    return destroy(Kind::event, handle);
}

cudaError_t cudaEventRecord(cudaEvent_t event_handle, cudaStream_t handle) {
    return on_stream(handle, [&](Stream &stream) {
        const auto event = machine().find<Event>(Kind::event, event_handle);
        if (event) {
            *event = {stream.end(), 0};
        }
        return event ? cudaSuccess : cudaErrorInvalidResourceHandle;
    });
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
    if (const cudaError_t status = context_status()) {
        return status;
    }
    const auto event = machine().find<Event>(Kind::event, handle);
    if (!event) {
        return cudaErrorInvalidResourceHandle;
    }
    if (!event->mark.reached() && event->polls++ < settings().polls_until_ready) {
        record().host_waits++;
        return cudaErrorNotReady;
    }
    return machine().streams.run_until(event->mark) ? machine().sticky_error : cudaErrorNotReady;
}

} // namespace stand_in
} // namespace

cudaError_t launch(unsigned blocks, unsigned threads, cudaStream_t handle,
                   void (*thread)(const void *), const void *context, size_t context_bytes) {
    Machine &m = machine();
    if (m.fails("cudaLaunchKernel")) {
        return injected<cudaError_t>;
    }
    return on_stream(handle, [&](Stream &stream) {
        if (!m.require(blocks >= 1 && blocks <= INT32_MAX && threads >= 1 && threads <= 1024,
                       "a launch's grid or block is empty or too large")) {
            return cudaErrorInvalidConfiguration;
        }
        m.require(handle != nullptr, "a kernel is launched on the default stream");
        if (!m.load(Module::kernels)) {
            return cudaErrorMemoryAllocation;
        }
        const auto *begin = static_cast<const char *>(context);
        m.launch(stream, [=, &m, copy = std::vector<char>(begin, begin + context_bytes)] {
            const char *fault =
                m.sticky_error != cudaSuccess
                    ? nullptr
                    : run_grid({blocks, threads, thread, copy.data(), m.streams.draw(),
                                keeps_barrier, kernels_can_reach});
            if (!m.require(fault == nullptr, fault)) {
                m.sticky_error = cudaErrorLaunchFailure;
            }
        });
        return cudaSuccess;
    });
}

void fill_runtime(sfit_cuda_api *api) {
    SFIT_CUDA_RUNTIME_FUNCTIONS(SFIT_STAND_IN)
    fill_graphs(api);
    api->nvtxRangePushA = [](const char *label) {
        machine().require(label != nullptr && label[0] != '\0', "an NVTX range has no name");
        record().ranges++;
        return static_cast<int>(record().open_ranges++);
    };
    api->nvtxRangePop = [] {
        machine().require(record().open_ranges > 0, "an NVTX range is closed twice");
        return static_cast<int>(--record().open_ranges);
    };
}

} // namespace emulator
