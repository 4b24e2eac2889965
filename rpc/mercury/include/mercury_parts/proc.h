/* Procs. One function encodes a value, decodes it, or frees what decoding allocated. */
#ifndef CALORIS_MERCURY_PROC_H
#define CALORIS_MERCURY_PROC_H

#include "types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The start of the library's struct, so that a field costs no call. Leave it to these functions. */
struct hg_proc {
    unsigned char *next_;
    size_t left_;
    hg_proc_op_t op_;
};
hg_return_t hg_proc_bytes_out_of_line(hg_proc_t proc, void *data, hg_size_t size);

static HG_INLINE hg_proc_op_t hg_proc_get_op(hg_proc_t proc) { return proc ? proc->op_ : HG_FREE; }

/* Moves bytes as they are. Decoding past the end of the message is HG_OVERFLOW. */
static HG_INLINE hg_return_t hg_proc_bytes(hg_proc_t proc, void *data, hg_size_t size) {
    if (proc && proc->op_ == HG_FREE) return HG_SUCCESS;
    if (!proc || !data || size > proc->left_) return hg_proc_bytes_out_of_line(proc, data, size);
    unsigned char *place = proc->next_;
    proc->next_ += size, proc->left_ -= size;
    if (proc->op_ == HG_ENCODE) memcpy(place, data, size);
    else memcpy(data, place, size);
    return HG_SUCCESS;
}
#define hg_proc_raw hg_proc_bytes
#define hg_proc_memcpy hg_proc_bytes

/* Lends the next `size` bytes of the message: to read until the handle is used again, or to write until
 * a later proc takes the message past 4 KiB. If they are not there, it gives NULL and the message fails. */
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
