// Stands in for NCCL between processes that each have an emulated card. MPI moves the bytes.
#include "tests/cuda/card/nccl.h"
#include "tests/cuda/card/stand_ins.h"
#include "tests/cuda/simt/simt.h"

#define OMPI_SKIP_MPICXX 1
#include <mpi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <list>
#include <utility>

namespace emulator {
namespace {

using Bytes = std::vector<char>;

enum class Call : uint64_t {
    init,
    finalize,
    all_reduce,
    reduce_scatter,
    all_gather
};

// All ranks must make the same calls in the same order.
struct Header {
    Call call;
    uint64_t count, type;
};

// Every rank's header and data go to every rank.
class Round {
  public:
    Round(int tag, int rank, int size, const Header &header, const Range &data)
        : tag_(tag), rank_(rank), packets_(size), sends_(size, MPI_REQUEST_NULL) {
        Bytes &own = packets_[rank];
        own.resize(sizeof header + data.bytes);
        std::memcpy(own.data(), &header, sizeof header);
        std::copy(data.end() - data.bytes, data.end(), own.begin() + sizeof header);
        for (int peer = 0; peer < size; peer++) {
            if (peer != rank) {
                MPI_Isend(own.data(), static_cast<int>(own.size()), MPI_BYTE, peer, tag,
                          MPI_COMM_WORLD, &sends_[peer]);
            }
        }
    }

    bool is_complete() {
        int complete = 1;
        if (packets_.size() > 1) {
            MPI_Testall(static_cast<int>(sends_.size()), sends_.data(), &complete,
                        MPI_STATUSES_IGNORE);
        }
        for (size_t peer = 0; peer < packets_.size(); peer++) {
            complete = receive(static_cast<int>(peer)) ? complete : 0;
        }
        return complete != 0 && !nccl_faults().link_is_cut;
    }

    [[nodiscard]] bool ranks_agree() const {
        return std::all_of(packets_.begin(), packets_.end(), [&](const Bytes &packet) {
            return std::memcmp(packet.data(), packets_[rank_].data(), sizeof(Header)) == 0;
        });
    }

    template <typename T>
    [[nodiscard]] const T *from(int peer) const {
        return reinterpret_cast<const T *>(packets_[peer].data() + sizeof(Header));
    }

  private:
    bool receive(int peer) {
        int come = packets_[peer].empty() ? 0 : 1;
        MPI_Status status;
        if (come == 0 && MPI_Iprobe(peer, tag_, MPI_COMM_WORLD, &come, &status) == 0 && come != 0) {
            int bytes = 0;
            MPI_Get_count(&status, MPI_BYTE, &bytes);
            packets_[peer].resize(bytes);
            MPI_Recv(packets_[peer].data(), bytes, MPI_BYTE, peer, tag_, MPI_COMM_WORLD, &status);
        }
        return come != 0;
    }

    int tag_, rank_;
    std::vector<Bytes> packets_;
    std::vector<MPI_Request> sends_;
};

struct Communicator {
    int tag = 0, rank = 0, size = 0, gpu = 0;
    ncclResult_t error = ncclSuccess;
    std::function<bool()> in_progress; // returns true when it no longer is
    std::set<std::pair<Call, bool>> connected;
    std::shared_ptr<Round> round; // the one under way
    int64_t unfinished = 0;
    bool finalized = false, aborted = false;

    void start(const Header &header, const Range &data) {
        round = std::make_shared<Round>(tag, rank, size, header, data);
    }

    bool round_is_over() {
        if (!round->is_complete()) {
            return false;
        }
        if (!machine().require(round->ranks_agree(), "ranks differ in a call, count or type")) {
            error = ncclInvalidUsage;
        }
        return true;
    }
};

std::shared_ptr<Communicator> find(ncclComm_t handle) {
    return machine().find<Communicator>(Kind::communicator, handle);
}

// One collective. Its result is rubbish from its start until its end, which comes late.
struct Collective {
    std::shared_ptr<Communicator> on;
    Header header;
    Range send, receive;
    Bytes sent_before, received_before;
    uint64_t delays = machine().streams.draw() % 32;

    static Bytes contents(const Range &range) {
        return {range.end() - range.bytes, range.end()};
    }

    void begin() {
        on->start(header, send);
        std::memset(const_cast<void *>(receive.begin), poison, receive.bytes);
        sent_before = contents(send);
        received_before = contents(receive);
    }

    bool may_end() {
        if (nccl_faults().reports_error) {
            on->error = ncclRemoteError;
        }
        delays -= delays > 0 ? 1 : 0;
        return on->aborted || (delays == 0 && on->error == ncclSuccess && on->round_is_over() &&
                               on->error == ncclSuccess);
    }

