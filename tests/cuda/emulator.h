// How a test sets up the pretend GPU, and what it can learn from it.
#ifndef SFIT_TESTS_CUDA_EMULATOR_H
#define SFIT_TESTS_CUDA_EMULATOR_H

#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace emulator {

constexpr uint64_t mib = uint64_t{1} << 20U;
// What the pretend driver and libraries take of the card, outside any cudaMalloc.
constexpr uint64_t context_bytes = 300 * mib;
constexpr uint64_t handle_bytes = 40 * mib;
constexpr uint64_t module_bytes = 16 * mib; // our kernels, cuBLAS's and cuDNN's: each at first use

struct Card {
    const char *name = "Emulated A100";
    int major = 8, minor = 0;
    uint64_t bytes = 40960 * mib;
    uint64_t taken_bytes = 0; // by other processes
    int count = 1;
    int driver = 99000;       // the newest CUDA that it runs; 0 for no driver
    int missing_library = -1; // an sfit_cuda_library
    size_t cudnn_version = 91000;
    int runtime = 0;              // the CUDA that the program is linked with; 0 for the real one
    bool hides_processes = false; // from NVML, as a container does
};

struct Settings {
    Card card;
    // Orders streams, blocks, warps, lanes and algorithms. With an even seed no work runs until the
    // host waits for it; with an odd one, some runs at once.
    uint64_t seed = 0;
    bool tf32_expected = false;
    int64_t element_limit = INT32_MAX; // of a cuDNN tensor
    uint64_t workspace_per_frame = 0;  // added to what every convolution needs
    int64_t failing_call = -1;         // counted as Record::calls
    int64_t polls_until_ready = 1;     // times that an unfinished event says so
    uint64_t graph_node_bytes = 8192;  // of the card, from a graph's upload or first launch on
    std::string call_that_refuses_capture;
    uint64_t convolution_kernel_bytes = 0; // of the card, from cuDNN's first convolution on
    // Lists an algorithm last that needs no workspace and uses no tensor cores.
    bool slow_algorithm = false;
    int refusal = 0; // a cudnnStatus_t, which the fast algorithm gives when it is run
    bool idle_tensor_cores_expected = false;

    // Mutations of the code under test.
    std::string removed_barrier;      // one of Record::barriers
    int stream_that_never_waits = -1; // in order of creation
    int stream_never_waited_for = -1;
    bool graphs_go_stale = false;   // the first graph of each size is launched for all the others
    size_t workspace_shortfall = 0; // taken from what cuDNN says that it needs
    // These replace the sizes at which the host code splits a library call.
    int64_t slab_bytes = 0, call_elements = 0;
};

struct Record {
    int64_t calls = 0; // that can fail
    std::string failed_call;
    int64_t device_allocations = 0, pinned_allocations = 0;
    uint64_t allocated_bytes = 0;           // by the last cudaMalloc
    int64_t handles_before_allocation = 0;  // of cuBLAS and cuDNN, at the last cudaMalloc
    int64_t live_objects = 0;               // allocations, streams, events, handles and descriptors
    int64_t host_waits = 0;                 // times that the host stood still for the device
    int64_t graphs = 0, graph_launches = 0; // `graphs` counts the instantiated ones that are alive
    uint64_t graph_bytes = 0;
    int64_t launches = 0;    // kernels, memsets and the libraries' calls that have run
    uint64_t most_bytes = 0; // of the card that this process has had at any launch
    int64_t tf32_calls = 0;
    int64_t convolutions = 0, slow_convolutions = 0; // that cuDNN has accepted
    int64_t calls_off_tensor_cores = 0;              // in 16 bits
    uint64_t library_bytes = 0; // of the card: what libraries have taken beyond their modules
    int64_t largest_tensor = 0; // the elements of the largest that cuDNN was shown
    int64_t ranges = 0, open_ranges = 0; // NVTX
    std::set<std::string> barriers;      // "file:line" of each that ran
    std::set<int> waiting_streams;
    std::set<int> gpus; // those that were given a context
    // Broken contracts, which a real card may well forgive today. Any that a test leaves here
    // fail it.
    std::vector<std::string> violations;
};

// Starts afresh with another card. Whatever is still alive counts as a violation, and those stay.
void reset(const Settings &settings = {});
Settings &settings();
Record &record();
// The calling thread's, which starts as 0.
int &current_gpu();
// Takes them out of the record.
std::vector<std::string> violations();

} // namespace emulator

#endif
