#include <dlfcn.h>

#define RTLD_NOW ...
#define RTLD_LOCAL ...

void *dlopen(const char *file, int mode);
void *dlsym(void *library, const char *name);
char *dlerror(void);
