/* Memory windows: type 1, and type 2B, which serves only the QP that bound it. */
#include "objects.h"

enum {
    WINDOW_WRITES = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
    WINDOW_ACCESS = WINDOW_WRITES | IBV_ACCESS_REMOTE_READ,
};

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
    if (type != IBV_MW_TYPE_1 && type != IBV_MW_TYPE_2)
        return null_with_errno(EINVAL);
    LOCKED struct node *node = context_lock(pd->context);
    struct window *window = node ? calloc(1, sizeof *window) : NULL;
    if (!window)
        return NULL;
    window->mkey = (struct mkey){.pd = pd, .window = window};
    int error = key_add(&node->keys, &window->mkey);
    if (error) {
        free(window);
        return null_with_errno(error);
    }
    ((struct pd *)pd)->users++;
    window->ibv =
        (struct ibv_mw){.context = pd->context, .pd = pd, .rkey = window->mkey.key, .type = type};
    return &window->ibv;
}

static void unbind(struct window *window)
{
    if (window->region)
        window->region->windows--;
    window->region = NULL;
    window->mkey.access = 0;
}

static int dealloc_mw(struct ibv_mw *mw)
{
    struct window *window = (struct window *)mw;
    LOCKED struct node *node = context_lock_even_if_failed(mw->context);
    if (!node)
        return EIO;
    unbind(window);
    key_remove(&node->keys, &window->mkey);
    ((struct pd *)mw->pd)->users--;
    free(window);
    return 0;
}

static int bind_type_1(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
    struct ibv_send_wr *bad;
    struct ibv_send_wr wr = {
        .wr_id = bind->wr_id,
        .opcode = IBV_WR_BIND_MW,
        .send_flags = bind->send_flags,
        .bind_mw = {.mw = mw, .rkey = ibv_inc_rkey(mw->rkey), .bind_info = bind->bind_info},
    };
    int error = post_send(qp, &wr, &bad);
    if (!error)
        mw->rkey = wr.bind_mw.rkey;
    return error;
}

static struct window *find_window(struct qp *qp, uint32_t key)
{
    struct mkey *mkey = key_slot(&qp->context->node->keys, key);
    return mkey && mkey->pd == qp->ibv.pd ? mkey->window : NULL;
}

static struct region *find_region(struct qp *qp, const struct binding *binding)
{
    uint32_t needed = IBV_ACCESS_MW_BIND;
    if (binding->access & WINDOW_WRITES)
        needed |= IBV_ACCESS_LOCAL_WRITE;
    /* No window has these rights, so what allows them is a region. */
    if (!remote_memory(qp, binding->region_key, binding->address, binding->length, needed))
        return NULL;
    return CONTAINER(key_slot(&qp->context->node->keys, binding->region_key), struct region, mkey);
}

enum ibv_wc_status window_bind(struct qp *qp, const struct binding *binding)
{
    struct window *window = find_window(qp, binding->window_key);
    if (!window)
        return IBV_WC_MW_BIND_ERR;
    bool type_2 = window->ibv.type == IBV_MW_TYPE_2;
    bool zero_based = binding->access & IBV_ACCESS_ZERO_BASED;
    if (type_2 ? window->region || !binding->length : zero_based)
        return IBV_WC_MW_BIND_ERR;
    struct region *region = binding->length ? find_region(qp, binding) : NULL;
    if (binding->length && !region)
        return IBV_WC_MW_BIND_ERR;

    unbind(window);
    window->mkey.key = (window->mkey.key & ~0xffu) | (binding->new_key & 0xff);
    if (region) {
        region->windows++;
        window->region = region;
        window->qp_num = qp->ibv.qp_num;
        window->mkey.memory = region->mkey.memory + (binding->address - region->mkey.iova);
        window->mkey.iova = zero_based ? 0 : binding->address;
        window->mkey.length = binding->length;
        window->mkey.access = binding->access & WINDOW_ACCESS;
    }
    return IBV_WC_SUCCESS;
}

bool window_invalidate(struct qp *qp, uint32_t key)
{
    struct window *window = find_window(qp, key);
    if (!window || window->mkey.key != key || window->ibv.type != IBV_MW_TYPE_2)
        return false;
    if (window->region && window->qp_num != qp->ibv.qp_num)
        return false;
    unbind(window);
    return true;
}

void window_install(struct verbs_context *verbs)
{
    verbs->context.ops.alloc_mw = alloc_mw;
    verbs->context.ops.dealloc_mw = dealloc_mw;
    verbs->context.ops.bind_mw = bind_type_1;
}
