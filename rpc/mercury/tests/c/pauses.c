/* Peers that compute for longer than caloris's default time limits, or are stopped. */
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

enum { MANY = 200, LENGTH = 60000 };

static hg_return_t end_after_the_last(const struct hg_cb_info *info) {
    static int count;
    return OK(info->ret), is_stopping = ++count == MANY, HG_SUCCESS;
}

static hg_return_t reply_to_all_and_end(hg_handle_t handle) {
    static hg_handle_t held[MANY];
    static int count;
    held[count++] = handle;
    for (int i = 0; count == MANY && i < MANY; i++) {
        blob_t blob = {LENGTH, pattern(LENGTH, 0)};
        OK(HG_Respond(held[i], end_after_the_last, NULL, MESSAGE(.blob = blob))), OK(HG_Destroy(held[i]));
        free(blob.bytes);
    }
    return HG_SUCCESS;
}

static hg_return_t count_success(const struct hg_cb_info *info) { return OK(info->ret), record(info); }

TEST(replies_that_fill_the_connection_outlast_a_server_that_ends_after_their_callbacks) {
    outcome_t outcome = {0};
    server_t *server = start(reply_to_all_and_end);
    for (int i = 0; i < MANY; i++) {
        hg_handle_t handle = create(server->address, RPC);
        if (i == MANY - 1) call(server->address, ECHO, MESSAGE(0));
        OK(HG_Forward(handle, count_success, &outcome, MESSAGE(0))), OK(HG_Destroy(handle));
    }
    sleep(8);
    while (outcome.count < MANY) drive();
    reap(server, 0);
}

#ifdef HG_CALORIS
static hg_return_t discard(hg_handle_t handle) { return HG_Destroy(handle); }

TEST(one_way_calls_that_fill_the_connection_have_their_callbacks_once_they_have_left) {
    outcome_t outcome = {0};
    server_t *server = start(discard);
    blob_t blob = {LENGTH, pattern(LENGTH, 0)};
    call(server->address, ECHO, MESSAGE(0)), freeze(server);
    OK(HG_Registered_disable_response(class, RPC, HG_TRUE));
    for (int i = 0; i < 5 * MANY; i++) {
        hg_handle_t handle = create(server->address, RPC);
        OK(HG_Forward(handle, count_success, &outcome, MESSAGE(.blob = blob))), OK(HG_Destroy(handle));
    }
    for (int i = 0; i < 6 * MANY; i++) HG_Progress(context, 0), HG_Trigger(context, 0, 1, NULL);
    CHECK(outcome.count < 5 * MANY), kill(server->pid, SIGCONT);
    while (outcome.count < 5 * MANY) drive();
    free(blob.bytes);
}
#endif
