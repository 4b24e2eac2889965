/* The types and constants of Mercury's API. Their layouts match src/abi.rs. */
#ifndef CALORIS_MERCURY_TYPES_H
#define CALORIS_MERCURY_TYPES_H

/* Programs count on getting all of these from here. */
#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

/* Tells a program that it is being built on caloris. */
#define HG_CALORIS 1

/* The release of Mercury whose API this follows. */
#define HG_VERSION_MAJOR 2
#define HG_VERSION_MINOR 4
#define HG_VERSION_PATCH 1

#define NA_HAS_SM
#define NA_HAS_OFI
#define HG_INLINE __inline__

typedef int8_t hg_int8_t;
typedef int16_t hg_int16_t;
typedef int32_t hg_int32_t;
typedef int64_t hg_int64_t;
typedef uint8_t hg_uint8_t;
typedef uint16_t hg_uint16_t;
typedef uint32_t hg_uint32_t;
typedef uint64_t hg_uint64_t;
typedef uint64_t hg_size_t;
typedef uint64_t hg_id_t;
typedef uint64_t hg_ptr_t;
typedef uint8_t hg_bool_t;
typedef char *hg_string_t;
typedef const char *hg_const_string_t;

#define HG_FALSE 0
#define HG_TRUE 1
#define HG_MAX_IDLE_TIME (3600 * 1000)

typedef struct hg_class hg_class_t;
typedef struct hg_context hg_context_t;
typedef struct na_class na_class_t;
typedef struct hg_addr *hg_addr_t;
typedef struct hg_handle *hg_handle_t;
typedef struct hg_bulk *hg_bulk_t;
typedef struct hg_proc *hg_proc_t;
typedef struct hg_op_id *hg_op_id_t;

#define HG_ADDR_NULL ((hg_addr_t)0)
#define HG_HANDLE_NULL ((hg_handle_t)0)
#define HG_BULK_NULL ((hg_bulk_t)0)
#define HG_PROC_NULL ((hg_proc_t)0)
#define HG_OP_ID_NULL ((hg_op_id_t)0)
#define HG_OP_ID_IGNORE ((hg_op_id_t *)1)

typedef enum hg_return {
    HG_SUCCESS,
    HG_PERMISSION,
    HG_NOENTRY,
    HG_INTERRUPT,
    HG_AGAIN,
    HG_NOMEM,
    HG_ACCESS,
    HG_FAULT,
    HG_BUSY,
    HG_EXIST,
    HG_NODEV,
    HG_INVALID_ARG,
    HG_PROTOCOL_ERROR,
    HG_OVERFLOW,
    HG_MSGSIZE,
    HG_PROTONOSUPPORT,
    HG_OPNOTSUPPORTED,
    HG_ADDRINUSE,
    HG_ADDRNOTAVAIL,
    HG_HOSTUNREACH,
    HG_TIMEOUT,
    HG_CANCELED,
    HG_IO_ERROR,
    HG_HOSTFIREWALL,
    HG_CHECKSUM_ERROR,
    HG_NA_ERROR,
    HG_OTHER_ERROR,
    HG_RETURN_MAX
} hg_return_t;

/* Older names. */
#define HG_INVALID_PARAM HG_INVALID_ARG
#define HG_SIZE_ERROR HG_MSGSIZE
#define HG_NOMEM_ERROR HG_NOMEM
#define HG_NO_MATCH HG_NOENTRY

typedef enum hg_cb_type { HG_CB_LOOKUP, HG_CB_FORWARD, HG_CB_RESPOND, HG_CB_BULK } hg_cb_type_t;
typedef enum hg_proc_op { HG_ENCODE, HG_DECODE, HG_FREE } hg_proc_op_t;
typedef enum hg_bulk_op { HG_BULK_PUSH, HG_BULK_PULL } hg_bulk_op_t;
typedef enum hg_mem_type { HG_MEM_TYPE_HOST, HG_MEM_TYPE_CUDA, HG_MEM_TYPE_ROCM, HG_MEM_TYPE_ZE } hg_mem_type_t;
typedef enum hg_checksum_level { HG_CHECKSUM_NONE, HG_CHECKSUM_RPC_HEADERS, HG_CHECKSUM_RPC_PAYLOAD } hg_checksum_level_t;
enum na_addr_format { NA_ADDR_UNSPEC, NA_ADDR_IPV4, NA_ADDR_IPV6, NA_ADDR_NATIVE };

