/* The only file that calls MPI. */
#include "base/error.h"
#include "base/hooks.h"
#include "comm/link.h"

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define NOTE_TAG 0

struct sfit_link {
    const sfit_hooks *hooks;
    MPI_Comm comm;
    int rank, size;
    bool owns_mpi;
    MPI_Request round;
    /* Notes are sent synchronously, so a finished request means that the note has been taken. */
    size_t note_bytes;
    char *notes;        /* one for each rank, then the announcement, then the one coming in */
    MPI_Request *sends; /* a note to each rank, then the announcement to each */
    MPI_Request receive;
};

static sfit_status check(int code, const char *call, sfit_error *error) {
    if (code == MPI_SUCCESS) {
        return SFIT_OK;
    }
    char text[MPI_MAX_ERROR_STRING];
    int length = 0;
    const bool known = MPI_Error_string(code, text, &length) == MPI_SUCCESS;
    return SFIT_FAIL(error, SFIT_RANK_LOST, "%.*s failed: %s", (int)strcspn(call, "("), call,
                     known ? text : "unknown error");
}

#define TRY_MPI(call) SFIT_TRY(check((call), #call, error))

void sfit_link_describe(sfit_world_info *info) {
    char text[MPI_MAX_LIBRARY_VERSION_STRING];
    int length = 0;
    const char *name = MPI_Get_library_version(text, &length) == MPI_SUCCESS ? text : "MPI";
    (void)snprintf(info->library, sizeof info->library, "%.*s, for %s", (int)strcspn(name, ",\n"),
                   name, SFIT_MPIRUN);
    info->built = true;
}

bool sfit_link_started(void) {
    int started = 0;
    return MPI_Initialized(&started) == MPI_SUCCESS && started;
}

static char *note_at(const sfit_link *link, int index) {
    return link->notes + (size_t)index * link->note_bytes;
}

static sfit_status expect_note(sfit_link *link, sfit_error *error) {
    TRY_MPI(MPI_Irecv(note_at(link, link->size + 1), (int)link->note_bytes, MPI_BYTE,
                      MPI_ANY_SOURCE, NOTE_TAG, link->comm, &link->receive));
    return SFIT_OK;
}

static sfit_status start_mpi(sfit_link *link, sfit_error *error) {
    int finalized = 0, level = 0;
    TRY_MPI(MPI_Finalized(&finalized));
    if (finalized) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "MPI has been finalized; to join more than once, initialise it yourself");
    }
    link->owns_mpi = !sfit_link_started();
    /* A world calls MPI from two threads in turn, and a caller with its own MPI from a third. */
    const int needed = link->owns_mpi ? MPI_THREAD_SERIALIZED : MPI_THREAD_MULTIPLE;
    if (link->owns_mpi) {
        TRY_MPI(MPI_Init_thread(NULL, NULL, needed, &level));
    } else {
        TRY_MPI(MPI_Query_thread(&level));
    }
    if (level < needed) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED,
                         "MPI runs without threads: initialise it with MPI_THREAD_MULTIPLE");
    }
    return SFIT_OK;
}

static sfit_status find_place(sfit_link *link, MPI_Comm ranks, sfit_world_info *place,
                              sfit_error *error) {
    if (ranks == MPI_COMM_NULL) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "`mpi_communicator` is MPI_COMM_NULL; a process that is not among the "
                         "ranks must not join");
    }
    TRY_MPI(MPI_Comm_dup(ranks, &link->comm));
    TRY_MPI(MPI_Comm_set_errhandler(link->comm, MPI_ERRORS_RETURN));
    TRY_MPI(MPI_Comm_rank(link->comm, &link->rank));
    TRY_MPI(MPI_Comm_size(link->comm, &link->size));
    place->rank = link->rank;
    place->size = link->size;
    MPI_Comm machine = MPI_COMM_NULL;
    TRY_MPI(MPI_Comm_split_type(link->comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine));
    TRY_MPI(MPI_Comm_rank(machine, &place->local_rank));
    TRY_MPI(MPI_Comm_size(machine, &place->local_size));
    TRY_MPI(MPI_Comm_free(&machine));
    return SFIT_OK;
}

static sfit_status open_link(sfit_link *link, const MPI_Comm *callers, sfit_world_info *place,
                             sfit_error *error) {
    SFIT_TRY(start_mpi(link, error));
    SFIT_TRY(find_place(link, callers ? *callers : MPI_COMM_WORLD, place, error));
    link->notes = sfit_allocate(link->hooks, (size_t)link->size + 2, link->note_bytes);
    link->sends = sfit_allocate(link->hooks, (size_t)link->size, sizeof(MPI_Request[2]));
    if (!link->notes || !link->sends) {
        return SFIT_FAIL_MEMORY(error);
    }
    for (int i = 0; i < 2 * link->size; i++) {
        link->sends[i] = MPI_REQUEST_NULL;
    }
    return expect_note(link, error);
}

static void free_link(sfit_link *link) {
    sfit_release(link->notes);
    sfit_release(link->sends);
    sfit_release(link);
}

