/* Mercury's C API on caloris: the part that Margo and its services use.
 *
 * Any thread may call anything. An operation that is accepted gets exactly one callback, from
 * HG_Trigger; one that is refused gets none. A callback may be NULL. */
#ifndef CALORIS_MERCURY_H
#define CALORIS_MERCURY_H

#include "mercury_parts/macros.h"
#include "mercury_parts/proc.h"
#include "mercury_parts/types.h"

#ifdef __cplusplus
extern "C" {
#endif

hg_return_t HG_Version_get(unsigned *major, unsigned *minor, unsigned *patch);
/* The constant's name. */
const char *HG_Error_to_string(hg_return_t code);

/* ---- Logging ---- */

/* "none", "error", "warning" or "debug". The variable HG_LOG_LEVEL takes precedence. */
void HG_Set_log_level(const char *level);
/* It has no effect. */
void HG_Set_log_subsys(const char *subsystems);
/* NULL is stderr, the default. */
void hg_log_set_stream_error(FILE *stream);
void hg_log_set_stream_warning(FILE *stream);
void hg_log_set_stream_debug(FILE *stream);

/* ---- Classes: one engine each ---- */

/* If it fails, it logs why and gives NULL. The variable CALORIS_MERCURY_CONFIG may name a file of settings. */
hg_class_t *HG_Init(const char *address, uint8_t listen);
hg_class_t *HG_Init_opt(const char *address, uint8_t listen, const struct hg_init_info *options);
/* Gives what is still on its way up to `shutdown_timeout`. */
hg_return_t HG_Finalize(hg_class_t *hg_class);
bool HG_Class_is_listening(const hg_class_t *hg_class);
/* Longer values work too, and are pulled by their receiver. */
hg_size_t HG_Class_get_input_eager_size(const hg_class_t *hg_class);
hg_size_t HG_Class_get_output_eager_size(const hg_class_t *hg_class);

/* ---- Contexts: where callbacks wait. A request goes to whichever is triggered first. ---- */

hg_context_t *HG_Context_create(hg_class_t *hg_class);
/* Runs the callbacks of operations that end within 5 s. */
hg_return_t HG_Context_destroy(hg_context_t *context);
hg_class_t *HG_Context_get_class(const hg_context_t *context);
/* Drives the engine until a callback is queued, or else gives HG_TIMEOUT. */
hg_return_t HG_Progress(hg_context_t *context, unsigned timeout_ms);
/* Waits for a callback, and runs up to `max`. If none ran, it gives HG_TIMEOUT. */
hg_return_t HG_Trigger(hg_context_t *context, unsigned timeout_ms, unsigned max, unsigned *count);

/* ---- The registry ---- */

/* Registering an id again replaces only the three functions. The handler has to destroy its handle. */
hg_return_t HG_Register(hg_class_t *hg_class, hg_id_t id, hg_proc_cb_t in_proc, hg_proc_cb_t out_proc,
                        hg_rpc_cb_t handler);
/* The id, or 0 if it fails. */
hg_id_t HG_Register_name(hg_class_t *hg_class, const char *name, hg_proc_cb_t in_proc, hg_proc_cb_t out_proc,
                         hg_rpc_cb_t handler);
hg_return_t HG_Deregister(hg_class_t *hg_class, hg_id_t id);
hg_return_t HG_Registered(hg_class_t *hg_class, hg_id_t id, uint8_t *is_registered);
/* `free_data` runs in HG_Deregister or HG_Finalize. */
hg_return_t HG_Register_data(hg_class_t *hg_class, hg_id_t id, void *data, void (*free_data)(void *));
void *HG_Registered_data(hg_class_t *hg_class, hg_id_t id);
/* Makes this class's calls one-way. Their callback means that they were sent. */
hg_return_t HG_Registered_disable_response(hg_class_t *hg_class, hg_id_t id, uint8_t is_one_way);
hg_return_t HG_Registered_disabled_response(hg_class_t *hg_class, hg_id_t id, uint8_t *is_one_way);

/* ---- Addresses ---- */

/* It does not connect. */
hg_return_t HG_Addr_lookup2(hg_class_t *hg_class, const char *text, hg_addr_t *address);
/* Margo takes this macro as the sign that HG_Addr_lookup2 exists. What it stands for does not. */
#define HG_Addr_lookup HG_Addr_lookup1
hg_return_t HG_Addr_self(hg_class_t *hg_class, hg_addr_t *address);
hg_return_t HG_Addr_dup(hg_class_t *hg_class, hg_addr_t address, hg_addr_t *copy);
hg_return_t HG_Addr_free(hg_class_t *hg_class, hg_addr_t address);
/* It has no effect: a peer that has gone is forgotten anyway. */
hg_return_t HG_Addr_set_remove(hg_class_t *hg_class, hg_addr_t address);
/* True if both name the same class of the same process. */
uint8_t HG_Addr_cmp(hg_class_t *hg_class, hg_addr_t a, hg_addr_t b);
/* Sets `*size` to the length with the NUL. `buffer` may be NULL; a short one is HG_OVERFLOW. */
hg_return_t HG_Addr_to_string(hg_class_t *hg_class, char *buffer, hg_size_t *size, hg_addr_t address);

/* ---- Handles: one call at a time ---- */

hg_return_t HG_Create(hg_context_t *context, hg_addr_t address, hg_id_t id, hg_handle_t *handle);
/* Drops a reference. A call in flight goes on; a request that is left unanswered fails. */
hg_return_t HG_Destroy(hg_handle_t handle);
/* A null address, or an id of 0, leaves that as it was. */
hg_return_t HG_Reset(hg_handle_t handle, hg_addr_t address, hg_id_t id);
hg_return_t HG_Ref_incr(hg_handle_t handle);
/* An operation holds one until its callback has returned, and a decoded value until it is freed. */
int32_t HG_Ref_get(hg_handle_t handle);
const struct hg_info *HG_Get_info(hg_handle_t handle);
/* `free_data` runs when the last reference goes. */
hg_return_t HG_Set_data(hg_handle_t handle, void *data, void (*free_data)(void *));
void *HG_Get_data(hg_handle_t handle);

/* These two have encoded the value when they return. */
hg_return_t HG_Forward(hg_handle_t handle, hg_cb_t callback, void *arg, void *input);
hg_return_t HG_Respond(hg_handle_t handle, hg_cb_t callback, void *arg, void *output);
/* The callback gets HG_CANCELED, unless the operation had ended. */
hg_return_t HG_Cancel(hg_handle_t handle);
hg_return_t HG_Get_input(hg_handle_t handle, void *input);
hg_return_t HG_Free_input(hg_handle_t handle, void *input);
hg_return_t HG_Get_output(hg_handle_t handle, void *output);
hg_return_t HG_Free_output(hg_handle_t handle, void *output);

/* ---- Bulk ---- */

/* If `pointers` is NULL, the handle has zeroed memory of its own. */
hg_return_t HG_Bulk_create(hg_class_t *hg_class, uint32_t count, void **pointers, const hg_size_t *sizes,
                           uint8_t flags, hg_bulk_t *bulk);
hg_return_t HG_Bulk_create_attr(hg_class_t *hg_class, uint32_t count, void **pointers, const hg_size_t *sizes,
                                uint8_t flags, const struct hg_bulk_attr *attributes, hg_bulk_t *bulk);
/* Once the last reference has gone, no peer writes to the memory. */
hg_return_t HG_Bulk_free(hg_bulk_t bulk);
hg_return_t HG_Bulk_ref_incr(hg_bulk_t bulk);
hg_size_t HG_Bulk_get_size(hg_bulk_t bulk);
uint32_t HG_Bulk_get_segment_count(hg_bulk_t bulk);
/* Tells where a range lies, for a handle that was created here. `flags` has no effect. */
hg_return_t HG_Bulk_access(hg_bulk_t bulk, hg_size_t offset, hg_size_t size, uint8_t flags, uint32_t max,
                           void **pointers, hg_size_t *sizes, uint32_t *count);

/* The bytes name the memory and its owner, for any process. `flags` has no effect. */
hg_size_t HG_Bulk_get_serialize_size(hg_bulk_t bulk, unsigned long flags);
hg_return_t HG_Bulk_serialize(void *buffer, hg_size_t size, unsigned long flags, hg_bulk_t bulk);
hg_return_t HG_Bulk_deserialize(hg_class_t *hg_class, hg_bulk_t *bulk, const void *buffer, hg_size_t size);

/* `id` may be NULL or HG_OP_ID_IGNORE. It is good until the callback returns. */
hg_return_t HG_Bulk_transfer(hg_context_t *context, hg_cb_t callback, void *arg, hg_bulk_op_t op,
                             hg_addr_t origin_address, hg_bulk_t origin, hg_size_t origin_offset,
                             hg_bulk_t local, hg_size_t local_offset, hg_size_t size, hg_op_id_t *id);
/* The callback gets HG_CANCELED, or HG_SUCCESS with all the data. Nothing writes to local memory after
 * it. What a cancelled transfer leaves in its destination is undefined. */
hg_return_t HG_Bulk_cancel(hg_op_id_t id);

#ifdef __cplusplus
}
#endif

#endif
