/* A file that one process at a time has, under a fixed name. The system drops the lock when its
 * process dies, so what a killed one left is taken over and does not pile up. */
#ifndef SFIT_TOOL_LOCKED_FILE_H
#define SFIT_TOOL_LOCKED_FILE_H

/* Makes the file if need be, and returns it open for writing; or -1, with errno EWOULDBLOCK if
 * another process has it. Where the file system has no locks it is only opened. Rename or remove it
 * before closing it. */
int sfit_locked_file_open(const char *path);

#endif
