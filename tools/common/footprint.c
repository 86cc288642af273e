/* Meson runs this, linked to the libraries that the programs load, and reads from its output how
 * much memory they take before any work starts. */
#include <stdio.h>
#include <stdlib.h>

/* As in heap.c: where huge pages are the default, they would be counted too. */
__attribute__((visibility("default"))) const char *malloc_conf = "thp:never";

int main(void) {
    FILE *status = fopen("/proc/self/status", "re");
    if (status == NULL) {
        return EXIT_FAILURE;
    }
    char line[256];
    while (fgets(line, sizeof line, status) != NULL) {
        fputs(line, stdout);
    }
    fclose(status);
    return EXIT_SUCCESS;
}
