/* The ring as other extensions see it: batches, with every check and the same tracking as a post
 * from Python. Call these with the GIL held; the posts release it around the device. */
#pragma once

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    RING_WC_RECEIVE = 1 << 0, /* set for a failed receive too */
    RING_WC_GRH = 1 << 1,
    RING_WC_IMMEDIATE = 1 << 2,
    RING_WC_INVALIDATED = 1 << 3,
    RING_WC_TIMESTAMP = 1 << 4,
    RING_WC_IP_CHECKSUMS_GOOD = 1 << 5,
};

struct ring_completion {
    uint64_t wr_id; /* the caller's */
    uint64_t timestamp;
    uint32_t byte_len;
    uint32_t qp_num;
    uint32_t src_qp;
    uint32_t immediate; /* host order; or the key that was invalidated */
    uint32_t vendor_err;
    uint16_t slid;
    uint16_t pkey_index;
    uint8_t status; /* enum ibv_wc_status */
    uint8_t opcode; /* enum ibv_wc_opcode, right for a failure too */
    uint8_t flags;
    uint8_t sl;
    uint8_t path_bits; /* of the LID that it was sent to */
};

/* Bytes of the region that a post names. */
struct ring_span {
    size_t offset;
    uint32_t length;
};

struct ring_send {
    uint64_t wr_id;
    struct ring_span spans[2]; /* gathered; an empty second span is left out */
    PyObject *destination;     /* a borrowed ibpy.Destination on UD, else NULL */
    bool signaled;
    bool inlined;      /* if it fits; the device then copies the bytes at the post */
    bool ip_checksums; /* the device fills them in */
};

struct ring_receive {
    uint64_t wr_id;
    struct ring_span span;
};

/* Each function returns -1 or NULL with an exception set when it fails. */
struct ring_api {
    /* How many sends fit now, in the QP and in its CQ. */
    Py_ssize_t (*send_room)(PyObject *qp);

    /* One chained post, refused whole if a check fails. `queue` is a QP or an SRQ. */
    int (*post_sends)(PyObject *qp, PyObject *region, const struct ring_send *, size_t count);
    int (*post_receives)(PyObject *queue, PyObject *region, const struct ring_receive *,
                         size_t count);

    /* Takes up to `max` completions from a CQ and returns how many. */
    Py_ssize_t (*poll)(PyObject *cq, struct ring_completion *, size_t max);

    /* The contents of an ibpy.Completions, valid until it is next polled into. */
    const struct ring_completion *(*completions)(PyObject *completions, size_t *count);
};

static inline const struct ring_api *ring_api_import(void)
{
    PyObject *module = PyImport_ImportModule("ibpy.verbs._ring");
    PyObject *capsule = module ? PyObject_GetAttrString(module, "_api") : NULL;
    const struct ring_api *api = capsule ? PyCapsule_GetPointer(capsule, "ibpy.ring_api") : NULL;
    Py_XDECREF(capsule);
    Py_XDECREF(module);
    return api;
}
