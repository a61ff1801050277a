// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* An InfiniBand port for the vm-ib lab's guest, so that Linux's ib_ipoib, SA client and MAD layer
 * have one to run on. It has UD queue pairs and QP 1, and nothing else.
 *
 * It carries no packet itself. The bridge (_bridge.py) reads what is sent from /dev/ibport and
 * writes what arrives there, one message to a call. Each UD queue pair here has a twin of the same
 * number on the embedded device. The port appears when the bridge first describes it.
 *
 * One lock guards every list and the port's attributes.
 */
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/poll.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_verbs.h>

enum { MAX_PKEYS = 64, MAX_MTU = 4096, MAX_SEND_SGE = 18, BRIDGE_TIMEOUT = 60 * HZ };

/* These three are mirrored in _messages.py. */
enum message_type {
    CREATE_QP, /* answered in kind, with the number */
    MODIFY_QP,
    DESTROY_QP,
    ATTACH,
    DETACH,
    DATAGRAM, /* one that arrives starts with room for its GRH */
    PORT,     /* from the bridge, with `struct attributes` */
    EVENT,    /* from the bridge, with the event's number as a byte */
};

struct message {
    u32 type, qpn;
    u32 remote_qpn, qkey, flow_label;
    u16 lid, pkey_index;
    u8 sl, has_grh, hop_limit, traffic_class;
    u8 gid[16];
    u8 data[];
};

struct attributes {
    u8 gid[16];
    u16 lid, sm_lid, sm_sl, state, mtu;
    u16 pkeys[MAX_PKEYS];
};

/* A posted request, which later lies in its CQ; or a command for the bridge, with no `qp`. */
struct request {
    struct list_head entry;
    struct qp *qp;
    struct ib_wc wc;
    void *buffer; /* of a receive */
    size_t length;
    struct message message;
};

struct port {
    struct ib_device ib;
};

struct pd {
    struct ib_pd ib;
};

struct ah {
    struct ib_ah ib;
    struct rdma_ah_attr attr;
};

struct cq {
    struct ib_cq ib;
    struct list_head completions;
    bool armed;
};

struct qp {
    struct ib_qp ib;
    struct list_head entry, receives;
    enum ib_qp_state state;
    u32 qkey;
    u16 pkey_index;
};

static DEFINE_SPINLOCK(lock);
static LIST_HEAD(qps);
static LIST_HEAD(outgoing);
static DECLARE_WAIT_QUEUE_HEAD(bridge_waits);
static struct attributes attributes;
static struct port *port; /* once it is registered */

static DEFINE_MUTEX(creating);
static DECLARE_COMPLETION(created);
static u32 created_qpn;

#define OURS(type, pointer) container_of(pointer, struct type, ib)

/* Requests and completions */

static struct request *new_request(enum message_type type, u32 qpn, size_t length)
{
    struct request *request = kzalloc(sizeof *request + length, GFP_ATOMIC);

    if (request) {
        request->message.type = type;
        request->message.qpn = qpn;
        request->length = length;
    }
    return request;
}

static void finish(struct request *request, enum ib_wc_status status)
{
    struct ib_qp *qp = &request->qp->ib;
    struct cq *cq = OURS(cq, request->wc.opcode == IB_WC_RECV ? qp->recv_cq : qp->send_cq);

    lockdep_assert_held(&lock);
    request->wc.status = status;
    request->wc.qp = qp;
    request->wc.port_num = 1;
    list_move_tail(&request->entry, &cq->completions);
    if (cq->armed && cq->ib.comp_handler) {
        cq->armed = false;
        cq->ib.comp_handler(&cq->ib, cq->ib.cq_context);
    }
}

static void flush(struct qp *qp)
{
    struct request *request, *next;

    list_for_each_entry_safe(request, next, &qp->receives, entry)
        finish(request, IB_WC_WR_FLUSH_ERR);
    list_for_each_entry_safe(request, next, &outgoing, entry)
        if (request->qp == qp)
            finish(request, IB_WC_WR_FLUSH_ERR);
}

static void discard_completions(struct ib_cq *cq, struct qp *qp)
{
    struct request *request, *next;

    list_for_each_entry_safe(request, next, &OURS(cq, cq)->completions, entry)
        if (request->qp == qp) {
            list_del(&request->entry);
            kfree(request);
        }
}

static void discard_requests(struct qp *qp)
{
    flush(qp);
    discard_completions(qp->ib.send_cq, qp);
    discard_completions(qp->ib.recv_cq, qp);
}

