#include "harness.h"

static hg_addr_t look_up(const char *text) {
    hg_addr_t address;
    OK(HG_Addr_lookup2(class, text, &address));
    return address;
}

static char *own_text(void) {
    hg_addr_t self;
    OK(HG_Addr_self(class, &self));
    char *text = strdup(text_of(self));
    return HG_Addr_free(class, self), text;
}

TEST(null_addresses) {
    hg_addr_t address;
    server_t *server = start(NULL);
    EXPECT(HG_INVALID_ARG, HG_Addr_self(class, NULL));
    EXPECT(HG_INVALID_ARG, HG_Addr_dup(class, server->address, NULL));
    EXPECT(HG_INVALID_ARG, HG_Addr_dup(class, HG_ADDR_NULL, &address));
    EXPECT(HG_INVALID_ARG, HG_Addr_lookup2(class, server->text, NULL));
    EXPECT(HG_INVALID_ARG, HG_Addr_lookup2(class, NULL, &address));
    EXPECT(HG_INVALID_ARG, HG_Addr_to_string(class, NULL, &(hg_size_t){0}, HG_ADDR_NULL));
    OK(HG_Addr_free(class, HG_ADDR_NULL)), OK(HG_Destroy(HG_HANDLE_NULL)), OK(HG_Bulk_free(HG_BULK_NULL));
    CHECK(HG_Addr_cmp(class, HG_ADDR_NULL, HG_ADDR_NULL) && !HG_Addr_cmp(class, server->address, HG_ADDR_NULL));
    CHECK(HG_Addr_lookup2(class, "pigeon://loft", &address) != HG_SUCCESS);
}

TEST(an_address_prints_as_it_was_looked_up) {
    char text[128];
    hg_size_t size = 0;
    server_t *server = start(NULL);
    OK(HG_Addr_to_string(class, NULL, &size, server->address));
    CHECK(size == strlen(server->text) + 1);
    EXPECT(HG_OVERFLOW, HG_Addr_to_string(class, text, &(hg_size_t){4}, server->address));
    size = sizeof text;
    OK(HG_Addr_to_string(class, text, &size, server->address));
    CHECK(size == strlen(server->text) + 1 && !strcmp(text, server->text));
}

TEST(looking_up_does_not_connect) {
    server_t *server = spawn(NULL);
    freeze(server);
    open_class(HG_FALSE, NULL);
    kill(server->pid, SIGCONT);
    CHECK(call(server->address, ECHO, MESSAGE(.number = 1)) == 1);
    OK(HG_Addr_set_remove(class, server->address));
}

TEST(a_client_can_start_with_what_precedes_the_first_colon) {
    server_t *server = spawn(NULL);
    char scheme[64];
    CHECK(sscanf(server->text, "%63[^:]", scheme) == 1);
    transport = scheme;
    open_class(HG_FALSE, NULL);
    CHECK(call(server->address, ECHO, MESSAGE(.number = 1)) == 1);
}

TEST(addresses_compare_by_process) {
    server_t *first = spawn(NULL), *second = spawn(NULL);
    open_class(HG_TRUE, NULL);
    char *text = own_text();
    hg_addr_t self, copy, again = look_up(first->text), own = look_up(text);
    OK(HG_Addr_self(class, &self)), OK(HG_Addr_dup(class, again, &copy));
    CHECK(HG_Addr_cmp(class, first->address, again) && HG_Addr_cmp(class, self, own));
    OK(HG_Addr_free(class, again));
    CHECK(HG_Addr_cmp(class, first->address, copy) && !HG_Addr_cmp(class, copy, second->address));
    CHECK(!HG_Addr_cmp(class, self, copy));
    HG_Addr_free(class, self), HG_Addr_free(class, copy), HG_Addr_free(class, own), free(text);
}

