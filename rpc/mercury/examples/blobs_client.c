/* Stores a blob in the Rust daemon of blobs.rs, fetches it again, and shuts the daemon down.
 *
 *   cc blobs_client.c -o blobs_client $(pkg-config --cflags --libs mercury)
 *   ./blobs_client ADDRESS
 *
 * So that it builds without Margo, it does by hand the two things that Margo adds to a call: the id
 * that MARGO_REGISTER makes of a name, and a header in each direction. */
#include <mercury.h>
#include <stdlib.h>

#define MARGO_ID(hash) ((hg_id_t)(hash) << 32 | 0xffff)
#define PUT MARGO_ID(0x6c8187dc)      /* "blob_put" */
#define GET MARGO_ID(0x87660a0a)      /* "blob_get" */
#define SHUTDOWN MARGO_ID(0x788dd320) /* "__shutdown__" */
#define NO_PARENT 0xffff

MERCURY_GEN_PROC(blob_in_t, ((hg_const_string_t)(name))((hg_bulk_t)(bulk)))
MERCURY_GEN_PROC(request_t, ((uint64_t)(parent))((blob_in_t)(blob)))
MERCURY_GEN_PROC(reply_t, ((int32_t)(code))((uint64_t)(size)))

static hg_class_t *hg;
static hg_context_t *context;
static hg_addr_t server;

/* The library has logged the cause. */
static void check(hg_return_t code) {
    if (code != HG_SUCCESS) exit(1);
}

static hg_return_t on_reply(const struct hg_cb_info *info) {
    check(info->ret);
    *(bool *)info->arg = true;
    return HG_SUCCESS;
}

/* Returns the handle, with the reply in it. */
static hg_handle_t call(hg_id_t id, void *input) {
    bool is_done = false;
    hg_handle_t handle;
    check(HG_Create(context, server, id, &handle));
    check(HG_Forward(handle, on_reply, &is_done, input));
    while (!is_done)
        if (HG_Progress(context, 100) == HG_SUCCESS) HG_Trigger(context, 0, 1, NULL);
    return handle;
}

static uint64_t move_blob(hg_id_t id, const char *name, void *bytes, hg_size_t size) {
    request_t request = {NO_PARENT, {name, HG_BULK_NULL}};
    reply_t reply;
    check(HG_Bulk_create(hg, 1, &bytes, &size, id == PUT ? HG_BULK_READ_ONLY : HG_BULK_WRITE_ONLY, &request.blob.bulk));
    hg_handle_t handle = call(id, &request);
    check(HG_Get_output(handle, &reply));
    HG_Free_output(handle, &reply);
    HG_Destroy(handle);
    HG_Bulk_free(request.blob.bulk);
    return reply.size;
}

int main(int argc, char **argv) {
    enum { SIZE = 1 << 20 };
    static char sent[SIZE], fetched[SIZE];
    if (argc != 2) return fprintf(stderr, "usage: %s ADDRESS\n", argv[0]), 2;
    if (!(hg = HG_Init(argv[1], HG_FALSE))) return 1;
    context = HG_Context_create(hg);
    check(HG_Addr_lookup2(hg, argv[1], &server));
    check(HG_Register(hg, PUT, hg_proc_request_t, hg_proc_reply_t, NULL));
    check(HG_Register(hg, GET, hg_proc_request_t, hg_proc_reply_t, NULL));
    check(HG_Register(hg, SHUTDOWN, hg_proc_uint64_t, NULL, NULL));

    for (int i = 0; i < SIZE; i++) sent[i] = (char)(i % 101);
    printf("the daemon pulled %lu bytes\n", (unsigned long)move_blob(PUT, "numbers", sent, SIZE));
    printf("the daemon pushed %lu bytes\n", (unsigned long)move_blob(GET, "numbers", fetched, SIZE));
    bool is_equal = memcmp(sent, fetched, SIZE) == 0;
    puts(is_equal ? "they are equal" : "they differ");

    HG_Destroy(call(SHUTDOWN, &(uint64_t){NO_PARENT}));
    HG_Addr_free(hg, server);
    HG_Context_destroy(context);
    HG_Finalize(hg);
    return !is_equal;
}