static int enqueue(struct request *request, struct list_head *queue)
{
    if (!request)
        return -ENOMEM;
    guard(spinlock_irqsave)(&lock);
    list_add_tail(&request->entry, queue);
    if (request->qp && request->qp->state == IB_QPS_ERR)
        finish(request, IB_WC_WR_FLUSH_ERR);
    else if (queue == &outgoing)
        wake_up(&bridge_waits);
    return 0;
}

static struct request *new_send(struct qp *qp, const struct ib_send_wr *wr)
{
    const struct rdma_ah_attr *path = &OURS(ah, ud_wr(wr)->ah)->attr;
    size_t length = 0;

    for (int i = 0; i < wr->num_sge; i++)
        length += wr->sg_list[i].length;
    struct request *request = new_request(DATAGRAM, qp->ib.qp_num, length);
    if (!request)
        return NULL;
    request->qp = qp;
    request->wc = (struct ib_wc){.wr_id = wr->wr_id, .opcode = IB_WC_SEND};

    struct message *message = &request->message;
    message->remote_qpn = ud_wr(wr)->remote_qpn;
    message->qkey = ud_wr(wr)->remote_qkey;
    message->pkey_index = qp->ib.qp_type == IB_QPT_GSI ? ud_wr(wr)->pkey_index : 0;
    message->lid = rdma_ah_get_dlid(path);
    message->sl = path->sl;
    if (path->ah_flags & IB_AH_GRH) {
        memcpy(message->gid, path->grh.dgid.raw, sizeof message->gid);
        message->flow_label = path->grh.flow_label;
        message->hop_limit = path->grh.hop_limit;
        message->traffic_class = path->grh.traffic_class;
    }
    u8 *end = message->data;
    for (const struct ib_sge *sge = wr->sg_list; sge < wr->sg_list + wr->num_sge; sge++) {
        memcpy(end, ib_virt_dma_to_ptr(sge->addr), sge->length);
        end += sge->length;
    }
    return request;
}

static struct request *new_receive(struct qp *qp, const struct ib_recv_wr *wr)
{
    struct request *request = new_request(DATAGRAM, qp->ib.qp_num, 0);

    if (request) {
        request->qp = qp;
        request->wc = (struct ib_wc){.wr_id = wr->wr_id, .opcode = IB_WC_RECV};
        request->buffer = ib_virt_dma_to_ptr(wr->sg_list->addr);
        request->length = wr->sg_list->length;
    }
    return request;
}

/* Every send is signaled, as all of ib_ipoib's and the MAD layer's are. */
static int post_send(struct ib_qp *qp, const struct ib_send_wr *wr, const struct ib_send_wr **bad)
{
    for (*bad = wr; *bad; *bad = (*bad)->next)
        if (enqueue(new_send(OURS(qp, qp), *bad), &outgoing))
            return -ENOMEM;
    return 0;
}

static int post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr, const struct ib_recv_wr **bad)
{
    for (*bad = wr; *bad; *bad = (*bad)->next)
        if (enqueue(new_receive(OURS(qp, qp), *bad), &OURS(qp, qp)->receives))
            return -ENOMEM;
    return 0;
}

static int create_cq(struct ib_cq *cq, const struct ib_cq_init_attr *attr,
                     struct uverbs_attr_bundle *bundle)
{
    cq->cqe = attr->cqe;
    INIT_LIST_HEAD(&OURS(cq, cq)->completions);
    return 0;
}

static int destroy_cq(struct ib_cq *cq, struct ib_udata *udata)
{
    return 0;
}

static int poll_cq(struct ib_cq *cq, int wanted, struct ib_wc *wc)
{
    struct request *request, *next;
    int count = 0;

    guard(spinlock_irqsave)(&lock);
    list_for_each_entry_safe(request, next, &OURS(cq, cq)->completions, entry) {
        if (count == wanted)
            break;
        wc[count++] = request->wc;
        list_del(&request->entry);
        kfree(request);
    }
    return count;
}

static int req_notify_cq(struct ib_cq *cq, enum ib_cq_notify_flags flags)
{
    guard(spinlock_irqsave)(&lock);
    OURS(cq, cq)->armed = true;
    return (flags & IB_CQ_REPORT_MISSED_EVENTS) && !list_empty(&OURS(cq, cq)->completions);
}

/* Queue pairs */

static int create_twin(struct ib_qp *qp)
{
    guard(mutex)(&creating);
    reinit_completion(&created);
    if (enqueue(new_request(CREATE_QP, 0, 0), &outgoing))
        return -ENOMEM;
    if (!wait_for_completion_timeout(&created, BRIDGE_TIMEOUT))
        return -ETIMEDOUT;
    qp->qp_num = created_qpn;
    return 0;
}

