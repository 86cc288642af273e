#include "tests/cuda/card/machine.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

namespace emulator {
namespace {

std::unique_ptr<Machine> current;

// Only what queues work, or stays on the host. CUDA forbids less, but the back end needs no more.
bool may_be_captured(std::string_view call) {
    const std::array<std::string_view, 8> starts = {
        "cudaLaunchKernel", "cudaMemsetAsync", "cudaSetDevice",       "cublasSetWorkspace",
        "cublasGemmEx",     "cudnnSet",        "cudnnGetConvolution", "cudnnConvolution"};
    return std::any_of(starts.begin(), starts.end(),
                       [&](std::string_view start) { return call.rfind(start, 0) == 0; });
}

} // namespace

Machine::Machine(const Settings &given) : settings(given), streams(memory, given.seed) {}

bool Machine::fails(const char *call) {
    if (capture == Capture::active &&
        (!require(may_be_captured(call), "a call is illegal during a capture") ||
         call == settings.call_that_refuses_capture)) {
        capture = Capture::spoilt;
    }
    if (capture == Capture::spoilt) {
        return true;
    }
    if (record.calls++ != settings.failing_call) {
        return false;
    }
    record.failed_call = call;
    return true;
}

bool Machine::require(bool holds, const char *what) {
    if (!holds) {
        record.violations.emplace_back(what);
    }
    return holds;
}

bool Machine::load(Module module) {
    require(capture == Capture::none || modules_.count(module) > 0,
            "a module is first used during a capture");
    if (modules_.count(module) == 0 &&
        free_bytes() < (module == Module::context ? context_bytes : module_bytes)) {
        return false;
    }
    modules_.insert(module);
    return true;
}

uint64_t Machine::own_bytes() const {
    uint64_t used = record.library_bytes + memory.device_bytes() + record.graph_bytes +
                    (count(Kind::cublas) + count(Kind::cudnn)) * handle_bytes;
    for (const Module module : modules_) {
        used += module == Module::context ? context_bytes : module_bytes;
    }
    return used;
}

uint64_t Machine::free_bytes() const {
    const Card &card = settings.card;
    return card.bytes - std::min(card.taken_bytes + own_bytes(), card.bytes);
}

void Machine::launch(Stream &stream, std::function<void()> work) {
    record.most_bytes = std::max(record.most_bytes, own_bytes());
    Streams::push(stream, [this, work = std::move(work)] {
        record.launches++;
        work();
    });
}

std::shared_ptr<Stream> Machine::default_stream() {
    if (!default_stream_) {
        default_stream_ = streams.create();
    }
    return default_stream_;
}

void *Machine::adopt(Kind kind, std::shared_ptr<void> object) {
    void *handle = object.get();
    objects_[handle] = {kind, std::move(object)};
    record.live_objects++;
    return handle;
}

bool Machine::release(Kind kind, const void *handle) {
    if (!find_any(kind, handle)) {
        return false;
    }
    objects_.erase(handle);
    record.live_objects--;
    return true;
}

int64_t Machine::count(Kind kind) const {
    return std::count_if(objects_.begin(), objects_.end(),
                         [&](const auto &entry) { return entry.second.first == kind; });
}

std::shared_ptr<void> Machine::find_any(Kind kind, const void *handle) {
    const auto entry = objects_.find(handle);
    const bool found = entry != objects_.end() && entry->second.first == kind;
    return require(found, "a stream, event, handle or descriptor is null, stale or of another kind")
               ? entry->second.second
               : nullptr;
}

Machine &machine() {
    if (!current) {
        current = std::make_unique<Machine>(Settings{});
    }
    return *current;
}

void reset(const Settings &settings) {
    machine().require(record().live_objects == 0, "memory or a handle was never released");
    auto next = std::make_unique<Machine>(settings);
    next->record.violations = violations();
    current = std::move(next);
    current_gpu() = 0;
}

// Not thread_local: that is the kernels' shared memory, and gets poisoned.
int &current_gpu() {
    static const pthread_key_t key = [] {
        pthread_key_t made{};
        pthread_key_create(&made, [](void *gpu) { delete static_cast<int *>(gpu); });
        return made;
    }();
    if (pthread_getspecific(key) == nullptr) {
        pthread_setspecific(key, new int(0));
    }
    return *static_cast<int *>(pthread_getspecific(key));
}

Settings &settings() {
    return machine().settings;
}

Record &record() {
    return machine().record;
}

std::vector<std::string> violations() {
    return std::exchange(record().violations, {});
}

} // namespace emulator
