/* A client that computes for longer than any of caloris's default time limits. */
#include "harness.h"

enum { SIZE = 4 << 20 };

static hg_return_t pull_push_and_reply(hg_handle_t handle) {
    message_t input = input_of(handle);
    hg_addr_t caller = HG_Get_info(handle)->addr;
    void *bytes = calloc(1, SIZE), *other = pattern(SIZE, 2);
    hg_bulk_t sink = expose(bytes, SIZE, HG_BULK_WRITE_ONLY), source = expose(other, SIZE, HG_BULK_READ_ONLY);
    OK(transfer(HG_BULK_PULL, caller, input.bulk, sink, SIZE)), CHECK(has_pattern(bytes, SIZE, 1));
    OK(transfer(HG_BULK_PUSH, caller, input.bulk, source, SIZE));
    HG_Bulk_free(sink), HG_Bulk_free(source), HG_Free_input(handle, &input), free(bytes), free(other);
    return answer(handle, 0);
}

static hg_return_t ended(const struct hg_cb_info *info) { return OK(info->ret), is_stopping = 1, HG_SUCCESS; }

static hg_return_t reply_at_length_and_end(hg_handle_t handle) {
    blob_t blob = {SIZE, pattern(SIZE, 0)};
    OK(HG_Respond(handle, ended, NULL, MESSAGE(.blob = blob)));
    return free(blob.bytes), HG_Destroy(handle);
}

TEST(a_client_computes_before_it_waits) {
    /* They wait for: the first greeting; transfers; a long request; a long reply to be pulled. */
    server_t *servers[] = {spawn(echo), spawn(pull_push_and_reply), spawn(echo), spawn(reply_at_length_and_end)};
    open_class(HG_FALSE, NULL);
    void *bytes = pattern(SIZE, 1);
    message_t inputs[4] = {{0}, {.bulk = expose(bytes, SIZE, HG_BULK_READWRITE)}, {.blob = {SIZE, bytes}}, {0}};
    outcome_t outcomes[4] = {{0}};
    hg_handle_t handles[4];
    for (int i = 1; i < 4; i++) call(servers[i]->address, ECHO, MESSAGE(0));
    for (int i = 0; i < 4; i++) OK(HG_Forward(handles[i] = create(servers[i]->address, RPC), record, &outcomes[i], &inputs[i]));
    sleep(getenv("COMPUTE_SECONDS") ? atoi(getenv("COMPUTE_SECONDS")) : 40);
    for (int i = 0; i < 4; i++) OK(wait_for(&outcomes[i])), CHECK(number_in_output(handles[i]) == 0), OK(HG_Destroy(handles[i]));
    CHECK(has_pattern(bytes, SIZE, 2));
    HG_Bulk_free(inputs[1].bulk), free(bytes), reap(servers[3], 0);
}
