/* Protection domains and memory regions. */
#include "objects.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

enum {
    NEEDS_LOCAL_WRITE = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
    WRITES = IBV_ACCESS_LOCAL_WRITE | NEEDS_LOCAL_WRITE | IBV_ACCESS_MW_BIND,
    PLAIN_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                   IBV_ACCESS_OPTIONAL_RANGE,
    KNOWN_ACCESS = WRITES | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_ZERO_BASED | IBV_ACCESS_HUGETLB |
                   IBV_ACCESS_OPTIONAL_RANGE,
};

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    LOCKED struct node *node = context_lock(context);
    struct pd *pd = node ? calloc(1, sizeof *pd) : NULL;
    if (!pd)
        return NULL;
    pd->ibv.context = context;
    return &pd->ibv;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    LOCKED struct node *node = context_lock_even_if_failed(pd->context);
    if (!node)
        return EIO;
    if (((struct pd *)pd)->users)
        return EBUSY;
    free(pd);
    return 0;
}

/* Faults the pages in as pinning would, which also tells whether they allow the access. */
static bool is_mapped(void *memory, size_t length, bool writable)
{
    size_t lead = (uintptr_t)memory % sysconf(_SC_PAGESIZE);
    void *start = (void *)((uintptr_t)memory - lead);
    int advice = writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    if (madvise(start, 0, advice)) /* Linux before 5.14. */
        return !msync(start, lead + length, MS_ASYNC);
    return !madvise(start, lead + length, advice);
}

static int check_registration(void *memory, size_t length, uint64_t iova, unsigned access)
{
    if (access & IBV_ACCESS_ON_DEMAND)
        return EOPNOTSUPP;
    if (access & ~KNOWN_ACCESS ||
        (access & NEEDS_LOCAL_WRITE && !(access & IBV_ACCESS_LOCAL_WRITE)))
        return EINVAL;
    if (!length || (uintptr_t)memory + length < length || iova + length < length)
        return EINVAL;
    return is_mapped(memory, length, access & WRITES) ? 0 : EFAULT;
}

static struct mkey make_mkey(struct ibv_pd *pd, void *memory, size_t length, uint64_t iova,
                             unsigned access)
{
    return (struct mkey){
        .pd = pd,
        .memory = memory,
        .iova = access & IBV_ACCESS_ZERO_BASED ? 0 : iova,
        .length = length,
        .access = access,
    };
}

static void fill_ibv_mr(struct region *region)
{
    struct mkey *mkey = &region->mkey;
    region->ibv = (struct ibv_mr){
        .context = mkey->pd->context,
        .pd = mkey->pd,
        .addr = mkey->memory,
        .length = mkey->length,
        .handle = mkey->key,
        .lkey = mkey->key,
        .rkey = mkey->key,
    };
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *memory, size_t length, uint64_t iova,
                                unsigned access)
{
    if (HAS(context_of(pd->context), plain_access_only) && access & ~PLAIN_ACCESS)
        return null_with_errno(EINVAL);
    int error = check_registration(memory, length, iova, access);
    if (error)
        return null_with_errno(error);
    dma_install_guard();

    LOCKED struct node *node = context_lock(pd->context);
    if (!node)
        return NULL;
    if ((error = faults_trigger(context_of(pd->context), TRIGGER_REGISTRATION, 0)))
        return null_with_errno(error);
    struct region *region = calloc(1, sizeof *region);
    if (!region)
        return NULL;
    region->mkey = make_mkey(pd, memory, length, iova, access);
    if ((error = key_add(&node->keys, &region->mkey))) {
        free(region);
        return null_with_errno(error);
    }
    ((struct pd *)pd)->users++;
    fill_ibv_mr(region);
    return &region->ibv;
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *memory, size_t length, uint64_t iova,
                               int access)
{
    return ibv_reg_mr_iova2(pd, memory, length, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *memory, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, memory, length, (uintptr_t)memory, access);
}

/* The mapping is the device's own: `iova` is no address of the program's. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access)
{
    struct stat status;
    size_t page = sysconf(_SC_PAGESIZE), lead = offset % page;
    if (!HAS(context_of(pd->context), dmabuf))
        return null_with_errno(EOPNOTSUPP);
    if (fstat(fd, &status))
        return NULL;
    uint64_t size = status.st_size;
    if (iova % page != lead || offset > size || length > size - offset)
        return null_with_errno(EINVAL);
    int protection = PROT_READ | (access & WRITES ? PROT_WRITE : 0);
    uint8_t *pages = mmap(NULL, lead + length, protection, MAP_SHARED, fd, offset - lead);
    if (pages == MAP_FAILED)
        return NULL;
    struct ibv_mr *mr = ibv_reg_mr_iova2(pd, pages + lead, length, iova, access);
    if (mr) {
        mr->addr = (void *)(uintptr_t)offset;
        ((struct region *)mr)->mapping = (struct iovec){pages, lead + length};
    } else {
        munmap(pages, lead + length);
    }
    return mr;
}

static int reregister(struct region *region, int flags, struct ibv_pd *pd, void *memory,
                      size_t length, unsigned access)
{
    struct mkey old = region->mkey;
    uint64_t iova = (uintptr_t)memory;
    if (!(flags & IBV_REREG_MR_CHANGE_TRANSLATION))
        memory = old.memory, length = old.length, iova = old.iova;
    if (!(flags & IBV_REREG_MR_CHANGE_PD))
        pd = old.pd;
    if (!(flags & IBV_REREG_MR_CHANGE_ACCESS))
        access = old.access;
    if (flags & ~IBV_REREG_MR_FLAGS_SUPPORTED || !pd || pd->context != old.pd->context)
        return EINVAL;
    int error = check_registration(memory, length, iova, access);
    if (error)
        return error;

    LOCKED struct node *node = context_lock(pd->context);
    if (!node)
        return EIO;
    if (region->windows)
        return EBUSY;
    ((struct pd *)old.pd)->users--;
    ((struct pd *)pd)->users++;
    region->mkey = make_mkey(pd, memory, length, iova, access);
    region->mkey.key = old.key;
    fill_ibv_mr(region);
    return 0;
}

int ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *memory, size_t length,
                 int access)
{
    int error = reregister((struct region *)mr, flags, pd, memory, length, access);
    if (!error)
        return 0;
    errno = error;
    return IBV_REREG_MR_ERR_INPUT;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    struct region *region = (struct region *)mr;
    LOCKED struct node *node = context_lock_even_if_failed(mr->context);
    if (!node)
        return EIO;
    if (region->windows)
        return EBUSY;
    key_remove(&node->keys, &region->mkey);
    ((struct pd *)mr->pd)->users--;
    if (region->mapping.iov_len)
        munmap(region->mapping.iov_base, region->mapping.iov_len);
    free(region);
    return 0;
}

/* No page is pinned, so a fork needs no care. */
int ibv_fork_init(void)
{
    return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}
