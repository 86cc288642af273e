/* What conda-forge's oneDNN and Lerc use of libstdc++ beyond what manylinux_2_28 promises, in terms
 * of what it does promise. Bundling a newer libstdc++ is no answer, because two of them in one
 * process share some of their state. These serve only where the system's lacks them. */
#include <stddef.h>

#define EXPORTED __attribute__((visibility("default")))
#define EXCEPTION_PTR "_ZNSt15__exception_ptr13exception_ptr"

void copy_exception_ptr(void **to, void *const *from) __asm__(EXCEPTION_PTR "C1ERKS0_");
void destroy_exception_ptr(void **self) __asm__(EXCEPTION_PTR "D1Ev");
void *begin_catch(void *exception) __asm__("__cxa_begin_catch");
_Noreturn void terminate(void) __asm__("_ZSt9terminatev");
_Noreturn void throw_for_new(void) __asm__("__cxa_throw_bad_array_new_length");

EXPORTED void add_reference(void *const *self) __asm__(EXCEPTION_PTR "9_M_addrefEv");
EXPORTED void release(void **self) __asm__(EXCEPTION_PTR "10_M_releaseEv");
EXPORTED _Noreturn void throw_for_allocator(void) __asm__("_ZSt28__throw_bad_array_new_lengthv");
EXPORTED _Noreturn void call_terminate(void *exception) __asm__("__cxa_call_terminate");

void add_reference(void *const *self) {
    void *never_destroyed = NULL;
    copy_exception_ptr(&never_destroyed, self);
}

void release(void **self) {
    destroy_exception_ptr(self);
}

void throw_for_allocator(void) {
    throw_for_new();
}

void call_terminate(void *exception) {
    if (exception != NULL) {
        (void)begin_catch(exception);
    }
    terminate();
}
