/* Preloaded, it makes flushing a regular file take as long as on a busy file server. */
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define SECONDS 5

__attribute__((visibility("default"))) int fsync(int fd) {
    struct stat about;
    if (fstat(fd, &about) == 0 && S_ISREG(about.st_mode)) {
        fputs("a slow flush\n", stderr);
        sleep(SECONDS);
    }
    return 0;
}

__attribute__((visibility("default"))) int fdatasync(int fildes) {
    return fsync(fildes);
}