/* Keeps the first request's address, and calls that back from the second. */
static hg_return_t remember_and_call_back(hg_handle_t handle) {
    static hg_addr_t first;
    hg_addr_t caller = HG_Get_info(handle)->addr;
    if (!first) return OK(HG_Addr_dup(class, caller, &first)), answer(handle, 0);
    CHECK(HG_Addr_cmp(class, first, caller));
    uint64_t number = call(first, ECHO, MESSAGE(.number = 9));
    return OK(HG_Addr_free(class, first)), answer(handle, number);
}

static void is_called_back(int listen) {
    server_t *server = spawn(remember_and_call_back);
    open_class(listen, NULL);
    call(server->address, RPC, MESSAGE(0));
    CHECK(call(server->address, RPC, MESSAGE(0)) == 9);
}

TEST(a_callers_address_outlives_its_request_and_can_be_called) { is_called_back(HG_TRUE); }

static hg_return_t pull_from_text(hg_handle_t handle) {
    message_t input = input_of(handle);
    hg_addr_t owner = look_up(input.text);
    hg_size_t size = HG_Bulk_get_size(input.bulk);
    void *bytes = calloc(1, size);
    hg_bulk_t local = expose(bytes, size, HG_BULK_WRITE_ONLY);
    OK(transfer(HG_BULK_PULL, owner, input.bulk, local, size));
    int is_right = has_pattern(bytes, size, 6);
    HG_Bulk_free(local), free(bytes), HG_Addr_free(class, owner), HG_Free_input(handle, &input);
    return answer(handle, is_right);
}

/* Its text is the next server's address, a space, and the text for that. */
static hg_return_t pass_on(hg_handle_t handle) {
    message_t input = input_of(handle);
    char *rest = strchr(input.text, ' ');
    *rest++ = 0;
    hg_addr_t next = look_up(input.text);
    uint64_t number = call(next, RPC, MESSAGE(.text = rest, .bulk = input.bulk));
    HG_Addr_free(class, next), HG_Free_input(handle, &input);
    return answer(handle, number);
}

static uint64_t call_by_way_of(server_t *relay, server_t *end, hg_bulk_t bulk) {
    char text[512], *own = own_text();
    snprintf(text, sizeof text, "%s %s", end->text, own), free(own);
    return call(relay->address, RPC, MESSAGE(.text = text, .bulk = bulk));
}

TEST(a_third_party_transfers_with_a_client_that_does_not_listen) {
    server_t *relay = spawn(pass_on), *puller = spawn(pull_from_text);
    open_class(HG_FALSE, NULL);
    for (hg_size_t size = 100; size <= 1000000; size *= 100) {
        void *bytes = pattern(size, 6);
        hg_bulk_t bulk = expose(bytes, size, HG_BULK_READ_ONLY);
        CHECK(call_by_way_of(relay, puller, bulk));
        HG_Bulk_free(bulk), free(bytes);
    }
}

#ifdef HG_CALORIS
TEST(a_client_that_does_not_listen_serves_a_peer_that_it_has_called) { is_called_back(HG_FALSE); }

static hg_return_t try_text(hg_handle_t handle) {
    message_t input = input_of(handle);
    hg_addr_t address = look_up(input.text);
    hg_return_t code = try_call(address, ECHO, MESSAGE(0));
    HG_Addr_free(class, address), HG_Free_input(handle, &input);
    return answer(handle, code);
}

TEST(a_client_that_does_not_listen_serves_no_other_peer) {
    server_t *relay = spawn(pass_on), *stranger = spawn(try_text);
    open_class(HG_FALSE, NULL);
    CHECK(call_by_way_of(relay, stranger, HG_BULK_NULL) == HG_PERMISSION);
    call(stranger->address, ECHO, MESSAGE(0));
    CHECK(call_by_way_of(relay, stranger, HG_BULK_NULL) == HG_SUCCESS);
}

TEST(a_client_can_start_with_its_servers_whole_address) {
    server_t *server = spawn(NULL);
    transport = server->text;
    open_class(HG_FALSE, NULL);
    CHECK(call(server->address, ECHO, MESSAGE(.number = 1)) == 1);
}
#endif
