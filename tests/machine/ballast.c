/* A library to preload, which takes memory that no plan can foresee, as a site's MPI or profiler
 * does. BALLAST says when it takes its 48 MiB: at the "start", for a "moment" there, or "late". */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define BYTES (48 << 20)

static void *take(void) {
    return mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1,
                0);
}

/* Once the file "now" exists, which it then removes. */
static void *take_late(void *unused) {
    while (access("now", F_OK) != 0) {
        (void)usleep(1000);
    }
    (void)take();
    (void)unlink("now");
    return unused;
}

__attribute__((constructor)) static void load(void) {
    const char *when = getenv("BALLAST");
    pthread_t thread;
    if (when == NULL || strcmp(when, "start") == 0) {
        (void)take();
    } else if (strcmp(when, "moment") == 0) {
        (void)munmap(take(), BYTES);
    } else {
        (void)pthread_create(&thread, NULL, take_late, NULL);
    }
}