#define HG_BULK_READ_ONLY 1
#define HG_BULK_WRITE_ONLY 2
#define HG_BULK_READWRITE 3
#define NA_NO_BLOCK 1
#define NA_NO_RETRY 2

/* On a request, `addr` is the caller. It all lasts as long as the handle. */
struct hg_info {
    hg_class_t *hg_class;
    hg_context_t *context;
    hg_addr_t addr;
    hg_id_t id;
    uint8_t context_id;
};

/* Only HG_MEM_TYPE_HOST is supported. */
struct hg_bulk_attr {
    hg_mem_type_t mem_type;
    uint64_t device;
};

/* How an operation has ended. `type` says which member of `info` is set. */
struct hg_cb_info {
    union {
        struct { hg_addr_t addr; } lookup;
        struct { hg_handle_t handle; } forward;
        struct { hg_handle_t handle; } respond;
        struct {
            hg_bulk_t origin_handle;
            hg_bulk_t local_handle;
            hg_bulk_op_t op;
            hg_size_t size;
        } bulk;
    } info;
    void *arg;
    hg_cb_type_t type;
    hg_return_t ret;
};

typedef hg_return_t (*hg_rpc_cb_t)(hg_handle_t handle);
typedef hg_return_t (*hg_cb_t)(const struct hg_cb_info *info);
typedef hg_return_t (*hg_proc_cb_t)(hg_proc_t proc, void *value);

enum na_traffic_class {
    NA_TC_UNSPEC, NA_TC_BEST_EFFORT, NA_TC_LOW_LATENCY, NA_TC_BULK_DATA, NA_TC_DEDICATED_ACCESS, NA_TC_SCAVENGER,
    NA_TC_NETWORK_CTRL
};

/* Fields without a comment have no effect. */
struct na_init_info {
    const char *ip_subnet;      /* The setting `ip_subnet`. */
    const char *auth_key;       /* The setting `auth_key`. */
    size_t max_unexpected_size; /* A bulk handle's bytes travel in a request that stays this short. 4096. */
    size_t max_expected_size;   /* The same for a reply. */
    uint8_t progress_mode;      /* With NA_NO_BLOCK, HG_Progress never sleeps. */
    enum na_addr_format addr_format;
    uint8_t max_contexts;
    uint8_t thread_mode;
    bool request_mem_device;    /* Refused. */
};

struct hg_init_info {
    struct na_init_info na_init_info;
    na_class_t *na_class;       /* Refused. */
    uint32_t request_post_init;
    int32_t request_post_incr;
    uint8_t auto_sm;            /* The setting `auto_sm`. */
    const char *sm_info_string;
    hg_checksum_level_t checksum_level;
    uint8_t no_bulk_eager;      /* A bulk handle's bytes never travel in a message. */
    uint8_t no_loopback;
    uint8_t stats;
    uint8_t no_multi_recv;
    uint8_t release_input_early;
    enum na_traffic_class traffic_class;
    bool no_overflow;
    unsigned int multi_recv_op_max;
    unsigned int multi_recv_copy_threshold;
};

#ifdef __cplusplus
#define HG_LITERAL_(tag) tag
#else
#define HG_LITERAL_(tag) (struct tag)
#endif
#define NA_DEFAULTS_ {NULL, NULL, 0, 0, 0, NA_ADDR_UNSPEC, 1, 0, false}
#define NA_INIT_INFO_INITIALIZER (HG_LITERAL_(na_init_info) NA_DEFAULTS_)
#define HG_INIT_INFO_INITIALIZER \
    (HG_LITERAL_(hg_init_info){NA_DEFAULTS_, NULL, 0, 0, 0, NULL, HG_CHECKSUM_NONE, 0, 0, 0, 0, 0, \
                               NA_TC_UNSPEC, false, 0, 0})

#endif