sfit_status sfit_link_open(const sfit_world_options *options, size_t note_bytes, sfit_link **link,
                           sfit_world_info *place, sfit_error *error) {
    sfit_link *opened = sfit_allocate(options->hooks, 1, sizeof *opened);
    if (!opened) {
        return SFIT_FAIL_MEMORY(error);
    }
    opened->hooks = options->hooks;
    opened->note_bytes = note_bytes;
    const sfit_status status = open_link(opened, options->mpi_communicator, place, error);
    if (status != SFIT_OK) {
        free_link(opened);
        return status;
    }
    *link = opened;
    return SFIT_OK;
}

/* Throws notes away until the requests are done. */
static sfit_status drain_until(sfit_link *link, int count, MPI_Request *requests,
                               sfit_error *error) {
    for (int done = 0; !done;) {
        int32_t from = -1;
        SFIT_TRY(sfit_link_fetch(link, NULL, &from, error));
        TRY_MPI(MPI_Testall(count, requests, &done, MPI_STATUSES_IGNORE));
        if (!done && from < 0) {
            (void)nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
        }
    }
    return SFIT_OK;
}

/* Once every rank has seen its own notes taken, none is left on the way. */
sfit_status sfit_link_close(sfit_link *link, sfit_error *error) {
    SFIT_TRY(drain_until(link, 2 * link->size, link->sends, error));
    TRY_MPI(MPI_Ibarrier(link->comm, &link->round));
    SFIT_TRY(drain_until(link, 1, &link->round, error));
    TRY_MPI(MPI_Cancel(&link->receive));
    TRY_MPI(MPI_Wait(&link->receive, MPI_STATUS_IGNORE));
    TRY_MPI(MPI_Comm_free(&link->comm));
    if (link->owns_mpi) {
        TRY_MPI(MPI_Finalize());
    }
    free_link(link);
    return SFIT_OK;
}

static sfit_status start_spaced(sfit_link *link, const sfit_round *round, MPI_Datatype spaced,
                                sfit_error *error) {
    const int bytes = (int)round->bytes;
    if (round->kind == SFIT_ROUND_DEAL) {
        TRY_MPI(MPI_Ialltoall(round->from, 1, spaced, round->to, bytes, MPI_BYTE, link->comm,
                              &link->round));
    } else {
        TRY_MPI(MPI_Iallgather(round->from ? round->from : MPI_IN_PLACE, bytes, MPI_BYTE, round->to,
                               1, spaced, link->comm, &link->round));
    }
    return SFIT_OK;
}

sfit_status sfit_link_start(sfit_link *link, const sfit_round *round, sfit_error *error) {
    if (round->kind == SFIT_ROUND_OR) {
        TRY_MPI(MPI_Iallreduce(MPI_IN_PLACE, round->to, (int)round->bytes, MPI_BYTE, MPI_BOR,
                               link->comm, &link->round));
        return SFIT_OK;
    }
    /* The stride goes in a type's extent, which unlike a displacement is not limited to an int. */
    MPI_Datatype piece = MPI_DATATYPE_NULL, spaced = MPI_DATATYPE_NULL;
    TRY_MPI(MPI_Type_contiguous((int)round->bytes, MPI_BYTE, &piece));
    TRY_MPI(MPI_Type_create_resized(piece, 0, (MPI_Aint)round->stride, &spaced));
    TRY_MPI(MPI_Type_free(&piece));
    TRY_MPI(MPI_Type_commit(&spaced));
    SFIT_TRY(start_spaced(link, round, spaced, error));
    TRY_MPI(MPI_Type_free(&spaced));
    return SFIT_OK;
}

sfit_status sfit_link_test(sfit_link *link, bool *done, sfit_error *error) {
    int flag = 0;
    TRY_MPI(MPI_Test(&link->round, &flag, MPI_STATUS_IGNORE));
    *done = flag;
    return SFIT_OK;
}

sfit_status sfit_link_post(sfit_link *link, int32_t to, const void *note, sfit_error *error) {
    int taken = 0;
    TRY_MPI(MPI_Test(&link->sends[to], &taken, MPI_STATUS_IGNORE));
    if (taken) {
        memcpy(note_at(link, to), note, link->note_bytes);
        TRY_MPI(MPI_Issend(note_at(link, to), (int)link->note_bytes, MPI_BYTE, to, NOTE_TAG,
                           link->comm, &link->sends[to]));
    }
    return SFIT_OK;
}

void sfit_link_announce(sfit_link *link, const void *note) {
    char *copy = memcpy(note_at(link, link->size), note, link->note_bytes);
    for (int to = 0; to < link->size; to++) {
        MPI_Request *request = &link->sends[link->size + to];
        if (to != link->rank && MPI_Issend(copy, (int)link->note_bytes, MPI_BYTE, to, NOTE_TAG,
                                           link->comm, request) != MPI_SUCCESS) {
            *request = MPI_REQUEST_NULL;
        }
    }
}

sfit_status sfit_link_fetch(sfit_link *link, void *note, int32_t *from, sfit_error *error) {
    int come = 0;
    MPI_Status status;
    TRY_MPI(MPI_Test(&link->receive, &come, &status));
    *from = come ? status.MPI_SOURCE : -1;
    if (!come) {
        return SFIT_OK;
    }
    if (note) {
        memcpy(note, note_at(link, link->size + 1), link->note_bytes);
    }
    return expect_note(link, error);
}