    template <typename T>
    void deliver() const {
        T *result = static_cast<T *>(const_cast<void *>(receive.begin));
        const size_t count = header.count;
        const size_t first = header.call == Call::reduce_scatter ? on->rank * count : 0;
        for (int peer = 0; peer < on->size; peer++) {
            const T *theirs = on->round->from<T>(peer) + first;
            if (header.call == Call::all_gather || peer == 0) {
                std::copy_n(theirs, count, result + peer * count);
            } else {
                std::transform(theirs, theirs + count, result, result, std::plus<T>());
            }
        }
    }

    void end() const {
        on->unfinished--;
        if (on->aborted) {
            return;
        }
        machine().require(std::memcmp(send.begin, sent_before.data(), send.bytes) == 0 &&
                              std::memcmp(receive.begin, received_before.data(), receive.bytes) ==
                                  0,
                          "a collective's buffer was written while it ran");
        header.type == ncclFloat64 ? deliver<double>() : deliver<float>();
    }
};

bool is_valid(const Collective &c) {
    Machine &m = machine();
    const Range &shard = c.header.call == Call::all_gather ? c.send : c.receive;
    const Range &whole = c.header.call == Call::all_gather ? c.receive : c.send;
    const size_t place = c.header.call == Call::all_reduce ? 0 : c.on->rank * shard.bytes;
    return m.require(!c.on->in_progress && !c.on->finalized,
                     "a collective is called on a communicator in progress or finalized") &&
           m.require(c.on->gpu == current_gpu(), "a collective is called on another GPU") &&
           m.require(c.header.type == ncclFloat32 || c.header.type == ncclFloat64,
                     "a collective's type is unknown to the stand-in") &&
           m.require(m.memory.space_of(whole) == Space::device &&
                         m.memory.space_of(shard) == Space::device,
                     "a collective's buffer is not wholly in device memory") &&
           m.require(!shard.overlaps(whole) || shard.begin == whole.end() - whole.bytes + place,
                     "a collective's buffers overlap, and not in place");
}

// The work reaches its stream only when the caller has seen the call succeed.
ncclResult_t collect(const Header &header, const void *send, void *receive, ncclComm_t handle,
                     cudaStream_t stream_handle) {
    const auto on = find(handle);
    const auto stream = machine().find<Stream>(Kind::stream, stream_handle);
    if (!on || !stream) {
        return ncclInvalidArgument;
    }
    const size_t bytes = header.count * (header.type == ncclFloat64 ? 8 : 4);
    const auto c = std::make_shared<Collective>(
        Collective{on,
                   header,
                   {send, bytes * (header.call == Call::reduce_scatter ? on->size : 1)},
                   {receive, bytes * (header.call == Call::all_gather ? on->size : 1)},
                   {},
                   {}});
    if (!is_valid(*c)) {
        return ncclInvalidArgument;
    }
    const bool large = std::max(c->send.bytes, c->receive.bytes) > small_message_bytes;
    record().library_bytes +=
        on->connected.emplace(header.call, large).second ? connection_bytes : 0;
    const auto enqueue = [c, stream] {
        c->on->unfinished++;
        Streams::push(*stream, [c] { c->begin(); });
        Streams::push_gate(*stream, [c] { return c->may_end(); });
        Streams::push(*stream, [c] { c->end(); });
        machine().streams.maybe_hurry(*stream);
    };
    uint64_t polls = machine().streams.draw() % 4;
    if (polls == 0) {
        enqueue();
        return ncclSuccess;
    }
    on->in_progress = [=]() mutable { return --polls == 0 && (enqueue(), true); };
    return ncclInProgress;
}

ncclResult_t release(ncclComm_t handle, bool abort) {
    const auto on = find(handle);
    if (!on) {
        return ncclInvalidArgument;
    }
    machine().require(abort || (on->finalized && !on->in_progress),
                      "destroying a communicator would wait for other ranks");
    static std::list<std::shared_ptr<Round>> abandoned; // MPI may still read them
    abandoned.push_back(abort ? on->round : nullptr);
    on->aborted = true;
    on->in_progress = nullptr;
    record().gpus.insert(current_gpu()); // NCCL ends by going back to the thread's GPU
    record().library_bytes -= on->connected.size() * connection_bytes;
    machine().release(Kind::communicator, handle);
    return ncclSuccess;
}

const char *last_error = "";

// NCCL_HOSTID makes NCCL take each process for another machine.
bool has_own_gpu(Communicator &on) {
    if (std::getenv("NCCL_HOSTID") != nullptr) {
        return true;
    }
    std::set<int> gpus;
    for (int peer = 0; peer < on.size; peer++) {
        gpus.insert(*on.round->from<int>(peer));
    }
    return static_cast<int>(gpus.size()) == on.size;
}

namespace stand_in {

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclRemoteError ? "an emulated network error" : "an emulated misuse";
}

const char *ncclGetLastError(ncclComm_t /*handle*/) {
    return last_error;
}

// Only the process that drew an id can guess it, so the others must be told.
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    static int drawn = 0;
    const int tag = 1 + (getpid() + drawn++) % 32000;
    *id = {};
    std::memcpy(std::end(id->internal) - sizeof tag, &tag, sizeof tag);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    const auto on = std::make_shared<Communicator>();
    std::memcpy(&on->tag, std::end(id.internal) - sizeof on->tag, sizeof on->tag);
    if (!machine().require(config->magic == 0xcafebeef && config->blocking == 0,
                           "a communicator would block") ||
        !machine().require(on->tag != 0 && rank >= 0 && rank < size, "a bad id or rank")) {
        return ncclInvalidArgument;
    }
    on->rank = rank;
    on->size = size;
    on->gpu = current_gpu();
    on->start({Call::init, static_cast<uint64_t>(size), 0}, {&on->gpu, sizeof on->gpu});
    on->in_progress = [self = on.get()] {
        const bool over = self->round_is_over();
        if (over && !has_own_gpu(*self)) {
            self->error = ncclInvalidUsage;
            last_error = "two ranks have one GPU";
        }
        return over;
    };
    *handle = static_cast<ncclComm_t>(machine().adopt(Kind::communicator, on));
    return machine().streams.draw() % 2 == 0 ? ncclSuccess : ncclInProgress;
}

ncclResult_t tell(ncclComm_t handle, int Communicator::*fact, int *answer) {
    const auto on = find(handle);
    *answer = on ? *on.*fact : -1;
    return on ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclCommCount(ncclComm_t handle, int *count) {
    return tell(handle, &Communicator::size, count);
}

ncclResult_t ncclCommUserRank(ncclComm_t handle, int *rank) {
    return tell(handle, &Communicator::rank, rank);
}

ncclResult_t ncclCommCuDevice(ncclComm_t handle, int *gpu) {
    return tell(handle, &Communicator::gpu, gpu);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t *state) {
    const auto on = find(handle);
    if (!on) {
        return ncclInvalidArgument;
    }
    if (on->in_progress && on->in_progress()) {
        on->in_progress = nullptr;
    }
    *state = on->error == ncclSuccess && on->in_progress ? ncclInProgress : on->error;
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
    const auto on = find(handle);
    if (!on || !machine().require(on->unfinished == 0 && !on->in_progress,
                                  "a communicator is finalized with work under way")) {
        return ncclInvalidArgument;
    }
    on->finalized = true;
    on->start({Call::finalize, 0, 0}, {});
    on->in_progress = [self = on.get()] { return self->round_is_over(); };
    return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
    return release(handle, false);
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
    for (const bool hangs = nccl_faults().aborting_hangs; hangs;) {
        pause();
    }
    return release(handle, true);
}

ncclResult_t ncclAllReduce(const void *send, void *receive, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
    return op == ncclSum ? collect({Call::all_reduce, count, type}, send, receive, handle, stream)
                         : ncclInvalidArgument;
}

ncclResult_t ncclReduceScatter(const void *send, void *receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
    return op == ncclSum
               ? collect({Call::reduce_scatter, count, type}, send, receive, handle, stream)
               : ncclInvalidArgument;
}

ncclResult_t ncclAllGather(const void *send, void *receive, size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
    return collect({Call::all_gather, count, type}, send, receive, handle, stream);
}

} // namespace stand_in

void fill(sfit_cuda_api *api) {
#define SFIT_PLAIN_STAND_IN(name) api->name = stand_in::name;
    SFIT_NCCL_FUNCTIONS(SFIT_PLAIN_STAND_IN)
}

const bool installed = (fill_nccl = fill, true);

} // namespace

NcclFaults &nccl_faults() {
    static NcclFaults faults;
    return faults;
}

} // namespace emulator

// The stand-in calls MPI beside the world's thread.
int MPI_Init_thread(int *argc, char ***argv, int /*required*/, int *provided) {
    return PMPI_Init_thread(argc, argv, MPI_THREAD_MULTIPLE, provided);
}

// A card works on while its host waits for other hosts, who may be waiting for that work.
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming)
extern "C" sfit_status __real_sfit_link_test(void *link, bool *done, sfit_error *error);
extern "C" sfit_status __wrap_sfit_link_test(void *link, bool *done, sfit_error *error) {
    const sfit_status status = __real_sfit_link_test(link, done, error);
    static thread_local int waited = 0;
    waited = *done ? 0 : waited + 1;
    if (waited > 100 && syscall(SYS_gettid) == getpid()) {
        emulator::machine().streams.run_all();
    }
    return status;
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming)
