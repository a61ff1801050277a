/* Replacing functions of the C library. A replacement takes effect only where this library is
 * preloaded; where it is opened with dlopen, only its own calls reach it.
 */
#pragma once

#include "../base.h"

void *next_definition(void *_Atomic *cache, const char *name);

/* Begins the definition of a replacement. It gets the symbol's name from the assembler, so the C
 * library's macros and nonnull attributes do not apply to it. The next definition is looked up at
 * load time, because dlsym is not safe in a signal handler.
 */
#define INTERPOSE(result, name, ...)                                                               \
    static void *_Atomic next_##name;                                                              \
    __attribute__((constructor)) static void look_up_##name(void)                                  \
    {                                                                                              \
        next_definition(&next_##name, #name);                                                      \
    }                                                                                              \
    EXPORT result interposed_##name(__VA_ARGS__) __asm__(#name);                                   \
    result interposed_##name(__VA_ARGS__)

/* For a macro that is given the parameters in parentheses. */
#define LIST(...) __VA_ARGS__

/* The function that an INTERPOSE earlier in the same file has replaced. */
#define REAL(name) ((__typeof__(&interposed_##name))next_definition(&next_##name, #name))