static int create_qp(struct ib_qp *ib, struct ib_qp_init_attr *attr, struct ib_udata *udata)
{
    struct qp *qp = OURS(qp, ib);
    int error = 0;

    if (attr->qp_type == IB_QPT_GSI)
        ib->qp_num = 1;
    else
        error = attr->qp_type == IB_QPT_UD ? create_twin(ib) : -EOPNOTSUPP;
    if (error)
        return error;
    INIT_LIST_HEAD(&qp->receives);
    guard(spinlock_irqsave)(&lock);
    list_add(&qp->entry, &qps);
    return 0;
}

static int modify_qp(struct ib_qp *ib, struct ib_qp_attr *attr, int mask, struct ib_udata *udata)
{
    struct qp *qp = OURS(qp, ib);

    if (mask & IB_QP_STATE) {
        guard(spinlock_irqsave)(&lock);
        qp->state = attr->qp_state;
        if (qp->state == IB_QPS_ERR)
            flush(qp);
        else if (qp->state == IB_QPS_RESET)
            discard_requests(qp);
    }
    if (ib->qp_type != IB_QPT_UD || !(mask & (IB_QP_QKEY | IB_QP_PKEY_INDEX)))
        return 0;
    if (mask & IB_QP_QKEY)
        qp->qkey = attr->qkey;
    if (mask & IB_QP_PKEY_INDEX)
        qp->pkey_index = attr->pkey_index;
    struct request *request = new_request(MODIFY_QP, ib->qp_num, 0);
    if (request) {
        request->message.qkey = qp->qkey;
        request->message.pkey_index = qp->pkey_index;
    }
    return enqueue(request, &outgoing);
}

static int destroy_qp(struct ib_qp *ib, struct ib_udata *udata)
{
    scoped_guard(spinlock_irqsave, &lock) {
        discard_requests(OURS(qp, ib));
        list_del(&OURS(qp, ib)->entry);
    }
    if (ib->qp_type == IB_QPT_UD)
        enqueue(new_request(DESTROY_QP, ib->qp_num, 0), &outgoing);
    return 0;
}

static int change_group(enum message_type type, struct ib_qp *qp, union ib_gid *mgid, u16 mlid)
{
    struct request *request = new_request(type, qp->qp_num, 0);

    if (request) {
        memcpy(request->message.gid, mgid->raw, sizeof mgid->raw);
        request->message.lid = mlid;
    }
    return enqueue(request, &outgoing);
}

static int attach_mcast(struct ib_qp *qp, union ib_gid *mgid, u16 mlid)
{
    return change_group(ATTACH, qp, mgid, mlid);
}

static int detach_mcast(struct ib_qp *qp, union ib_gid *mgid, u16 mlid)
{
    return change_group(DETACH, qp, mgid, mlid);
}

/* Addresses and memory. The kernel's own users pass virtual addresses, so keys mean nothing. */

static int create_ah(struct ib_ah *ah, struct rdma_ah_init_attr *attr, struct ib_udata *udata)
{
    OURS(ah, ah)->attr = *attr->ah_attr;
    OURS(ah, ah)->attr.grh.sgid_attr = NULL; /* we hold no reference to it */
    return 0;
}

/* The SA client needs this for every query. */
static int query_ah(struct ib_ah *ah, struct rdma_ah_attr *attr)
{
    *attr = OURS(ah, ah)->attr;
    return 0;
}

static int destroy_ah(struct ib_ah *ah, u32 flags)
{
    return 0;
}

static int keep_pd(struct ib_pd *pd, struct ib_udata *udata)
{
    return 0;
}

/* The core wants these three of every device, and calls none where there is a local DMA key. */
static struct ib_mr *get_dma_mr(struct ib_pd *pd, int access)
{
    return ERR_PTR(-EOPNOTSUPP);
}

static struct ib_mr *reg_user_mr(struct ib_pd *pd, u64 start, u64 length, u64 iova, int access,
                                 struct ib_udata *udata)
{
    return ERR_PTR(-EOPNOTSUPP);
}

static int dereg_mr(struct ib_mr *mr, struct ib_udata *udata)
{
    return -EOPNOTSUPP;
}

/* The port */

