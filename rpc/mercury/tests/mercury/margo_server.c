/* A server with Margo's ids and headers, for Rust to call. It prints its address, and serves one call
 * of "sum" in provider 7 and one in the default provider, which fails. */
#include <mercury.h>
#include <stdlib.h>

MERCURY_GEN_PROC(sum_in_t, ((uint64_t)(parent))((int16_t)(start))((hg_string_t)(name))((hg_string_t)(none))((hg_bulk_t)(bytes)))
MERCURY_GEN_PROC(sum_out_t, ((int32_t)(code))((int64_t)(sum))((hg_string_t)(name)))

static hg_context_t *context;
static int answered;

static void check(hg_return_t code) {
    if (code != HG_SUCCESS) exit(1);
}

static hg_return_t count(const struct hg_cb_info *info) { return check(info->ret), ++*(int *)info->arg, HG_SUCCESS; }

static void drive_until(const int *counter, int goal) {
    while (*counter < goal) {
        if (HG_Progress(context, 60000) != HG_SUCCESS) exit(1);
        HG_Trigger(context, 0, 1, NULL);
    }
}

static hg_return_t sum(hg_handle_t handle) {
    const struct hg_info *info = HG_Get_info(handle);
    sum_in_t in;
    hg_bulk_t local;
    uint8_t *bytes;
    int pulled = 0;
    check(HG_Get_input(handle, &in));
    hg_size_t size = HG_Bulk_get_size(in.bytes);
    check(HG_Bulk_create(info->hg_class, 1, NULL, &size, HG_BULK_READWRITE, &local));
    check(HG_Bulk_transfer(context, count, &pulled, HG_BULK_PULL, info->addr, in.bytes, 0, local, 0, size, NULL));
    drive_until(&pulled, 1);
    check(HG_Bulk_access(local, 0, size, HG_BULK_READ_ONLY, 1, (void **)&bytes, NULL, NULL));
    sum_out_t out = {in.parent == 0xffff && !in.none ? HG_SUCCESS : HG_FAULT, in.start, in.name};
    for (hg_size_t i = 0; i < size; i++) out.sum += bytes[i];
    check(HG_Respond(handle, count, &answered, &out));
    return HG_Bulk_free(local), HG_Free_input(handle, &in), HG_Destroy(handle);
}

static hg_return_t fail_as_margo_does(hg_handle_t handle) {
    check(HG_Respond(handle, count, &answered, &(int32_t){HG_PERMISSION}));
    return HG_Destroy(handle);
}

int main(int argc, char **argv) {
    char text[128];
    hg_addr_t self;
    hg_class_t *hg = HG_Init(argv[argc - 1], HG_TRUE);
    context = HG_Context_create(hg);
    check(HG_Register(hg, 0x1c8857ad00000007, hg_proc_sum_in_t, hg_proc_sum_out_t, sum));
    check(HG_Register(hg, 0x1c8857ad0000ffff, NULL, hg_proc_int32_t, fail_as_margo_does));
    HG_Register_name(hg, "ab", NULL, NULL, NULL);
    check(HG_Addr_self(hg, &self)), check(HG_Addr_to_string(hg, text, &(hg_size_t){sizeof text}, self));
    puts(text), fflush(stdout);
    drive_until(&answered, 2);
    return HG_Addr_free(hg, self) || HG_Context_destroy(context) || HG_Finalize(hg);
}
