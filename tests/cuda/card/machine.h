// The pretend card's state, which the stand-ins for the three libraries share.
#ifndef SFIT_TESTS_CUDA_MACHINE_H
#define SFIT_TESTS_CUDA_MACHINE_H

#include "tests/cuda/card/memory.h"
#include "tests/cuda/card/streams.h"
#include "tests/cuda/emulator.h"

#include <driver_types.h>
#include <map>

namespace emulator {

enum class Kind {
    stream,
    event,
    cublas,
    cudnn,
    descriptor,
    graph,
    instance, // of a graph
    communicator
};

enum class Module {
    context,
    kernels,
    cublas,
    cudnn
};

enum class Capture {
    none,
    active,
    spoilt // by an illegal call: every later one fails, until the capture is ended
};

struct Machine {
    explicit Machine(const Settings &given);

    // Counts a call that can fail, and says whether this is the one to, or one that a capture
    // forbids.
    bool fails(const char *call);
    // Records a violation unless `holds`, which it returns.
    bool require(bool holds, const char *what);
    // Loads a module at its first use. False if the card has no room for it.
    bool load(Module module);
    uint64_t own_bytes() const; // this process's
    uint64_t free_bytes() const;
    // Queues work that counts in Record::launches when it runs.
    void launch(Stream &stream, std::function<void()> work);
    // The legacy default stream, whose handle is null.
    std::shared_ptr<Stream> default_stream();

    // Handles are looked up, never followed, so a stale or mistyped one is a violation.
    void *adopt(Kind kind, std::shared_ptr<void> object);
    bool release(Kind kind, const void *handle);
    int64_t count(Kind kind) const;
    template <typename T>
    std::shared_ptr<T> find(Kind kind, const void *handle) {
        return std::static_pointer_cast<T>(find_any(kind, handle));
    }

    Settings settings;
    Record record;
    Memory memory;
    Streams streams;
    cudaError_t sticky_error = cudaSuccess; // after a kernel's fault, as on a card
    Capture capture = Capture::none;
    std::map<size_t, Stream::Recording> first_graphs; // by size, for Settings::graphs_go_stale

  private:
    std::shared_ptr<void> find_any(Kind kind, const void *handle);

    std::set<Module> modules_;
    std::shared_ptr<Stream> default_stream_;
    std::map<const void *, std::pair<Kind, std::shared_ptr<void>>> objects_;
};

Machine &machine();

} // namespace emulator

#endif
