/* Procs. One function encodes a value, decodes it, or frees what decoding allocated. */
#ifndef CALORIS_MERCURY_PROC_H
#define CALORIS_MERCURY_PROC_H

#include "types.h"

#ifdef __cplusplus
extern "C" {
#endif

hg_proc_op_t hg_proc_get_op(hg_proc_t proc);

/* Moves bytes as they are. Decoding past the end of the message is HG_OVERFLOW. */
hg_return_t hg_proc_bytes(hg_proc_t proc, void *data, hg_size_t size);
#define hg_proc_raw hg_proc_bytes
#define hg_proc_memcpy hg_proc_bytes

/* Lends the next `size` bytes of the message: to write until the next proc runs, or to read until the
 * handle is used again. If they are not there, it gives NULL and the whole message fails. */
void *hg_proc_save_ptr(hg_proc_t proc, hg_size_t size);
hg_return_t hg_proc_restore_ptr(hg_proc_t proc, void *data, hg_size_t size);

/* A string may be NULL. A decoded one comes from malloc. */
hg_return_t hg_proc_hg_string_t(hg_proc_t proc, void *string);
hg_return_t hg_proc_hg_const_string_t(hg_proc_t proc, void *string);

/* A handle may be HG_BULK_NULL. Keep a decoded one with HG_Bulk_ref_incr. */
hg_return_t hg_proc_hg_bulk_t(hg_proc_t proc, void *bulk);

/* hg_proc_uint32_t and the like. Numbers travel as they lie in memory. */
#define HG_NUMBER_PROC_(type) \
    static HG_INLINE hg_return_t hg_proc_##type(hg_proc_t proc, void *number) { \
        return hg_proc_bytes(proc, number, sizeof(type)); \
    }
#define HG_NUMBER_PROCS_(bits) \
    HG_NUMBER_PROC_(int##bits##_t) \
    HG_NUMBER_PROC_(uint##bits##_t) \
    HG_NUMBER_PROC_(hg_int##bits##_t) \
    HG_NUMBER_PROC_(hg_uint##bits##_t)
HG_NUMBER_PROCS_(8)
HG_NUMBER_PROCS_(16)
HG_NUMBER_PROCS_(32)
HG_NUMBER_PROCS_(64)
HG_NUMBER_PROC_(hg_size_t)
HG_NUMBER_PROC_(hg_id_t)
HG_NUMBER_PROC_(hg_ptr_t)
HG_NUMBER_PROC_(hg_bool_t)

#define hg_proc_void NULL

#ifdef __cplusplus
}
#endif

#endif
