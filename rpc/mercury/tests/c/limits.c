/* Many requests at once, and the file of settings. */
#include "harness.h"

enum { HELD = 1000 };
static hg_handle_t held[HELD];
static uint64_t held_count;
/* The barrier opens when it holds so many. */
static uint64_t barrier = HELD;

static hg_return_t wait_at_barrier(hg_handle_t handle) {
    message_t input = input_of(handle);
    CHECK(has_pattern(input.blob.bytes, input.blob.size, 0)), OK(HG_Free_input(handle, &input));
    held[held_count++] = handle;
    if (held_count == barrier)
        while (held_count) answer(held[--held_count], barrier);
    return HG_SUCCESS;
}

static void forward_all(hg_addr_t server, hg_handle_t *handles, outcome_t *outcome, uint64_t size) {
    message_t input = {.blob = {size, pattern(size, 0)}};
    for (int i = 0; i < HELD; i++) OK(HG_Forward(handles[i] = create(server, RPC), record, outcome, &input));
    free(input.blob.bytes);
}

TEST(a_barrier_holds_a_thousand_large_requests_of_one_client) {
    hg_handle_t handles[HELD];
    outcome_t outcome = {0};
    forward_all(start(wait_at_barrier)->address, handles, &outcome, 100000);
    while (outcome.count < HELD) drive();
    for (int i = 0; i < HELD; i++) CHECK(number_in_output(handles[i]) == HELD), OK(HG_Destroy(handles[i]));
}

#ifdef HG_CALORIS
static void use_settings(const char *json) {
    static char path[32];
    FILE *file = tmpfile();
    CHECK(file && fputs(json, file) >= 0 && fflush(file) == 0);
    snprintf(path, sizeof path, "/dev/fd/%d", fileno(file)), setenv("CALORIS_MERCURY_CONFIG", path, 1);
}

static void requests_wait_beyond_the_budget(uint64_t size) {
    hg_handle_t handles[HELD];
    outcome_t outcome = {0};
    hg_addr_t self;
    use_settings("{\"max_buffered_bytes\": \"2MiB\", \"max_value_bytes\": \"1MiB\"}");
    open_class(HG_TRUE, NULL), logged(), OK(HG_Addr_self(class, &self));
    OK(HG_Register(class, RPC, hg_proc_message_t, hg_proc_message_t, wait_at_barrier));
    forward_all(self, handles, &outcome, size);
    while (!strstr(logged(), "max_buffered_bytes") || held_count * size < 1 << 20) drive();
    for (int i = 0; i < 20; i++) drive();
    CHECK(held_count * size <= 2 << 20 && !outcome.count);
    for (barrier = 1; held_count;) answer(held[--held_count], 1);
    while (outcome.count < HELD) drive();
    for (int i = 0; i < HELD; i++) CHECK(number_in_output(handles[i]) == 1), OK(HG_Destroy(handles[i]));
    OK(HG_Addr_free(class, self));
}

TEST(short_requests_wait_beyond_the_budget) { requests_wait_beyond_the_budget(10000); }
TEST(long_requests_wait_beyond_the_budget) { requests_wait_beyond_the_budget(100000); }

static hg_return_t reply_at_length(hg_handle_t handle) {
    outcome_t outcome = {0};
    blob_t blob = {200000, pattern(200000, 0)};
    OK(HG_Respond(handle, record, &outcome, MESSAGE(.blob = blob))), free(blob.bytes);
    EXPECT(HG_MSGSIZE, wait_for(&outcome));
    return HG_Destroy(handle);
}

TEST(the_settings_limit_the_size_of_values) {
    use_settings("{\"max_value_bytes\": 100000}");
    hg_addr_t server = start(reply_at_length)->address;
    blob_t blob = {200000, pattern(200000, 0)};
    EXPECT(HG_MSGSIZE, try_call(server, ECHO, MESSAGE(.blob = blob))), free(blob.bytes);
    EXPECT(HG_MSGSIZE, try_call(server, RPC, MESSAGE(0)));
}

TEST(the_settings_can_ask_for_shards_with_threads) {
    use_settings("{\"shards\": 2, \"progress_thread\": true}");
    hg_addr_t server = start(NULL)->address;
    for (uint64_t i = 0; i < 100; i++) CHECK(call(server, ECHO, MESSAGE(.number = i)) == i);
}

TEST(a_client_without_the_key_is_refused) {
    setenv("CALORIS_KEY", "a secret that is long enough", 1);
    server_t *server = spawn(NULL);
    unsetenv("CALORIS_KEY"), open_class(HG_FALSE, NULL);
    EXPECT(HG_PERMISSION, try_call(server->address, ECHO, MESSAGE(0)));
    reap(server, SIGKILL);
}

TEST(bad_settings_are_named) {
    use_settings("{\"shard\": 2}"), logged();
    CHECK(!HG_Init(transport, HG_TRUE) && strstr(logged(), "did you mean `shards`"));
    setenv("CALORIS_MERCURY_CONFIG", "/no/such/file", 1);
    CHECK(!HG_Init(transport, HG_TRUE) && strstr(logged(), "/no/such/file"));
}
#endif
