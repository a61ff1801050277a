/*
 * The plain C client that ibpy's path look-ups are compared with.
 *
 *   paths COUNT IN_FLIGHT DGID
 *
 * Sends COUNT Get(PathRecord) queries from the first active port, keeps IN_FLIGHT of them
 * outstanding, and prints the look-ups per second. A lost or failed reply ends it with status 1.
 */
#include <arpa/inet.h>
#include <endian.h>
#include <infiniband/umad.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAD_SIZE = 256, TIMEOUT_MS = 2000 };
enum { SA_CLASS = 3, SA_VERSION = 2, GET = 0x01, GET_RESP = 0x81, PATH_RECORD = 0x35 };
enum { METHOD = 3, STATUS = 4, LOW_TID = 12, ATTRIBUTE = 16, MASK = 48, RECORD = 56 };
enum { DGID = RECORD + 8, SGID = RECORD + 24, PKEY = RECORD + 50 };
enum { MASK_DGID = 1 << 2, MASK_SGID = 1 << 3, MASK_PKEY = 1 << 13 };

#define GSI_QKEY 0x80010000

static void require(int holds, const char *otherwise)
{
    if (!holds) {
        fprintf(stderr, "paths: %s\n", otherwise);
        exit(1);
    }
}

static double now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void build_query(uint8_t *mad, const umad_port_t *port, const uint8_t *dgid)
{
    uint64_t mask = htobe64(MASK_DGID | MASK_SGID | MASK_PKEY);

    memcpy(mad, (uint8_t[]){1, SA_CLASS, SA_VERSION, GET}, 4);
    mad[ATTRIBUTE + 1] = PATH_RECORD;
    memcpy(mad + MASK, &mask, 8);
    memcpy(mad + DGID, dgid, 16);
    memcpy(mad + SGID, &port->gid_prefix, 8);
    memcpy(mad + SGID + 8, &port->port_guid, 8);
    memset(mad + PKEY, 0xff, 2);
}

int main(int argc, char **argv)
{
    uint8_t dgid[16];
    umad_port_t port;

    require(argc == 4 && inet_pton(AF_INET6, argv[3], dgid) == 1, "usage: COUNT IN_FLIGHT DGID");
    int count = atoi(argv[1]), in_flight = atoi(argv[2]);

    require(umad_get_port(NULL, 0, &port) == 0, "no InfiniBand port");
    int fd = umad_open_port(port.ca_name, port.portnum);
    int agent = umad_register(fd, SA_CLASS, SA_VERSION, 0, NULL);
    require(agent >= 0, "cannot register an SA agent");

    /* umad_size() is final only once a port is open. */
    void *request = calloc(1, umad_size() + MAD_SIZE), *reply = calloc(1, umad_size() + MAD_SIZE);
    require(request && reply, "out of memory");
    uint8_t *out = umad_get_mad(request), *in = umad_get_mad(reply);
    build_query(out, &port, dgid);
    umad_set_addr(request, port.sm_lid, 1, port.sm_sl, GSI_QKEY);

    double start = now();
    for (int sent = 0, done = 0; done < count; done++) {
        int length = MAD_SIZE;

        for (; sent < count && sent - done < in_flight; sent++) {
            memcpy(out + LOW_TID, &(uint32_t){htonl(sent)}, 4);
            require(umad_send(fd, agent, request, MAD_SIZE, TIMEOUT_MS, 0) == 0, "send failed");
        }
        require(umad_recv(fd, reply, &length, TIMEOUT_MS) >= 0 && !umad_status(reply), "no reply");
        require(in[METHOD] == GET_RESP && !in[STATUS] && !in[STATUS + 1] &&
                    !memcmp(in + DGID, dgid, 16),
                "the SA found no path");
    }
    printf("%.0f\n", count / (now() - start));
    return 0;
}
