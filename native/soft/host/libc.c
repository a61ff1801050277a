/* Finding the functions that this library has replaced. */
#include "libc.h"

#include <dlfcn.h>

/* dlsym skips symbols that are kept only for old programs, such as __xstat. */
static const char *const old_versions[] = {"GLIBC_2.2.5", "GLIBC_2.4", "GLIBC_2.17"};

void *next_definition(void *_Atomic *cache, const char *name)
{
    void *function = LOAD(*cache);
    if (function)
        return function;
    int error = errno;
    function = dlsym(RTLD_NEXT, name);
    for (size_t i = 0; !function && i < LENGTH(old_versions); i++)
        function = dlvsym(RTLD_NEXT, name, old_versions[i]);
    if (!function)
        dlerror();
    STORE(*cache, function);
    errno = error;
    return function;
}

/* AddressSanitizer refuses to start behind a preloaded library unless it is told that this is fine.
 * ASAN_OPTIONS tells it too, but a test script often sets that afresh. */
EXPORT const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}
