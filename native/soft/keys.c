/* Memory keys, and the checks that stand between a key and the bytes.
 * The upper 24 bits of a key index a table. The low 8 differ from one user of an index to the next.
 */
#include "objects.h"

enum { TAG_BITS = 8, SMALLEST_TABLE = 1024 };

static bool grow(struct key_table *table)
{
    uint32_t size = MAX(2 * table->size, SMALLEST_TABLE);
    struct mkey **mkeys = reallocarray(table->mkeys, size, sizeof *mkeys);
    if (!mkeys)
        return false;
    memset(mkeys + table->size, 0, (size - table->size) * sizeof *mkeys);
    table->mkeys = mkeys;
    table->size = size;
    return true;
}

/* Indexes are used in turn, so that a stale key stays invalid for as long as can be. */
int key_add(struct key_table *table, struct mkey *mkey)
{
    if (table->used == MAX_KEYS || (2 * table->used >= table->size && !grow(table)))
        return ENOMEM;
    do
        table->cursor = (table->cursor + 1) % table->size;
    while (!table->cursor || table->mkeys[table->cursor]);
    table->mkeys[table->cursor] = mkey;
    table->used++;
    mkey->key = table->cursor << TAG_BITS | (++table->serial * 89 % 251);
    return 0;
}

void key_remove(struct key_table *table, struct mkey *mkey)
{
    table->mkeys[mkey->key >> TAG_BITS] = NULL;
    table->used--;
}

/* What has this key's index, whatever its tag. */
struct mkey *key_slot(struct key_table *table, uint32_t key)
{
    uint32_t index = key >> TAG_BITS;
    return index < table->size ? table->mkeys[index] : NULL;
}

static struct mkey *find(struct ibv_pd *pd, uint32_t key, uint64_t address, uint64_t length,
                         uint32_t access)
{
    struct mkey *mkey = key_slot(&context_of(pd->context)->node->keys, key);
    bool allowed = mkey && mkey->key == key && mkey->pd == pd &&
                   (mkey->access & access) == access && address >= mkey->iova &&
                   length <= mkey->length && address - mkey->iova <= mkey->length - length;
    return allowed ? mkey : NULL;
}

static uint8_t *local_memory(struct ibv_pd *pd, const struct ibv_sge *sge, uint32_t access)
{
    struct mkey *mkey = find(pd, sge->lkey, sge->addr, sge->length, access);
    return mkey && !mkey->window ? mkey->memory + (sge->addr - mkey->iova) : NULL;
}

uint8_t *remote_memory(struct qp *qp, uint32_t key, uint64_t address, uint64_t length,
                       uint32_t access)
{
    struct mkey *mkey = find(qp->ibv.pd, key, address, length, access);
    if (!mkey)
        return NULL;
    struct window *window = mkey->window;
    if (window && window->ibv.type == IBV_MW_TYPE_2 && window->qp_num != qp->ibv.qp_num)
        return NULL;
    return mkey->memory + (address - mkey->iova);
}

bool sges_allow(struct qp *qp, const struct ibv_sge *sges, unsigned count, uint32_t access)
{
    for (unsigned i = 0; i < count; i++)
        if (sges[i].length && !local_memory(qp->ibv.pd, &sges[i], access))
            return false;
    return true;
}

static inline enum ibv_wc_status transfer(struct ibv_pd *pd, const struct ibv_sge *sges,
                                          unsigned count, uint32_t offset, uint8_t *packet,
                                          uint32_t length, bool inward)
{
    for (const struct ibv_sge *sge = sges; length && sge < sges + count; sge++) {
        if (offset >= sge->length) {
            offset -= sge->length;
            continue;
        }
        uint32_t part = MIN(length, sge->length - offset);
        uint8_t *memory = local_memory(pd, sge, inward ? IBV_ACCESS_LOCAL_WRITE : 0);
        if (!memory || !(inward ? dma_copy(memory + offset, packet, part)
                                : dma_copy(packet, memory + offset, part)))
            return IBV_WC_LOC_PROT_ERR;
        packet += part;
        length -= part;
        offset = 0;
    }
    return length ? IBV_WC_LOC_LEN_ERR : IBV_WC_SUCCESS;
}

enum ibv_wc_status gather(struct qp *qp, const struct request *request, uint32_t offset,
                          uint8_t *out, uint32_t length)
{
    if (!(request->flags & IBV_SEND_INLINE))
        return transfer(qp->ibv.pd, request->sges, request->num_sge, offset, out, length, false);
    memcpy(out, (const uint8_t *)request->sges + offset, length);
    return IBV_WC_SUCCESS;
}

enum ibv_wc_status scatter(struct ibv_pd *pd, const struct ibv_sge *sges, unsigned count,
                           uint32_t offset, const void *data, uint32_t length)
{
    return transfer(pd, sges, count, offset, (uint8_t *)data, length, true);
}

/* As libmlx5 does: with no look at the key, and no guard against a fault. */
enum ibv_wc_status scatter_with_cpu(const struct ibv_sge *sges, unsigned count, const uint8_t *data,
                                    uint32_t length)
{
    for (const struct ibv_sge *sge = sges; length && sge < sges + count; sge++) {
        uint32_t part = MIN(length, sge->length);
        memcpy((void *)(uintptr_t)sge->addr, data, part);
        data += part;
        length -= part;
    }
    return length ? IBV_WC_LOC_LEN_ERR : IBV_WC_SUCCESS;
}
