/* Opening and closing devices. */
#include "objects.h"

static void read_settings(struct context *context)
{
    uint32_t serial = context->settings.impairment.serial;
    context->settings_version =
        port_read(&context->node->fabric, context->port, &context->settings);
    if (context->settings.impairment.serial != serial)
        context->random = context->settings.impairment.seed;
}

/* Applies a controller's changes to the port, and raises their events. */
void context_refresh(struct context *context)
{
    if (context->failed || atomic_load(&context->shared_port->version) == context->settings_version)
        return;
    uint32_t seen = context->settings.event_count;
    read_settings(context);
    uint32_t total = context->settings.event_count;
    for (uint32_t i = total - MIN(total - seen, EVENT_LOG); i != total; i++) {
        enum ibv_event_type type = context->settings.events[i % EVENT_LOG];
        raise_event(context, NULL, type);
        context->failed |= type == IBV_EVENT_DEVICE_FATAL;
    }
    if (!context->failed)
        return;
    context->settings.active = false;
    LIST_EACH (qp, &context->qps, struct qp, entry)
        qp_enter_error(qp);
}

static int context_init(struct context *context)
{
    LOCKED struct node *node = node_lock(context->node);
    if (context->port >= node->fabric.shared->port_count)
        return ENODEV;
    context->shared_port = &node->fabric.shared->ports[context->port];
    context->counters = &node->fabric.shared->counters[context->port][node->slot];
    read_settings(context);
    if (context->settings.failed)
        return context->settings.removed ? ENODEV : EIO;
    int error = port_counters_open(&node->fabric, context->port, node->slot);
    if (error || (error = event_queue_open(&context->async)))
        return error;
    list_init(&context->qps);
    list_init(&context->cqs);
    list_append(&node->contexts, &context->entry);
    return 0;
}

static void install_verbs(struct context *context, struct ibv_device *device)
{
    struct verbs_context *verbs = &context->verbs;
    verbs->sz = sizeof *verbs;
    verbs->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
    verbs->context.device = device;
    verbs->context.cmd_fd = context->async.fd; /* Programs dup it, to learn that import fails. */
    verbs->context.async_fd = context->async.fd;
    verbs->context.num_comp_vectors = COMP_VECTORS;
    pthread_mutex_init(&verbs->context.mutex, NULL);
    query_install(verbs);
    if (!HAS(context, no_windows))
        window_install(verbs);
    cq_install(verbs);
    cq_install_extended(verbs);
    receive_install(verbs);
    qp_install(verbs);
    post_install(verbs);
}

struct ibv_context *ibv_open_device(struct ibv_device *ibv)
{
    struct device *device = (struct device *)ibv;
    struct context *context = calloc(1, sizeof *context);
    if (!context)
        return NULL;
    context->port = device->port;
    context->node = node_join(device->fabric_path);
    int error = context->node ? context_init(context) : errno;
    if (error) {
        if (context->node)
            node_leave(context->node);
        free(context);
        return null_with_errno(error);
    }
    device_get(device);
    install_verbs(context, ibv);
    return &context->verbs.context;
}

/* As with the kernel's devices, objects that are left stop working and their memory is lost. */
int ibv_close_device(struct ibv_context *ibv)
{
    struct context *context = context_of(ibv);
    struct node *node = context_lock_even_if_failed(ibv);
    if (!node)
        return -1;
    LIST_EACH (qp, &context->qps, struct qp, entry) {
        multicast_detach_all(qp);
        qp_retire(qp);
    }
    LIST_EACH (cq, &context->cqs, struct cq, entry)
        cq_disarm(cq);
    list_remove(&context->entry);
    event_queue_close(node, &context->async);
    node_unlock(node);

    node_leave(node);
    device_put((struct device *)ibv->device);
    free(context);
    return 0;
}