static int query_device(struct ib_device *device, struct ib_device_attr *attr,
                        struct ib_udata *udata)
{
    *attr = (struct ib_device_attr){
        .kernel_cap_flags = IBK_LOCAL_DMA_LKEY,
        .max_send_sge = MAX_SEND_SGE,
        .max_recv_sge = 1,
        .max_pkeys = MAX_PKEYS,
        .max_qp_wr = INT_MAX, /* all else is limited only by memory */
        .max_cqe = INT_MAX,
    };
    return 0;
}

static int query_port(struct ib_device *device, u32 number, struct ib_port_attr *attr)
{
    guard(spinlock_irqsave)(&lock);
    *attr = (struct ib_port_attr){
        .state = attributes.state,
        .phys_state = attributes.state == IB_PORT_DOWN ? IB_PORT_PHYS_STATE_POLLING
                                                       : IB_PORT_PHYS_STATE_LINK_UP,
        .max_mtu = ib_mtu_int_to_enum(MAX_MTU),
        .active_mtu = ib_mtu_int_to_enum(attributes.mtu),
        .gid_tbl_len = 1,
        .pkey_tbl_len = MAX_PKEYS,
        .lid = attributes.lid,
        .sm_lid = attributes.sm_lid,
        .sm_sl = attributes.sm_sl,
        .active_width = IB_WIDTH_4X,
        .active_speed = IB_SPEED_QDR,
    };
    return 0;
}

static int get_port_immutable(struct ib_device *device, u32 number, struct ib_port_immutable *fixed)
{
    *fixed = (struct ib_port_immutable){
        .pkey_tbl_len = MAX_PKEYS,
        .gid_tbl_len = 1,
        .max_mad_size = IB_MGMT_MAD_SIZE,
        /* ib_ipoib listens through the CM in connected mode. The SMA is ibsim's. */
        .core_cap_flags = RDMA_CORE_CAP_PROT_IB | RDMA_CORE_CAP_IB_MAD | RDMA_CORE_CAP_IB_SA |
                          RDMA_CORE_CAP_IB_CM,
    };
    return 0;
}

static int modify_port(struct ib_device *device, u32 number, int mask, struct ib_port_modify *change)
{
    return 0;
}

static int query_gid(struct ib_device *device, u32 number, int index, union ib_gid *gid)
{
    guard(spinlock_irqsave)(&lock);
    memcpy(gid->raw, attributes.gid, sizeof gid->raw);
    return 0;
}

static int query_pkey(struct ib_device *device, u32 number, u16 index, u16 *pkey)
{
    if (index >= MAX_PKEYS)
        return -EINVAL;
    *pkey = READ_ONCE(attributes.pkeys[index]);
    return 0;
}

static const struct ib_device_ops operations = {
    .owner = THIS_MODULE,
    .driver_id = RDMA_DRIVER_UNKNOWN,
    .post_send = post_send,
    .post_recv = post_recv,
    .create_cq = create_cq,
    .destroy_cq = destroy_cq,
    .poll_cq = poll_cq,
    .req_notify_cq = req_notify_cq,
    .create_qp = create_qp,
    .modify_qp = modify_qp,
    .destroy_qp = destroy_qp,
    .attach_mcast = attach_mcast,
    .detach_mcast = detach_mcast,
    .create_ah = create_ah,
    .query_ah = query_ah,
    .destroy_ah = destroy_ah,
    .alloc_pd = keep_pd,
    .dealloc_pd = keep_pd,
    .get_dma_mr = get_dma_mr,
    .reg_user_mr = reg_user_mr,
    .dereg_mr = dereg_mr,
    .query_device = query_device,
    .query_port = query_port,
    .get_port_immutable = get_port_immutable,
    .modify_port = modify_port,
    .query_gid = query_gid,
    .query_pkey = query_pkey,
    INIT_RDMA_OBJ_SIZE(ib_pd, pd, ib),
    INIT_RDMA_OBJ_SIZE(ib_ah, ah, ib),
    INIT_RDMA_OBJ_SIZE(ib_cq, cq, ib),
    INIT_RDMA_OBJ_SIZE(ib_qp, qp, ib),
};

static struct miscdevice device;

/* This runs as work, since ib_ipoib makes its queue pair meanwhile, and that needs the bridge. */
static void register_port(struct work_struct *work)
{
    struct port *new = ib_alloc_device(port, ib);

    if (!new)
        return;
    new->ib.dev.parent = device.this_device; /* ib_ipoib's ethtool follows this unchecked */
    new->ib.node_type = RDMA_NODE_IB_CA;
    new->ib.phys_port_cnt = new->ib.num_comp_vectors = 1;
    memcpy(&new->ib.node_guid, attributes.gid + 8, sizeof new->ib.node_guid);
    ib_set_device_ops(&new->ib, &operations);
    int error = ib_register_device(&new->ib, "ibport%d", NULL);
    if (error) {
        pr_err("ibport: cannot register the port: %d\n", error);
        ib_dealloc_device(&new->ib);
        return;
    }
    smp_store_release(&port, new);
}

static DECLARE_WORK(registration, register_port);

/* The bridge's side */

static void deliver(const struct message *message, size_t length)
{
    struct qp *qp;

    guard(spinlock_irqsave)(&lock);
    list_for_each_entry(qp, &qps, entry) {
        struct request *request = list_first_entry_or_null(&qp->receives, struct request, entry);

        if (qp->ib.qp_num != message->qpn || qp->state != IB_QPS_RTS || !request)
            continue;
        memcpy(request->buffer, message->data, min(length, request->length));
        request->wc.byte_len = length;
        request->wc.src_qp = message->remote_qpn;
        request->wc.slid = message->lid;
        request->wc.sl = message->sl;
        request->wc.pkey_index = message->pkey_index;
        request->wc.wc_flags = message->has_grh ? IB_WC_GRH : 0;
        finish(request, length > request->length ? IB_WC_LOC_LEN_ERR : IB_WC_SUCCESS);
    }
}

static void describe_port(const struct attributes *new)
{
    static bool described;

    scoped_guard(spinlock_irqsave, &lock) attributes = *new;
    if (!described)
        schedule_work(&registration);
    described = true;
}

static void raise_event(enum ib_event_type type)
{
    struct port *registered = smp_load_acquire(&port);

    if (registered)
        ib_dispatch_event(
            &(struct ib_event){.device = &registered->ib, .element.port_num = 1, .event = type});
}

static ssize_t device_write(struct file *file, const char __user *from, size_t size, loff_t *at)
{
    if (size < sizeof(struct message) ||
        size > sizeof(struct message) + sizeof(struct ib_grh) + MAX_MTU)
        return -EMSGSIZE;
    struct message *message __free(kfree) = memdup_user(from, size);
    if (IS_ERR(message))
        return PTR_ERR(message);
    size_t length = size - sizeof *message;

    if (message->type == DATAGRAM) {
        local_bh_disable(); /* so that NAPI runs straight afterwards, as after an interrupt */
        deliver(message, length);
        local_bh_enable();
    } else if (message->type == CREATE_QP) {
        created_qpn = message->qpn;
        complete(&created);
    } else if (message->type == PORT && length == sizeof attributes) {
        describe_port((const struct attributes *)message->data);
    } else if (message->type == EVENT && length == 1) {
        raise_event(message->data[0]);
    } else {
        return -EINVAL;
    }
    return size;
}

/* A send completes when the bridge takes it, so a slow bridge holds senders back. */
static ssize_t take_message(struct message *message, size_t room)
{
    guard(spinlock_irqsave)(&lock);
    struct request *request = list_first_entry_or_null(&outgoing, struct request, entry);
    if (!request)
        return -EAGAIN;
    size_t size = sizeof *message + request->length;
    if (size > room)
        return -EMSGSIZE;
    memcpy(message, &request->message, size);
    if (request->qp) {
        finish(request, IB_WC_SUCCESS);
    } else {
        list_del(&request->entry);
        kfree(request);
    }
    return size;
}

static ssize_t device_read(struct file *file, char __user *to, size_t room, loff_t *at)
{
    room = min(room, sizeof(struct message) + MAX_MTU);
    struct message *message __free(kfree) = kmalloc(room, GFP_KERNEL);
    if (!message)
        return -ENOMEM;
    local_bh_disable();
    ssize_t size = take_message(message, room);
    local_bh_enable();
    return size > 0 && copy_to_user(to, message, size) ? -EFAULT : size;
}

static __poll_t device_poll(struct file *file, poll_table *table)
{
    poll_wait(file, &bridge_waits, table);
    guard(spinlock_irqsave)(&lock);
    return list_empty(&outgoing) ? 0 : EPOLLIN;
}

static const struct file_operations device_operations = {
    .owner = THIS_MODULE,
    .read = device_read,
    .write = device_write,
    .poll = device_poll,
};

static struct miscdevice device = {
    .minor = MISC_DYNAMIC_MINOR,
    .name = "ibport",
    .fops = &device_operations,
};

/* It lasts as long as the guest, so it has no exit. */
static int __init start(void)
{
    return misc_register(&device);
}

module_init(start);
MODULE_DESCRIPTION("An InfiniBand port whose packets a process carries");
MODULE_LICENSE("Dual BSD/GPL");
