#include "harness.h"

enum { LARGE = 1 << 20 };
/* What `move` does. */
enum { PULL, PUSH, KEEP, FORGET };

/* The number is the action plus 4 times a seed. A pull tells whether the bytes had that pattern. Without a
 * handle in the request, it uses the one that it has kept. */
static hg_return_t move(hg_handle_t handle) {
    static hg_bulk_t kept;
    message_t input = input_of(handle);
    uint64_t action = input.number % 4, seed = input.number / 4, result = HG_SUCCESS;
    if (action == KEEP) OK(HG_Bulk_ref_incr(kept = input.bulk));
    if (action == FORGET) OK(HG_Bulk_free(kept));
    if (action == PULL || action == PUSH) {
        hg_bulk_t origin = input.bulk ? input.bulk : kept;
        hg_size_t size = HG_Bulk_get_size(origin);
        void *bytes = pattern(size, seed + (action == PULL));
        hg_bulk_t local = expose(bytes, size, HG_BULK_READWRITE);
        result = transfer(action == PULL ? HG_BULK_PULL : HG_BULK_PUSH, HG_Get_info(handle)->addr, origin, local, size);
        if (result == HG_SUCCESS && !has_pattern(bytes, size, seed)) result = HG_CHECKSUM_ERROR;
        OK(HG_Bulk_free(local)), free(bytes);
    }
    OK(HG_Free_input(handle, &input)), CHECK(input.bulk == HG_BULK_NULL);
    return answer(handle, result);
}

static hg_return_t ask(server_t *server, uint64_t action, uint64_t seed, hg_bulk_t bulk) {
    return (hg_return_t)call(server->address, RPC, MESSAGE(.number = action + 4 * seed, .bulk = bulk));
}

static void refill(void *bytes, size_t size, uint64_t seed) {
    void *fresh = pattern(size, seed);
    memcpy(bytes, fresh, size), free(fresh);
}

/* Lends `number` bytes with the pattern 1, and lets go of them when that is 0. */
static hg_return_t lend(hg_handle_t handle) {
    static hg_bulk_t bulk;
    static void *bytes;
    uint64_t size = number_in_input(handle);
    if (size == 0) return HG_Bulk_free(bulk), free(bytes), answer(handle, 0);
    bulk = expose(bytes = pattern(size, 1), size, HG_BULK_READWRITE);
    OK(HG_Respond(handle, NULL, NULL, MESSAGE(.bulk = bulk)));
    return HG_Destroy(handle);
}

static hg_bulk_t borrow(server_t *server, uint64_t size) {
    message_t output;
    hg_handle_t handle = create(server->address, RPC);
    OK(forward(handle, MESSAGE(.number = size))), OK(HG_Get_output(handle, &output));
    hg_bulk_t bulk = output.bulk;
    OK(HG_Bulk_ref_incr(bulk)), OK(HG_Free_output(handle, &output)), OK(HG_Destroy(handle));
    return bulk;
}

static void give_back(server_t *server, hg_bulk_t bulk) { HG_Bulk_free(bulk), call(server->address, RPC, MESSAGE(0)); }

TEST(a_handle_needs_segments_and_flags) {
    hg_bulk_t bulk;
    hg_size_t size = 8;
    open_class(HG_FALSE, NULL);
    EXPECT(HG_INVALID_ARG, HG_Bulk_create(class, 0, NULL, &size, HG_BULK_READWRITE, &bulk));
    EXPECT(HG_INVALID_ARG, HG_Bulk_create(class, 1, NULL, &size, 0, &bulk));
    EXPECT(HG_INVALID_ARG, HG_Bulk_create(class, 1, NULL, &size, 4, &bulk));
    OK(HG_Bulk_create_attr(class, 1, NULL, &size, 3, &(struct hg_bulk_attr){HG_MEM_TYPE_HOST, 0}, &bulk));
    OK(HG_Bulk_free(bulk));
}

TEST(access_cuts_the_segments_to_the_range) {
    char a[10], b[20], c[30];
    void *found[4];
    hg_size_t sizes[4];
    uint32_t count = 77;
    hg_bulk_t bulk;
    open_class(HG_FALSE, NULL);
    OK(HG_Bulk_create(class, 3, (void *[]){a, b, c}, (hg_size_t[]){10, 20, 30}, HG_BULK_READWRITE, &bulk));
    CHECK(HG_Bulk_get_size(bulk) == 60 && HG_Bulk_get_segment_count(bulk) == 3);
    OK(HG_Bulk_access(bulk, 0, 0, 3, 4, found, sizes, &count)), OK(HG_Bulk_access(bulk, 0, 60, 3, 0, found, sizes, &count));
    CHECK(count == 77);
    OK(HG_Bulk_access(bulk, 5, 30, 3, 4, found, sizes, &count));
    CHECK(count == 3 && found[0] == a + 5 && sizes[0] == 5 && found[1] == b && sizes[1] == 20 && sizes[2] == 5);
    OK(HG_Bulk_access(bulk, 10, 20, 3, 4, found, sizes, &count)), CHECK(count == 1 && found[0] == b && sizes[0] == 20);
    OK(HG_Bulk_access(bulk, 0, 60, 3, 2, found, sizes, &count)), CHECK(count == 2);
    OK(HG_Bulk_free(bulk));
}

TEST(without_pointers_a_handle_has_zeroed_segments) {
    void *found[2];
    hg_size_t sizes[2], wanted[] = {1001, LARGE};
    uint32_t count;
    hg_bulk_t bulk;
    server_t *server = start(move);
    for (int round = 0; round < 2; round++) {
        OK(HG_Bulk_create(class, 2, NULL, wanted, HG_BULK_READWRITE, &bulk));
        OK(HG_Bulk_access(bulk, 0, 1001 + LARGE, 3, 2, found, sizes, &count));
        CHECK(count == 2 && sizes[0] == 1001 && sizes[1] == LARGE && (uintptr_t)found[1] % 16 == 0);
        for (size_t i = 0; i < LARGE; i++) CHECK(!((char *)found[0])[i % 1001] && !((char *)found[1])[i]);
        OK(ask(server, PUSH, 3, bulk));
        CHECK(has_pattern(found[0], 1001, 3) && has_pattern(found[1], LARGE, 3 + 1001));
        OK(ask(server, PULL, 3, bulk)), OK(HG_Bulk_free(bulk));
    }
}

TEST(bytes_of_any_size_move_both_ways) {
    server_t *server = start(move);
    hg_size_t sizes[] = {1, 3000, 4096, 70000, 9 * LARGE + 1};
    for (int i = 0; i < 5; i++) {
        void *bytes = pattern(sizes[i], 0);
        hg_bulk_t source = expose(bytes, sizes[i], HG_BULK_READ_ONLY), sink = expose(bytes, sizes[i], HG_BULK_WRITE_ONLY);
        OK(ask(server, PULL, 0, source)), OK(ask(server, PUSH, 7, sink)), CHECK(has_pattern(bytes, sizes[i], 7));
        OK(HG_Bulk_free(source)), OK(HG_Bulk_free(sink)), free(bytes);
    }
}

TEST(segments_may_be_many_and_empty) {
    enum { COUNT = 300, SIZE = 700 };
    void *pointers[COUNT];
    hg_size_t sizes[COUNT], offset = 0;
    hg_bulk_t bulk;
    server_t *server = start(move);
    for (int i = 0; i < COUNT; i++) sizes[i] = i % 7 ? SIZE : 0, pointers[i] = i % 7 ? calloc(1, SIZE) : NULL;
    OK(HG_Bulk_create(class, COUNT, pointers, sizes, HG_BULK_READWRITE, &bulk));
    OK(ask(server, PUSH, 2, bulk)), OK(ask(server, PULL, 2, bulk)), OK(HG_Bulk_free(bulk));
    for (int i = 0; i < COUNT; offset += sizes[i++]) CHECK(has_pattern(pointers[i], sizes[i], 2 + offset)), free(pointers[i]);
}

TEST(a_kept_handle_sees_what_its_owner_writes_later) {
    server_t *server = start(move);
    for (hg_size_t size = 4096; size <= LARGE; size *= 256) {
        void *bytes = pattern(size, 0);
        hg_bulk_t bulk = expose(bytes, size, HG_BULK_READWRITE);
        OK(ask(server, KEEP, 0, bulk));
        for (uint64_t seed = 1; seed < 4; seed++) {
            refill(bytes, size, seed), OK(ask(server, PULL, seed, HG_BULK_NULL));
            OK(ask(server, PUSH, seed + 10, HG_BULK_NULL)), CHECK(has_pattern(bytes, size, seed + 10));
        }
        OK(ask(server, FORGET, 0, HG_BULK_NULL)), OK(HG_Bulk_free(bulk)), free(bytes);
    }
}

TEST(a_small_handle_is_copied_when_it_is_encoded) {
    char bytes[3900] = {0};
    server_t *server = start(move);
    hg_bulk_t bulk = expose(bytes, 3900, HG_BULK_READ_ONLY);
    refill(bytes, 3900, 1), OK(ask(server, PULL, 1, bulk));
    refill(bytes, 3900, 2), OK(ask(server, KEEP, 0, bulk));
    refill(bytes, 3900, 3), OK(HG_Bulk_free(bulk));
    OK(ask(server, PULL, 2, HG_BULK_NULL)), OK(ask(server, FORGET, 0, HG_BULK_NULL));
}

TEST(no_bulk_eager_turns_that_copy_off) {
    char bytes[100] = {0};
    struct hg_init_info options = HG_INIT_INFO_INITIALIZER;
    options.no_bulk_eager = HG_TRUE;
    server_t *server = spawn(move);
    open_class(HG_FALSE, &options);
    hg_bulk_t bulk = expose(bytes, 100, HG_BULK_READ_ONLY);
    OK(ask(server, KEEP, 0, bulk)), refill(bytes, 100, 3);
    OK(ask(server, PULL, 3, HG_BULK_NULL)), OK(ask(server, FORGET, 0, HG_BULK_NULL)), OK(HG_Bulk_free(bulk));
}

TEST(access_and_ranges_are_checked_at_once) {
    char bytes[16];
    outcome_t outcome = {0};
    hg_addr_t self;
    open_class(HG_TRUE, NULL), OK(HG_Addr_self(class, &self));
    hg_bulk_t r = expose(bytes, 8, HG_BULK_READ_ONLY), w = expose(bytes + 8, 8, HG_BULK_WRITE_ONLY);
#define START(op, origin, origin_offset, local, local_offset, size) \
    HG_Bulk_transfer(context, record, &outcome, op, self, origin, origin_offset, local, local_offset, size, NULL)
    EXPECT(HG_PERMISSION, START(HG_BULK_PULL, w, 0, w, 0, 8)), EXPECT(HG_PERMISSION, START(HG_BULK_PULL, r, 0, r, 0, 8));
    EXPECT(HG_PERMISSION, START(HG_BULK_PUSH, w, 0, w, 0, 8)), EXPECT(HG_PERMISSION, START(HG_BULK_PUSH, r, 0, r, 0, 8));
    EXPECT(HG_INVALID_ARG, START(HG_BULK_PULL, r, 1, w, 0, 8)), EXPECT(HG_INVALID_ARG, START(HG_BULK_PULL, r, 0, w, 1, 8));
    memcpy(bytes, "01234567........", 16);
    OK(START(HG_BULK_PULL, r, 2, w, 3, 4));
    OK(HG_Bulk_free(r)), OK(HG_Bulk_free(w)), CHECK(!outcome.count);
    OK(wait_for(&outcome)), CHECK(!memcmp(bytes, "01234567...2345.", 16));
    CHECK(outcome.info.type == HG_CB_BULK && outcome.info.info.bulk.op == HG_BULK_PULL);
    CHECK(outcome.info.info.bulk.origin_handle == r && outcome.info.info.bulk.local_handle == w);
    CHECK(outcome.info.info.bulk.size == 4), OK(HG_Addr_free(class, self));
}

TEST(two_local_handles_need_no_progress) {
    char a[] = "abc", b[] = "defgh", c[] = "....", d[] = "....";
    outcome_t outcome = {0};
    hg_addr_t self;
    hg_bulk_t from, to;
    open_class(HG_TRUE, NULL), OK(HG_Addr_self(class, &self));
    OK(HG_Bulk_create(class, 2, (void *[]){a, b}, (hg_size_t[]){3, 5}, HG_BULK_READ_ONLY, &from));
    OK(HG_Bulk_create(class, 3, (void *[]){c, NULL, d}, (hg_size_t[]){4, 0, 4}, HG_BULK_WRITE_ONLY, &to));
    OK(HG_Bulk_transfer(context, record, &outcome, HG_BULK_PUSH, self, to, 2, from, 2, 5, NULL));
    OK(HG_Trigger(context, 0, 1, NULL)), OK(outcome.info.ret), CHECK(!strcmp(c, "..cd") && !strcmp(d, "efg."));
    HG_Bulk_free(from), HG_Bulk_free(to), HG_Addr_free(class, self);
}

TEST(two_handles_are_in_many_transfers_in_both_directions) {
    enum { PARTS = 16, PART = LARGE / PARTS };
    outcome_t outcomes[PARTS] = {{0}};
    server_t *server = start(lend);
    unsigned char *bytes = pattern(LARGE, 5);
    hg_bulk_t origin = borrow(server, LARGE), local = expose(bytes, LARGE, HG_BULK_READWRITE);
    for (int i = 0; i < PARTS; i++)
        OK(HG_Bulk_transfer(context, record, &outcomes[i], i % 2 ? HG_BULK_PULL : HG_BULK_PUSH, server->address,
                            origin, i * PART, local, i * PART, PART, HG_OP_ID_IGNORE));
    for (int i = 0; i < PARTS; i++) OK(wait_for(&outcomes[i]));
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < PARTS; i++) CHECK(has_pattern(bytes + i * PART, PART, i * PART + (i % 2 ? 1 : 5)));
        memset(bytes, 0, LARGE), OK(transfer(HG_BULK_PULL, server->address, origin, local, LARGE));
    }
    OK(HG_Bulk_free(local)), free(bytes), give_back(server, origin);
}

TEST(a_cancelled_transfer_ends_once_and_writes_nothing_afterwards) {
    enum { SIZE = 4 * LARGE };
    server_t *server = start(lend);
    unsigned char *bytes = calloc(1, SIZE);
    hg_bulk_t origin = borrow(server, SIZE), local = expose(bytes, SIZE, HG_BULK_READWRITE);
    for (int turns = 0; turns < 4; turns++) {
        outcome_t outcome = {0};
        hg_op_id_t id;
        OK(HG_Bulk_transfer(context, record, &outcome, HG_BULK_PULL, server->address, origin, 0, local, 0, SIZE, &id));
        for (int i = 0; i < turns * 5; i++) HG_Progress(context, 0), usleep(50);
        OK(HG_Bulk_cancel(id)), OK(HG_Bulk_cancel(id));
        hg_return_t code = wait_for(&outcome);
        CHECK(code == HG_CANCELED || (code == HG_SUCCESS && has_pattern(bytes, SIZE, 1)));
        memset(bytes, 0, SIZE), call(server->address, ECHO, MESSAGE(0));
        CHECK(!bytes[0] && !memcmp(bytes, bytes + 1, SIZE - 1) && outcome.count == 1);
    }
    OK(transfer(HG_BULK_PULL, server->address, origin, local, SIZE)), CHECK(has_pattern(bytes, SIZE, 1));
    OK(HG_Bulk_free(local)), free(bytes), give_back(server, origin);
}

TEST(a_handle_comes_back_as_it_was_sent) {
    static char a[5000], b[7000];
    hg_bulk_t bulk, local;
    message_t output;
    server_t *server = start(NULL);
    OK(HG_Bulk_create(class, 2, (void *[]){a, b}, (hg_size_t[]){5000, 7000}, HG_BULK_WRITE_ONLY, &bulk));
    hg_handle_t handle = create(server->address, ECHO);
    OK(forward(handle, MESSAGE(.bulk = bulk))), OK(HG_Get_output(handle, &output));
    CHECK(HG_Bulk_get_size(output.bulk) == 12000 && HG_Bulk_get_segment_count(output.bulk) == 2);
    local = expose(a, 8, HG_BULK_READWRITE);
    EXPECT(HG_PERMISSION, HG_Bulk_transfer(context, NULL, NULL, HG_BULK_PULL, server->address, output.bulk, 0, local, 0, 8, NULL));
    HG_Free_output(handle, &output), HG_Destroy(handle), HG_Bulk_free(bulk), HG_Bulk_free(local);
}

/* The blob is a serialized handle, and the text its owner's address. */
static hg_return_t pull_serialized(hg_handle_t handle) {
    message_t input = input_of(handle);
    hg_addr_t owner;
    hg_bulk_t origin;
    void *bytes = calloc(1, LARGE);
    hg_bulk_t local = expose(bytes, LARGE, HG_BULK_WRITE_ONLY);
    OK(HG_Addr_lookup2(class, input.text, &owner));
    OK(HG_Bulk_deserialize(class, &origin, input.blob.bytes, input.blob.size)), OK(HG_Free_input(handle, &input));
    OK(transfer(HG_BULK_PULL, owner, origin, local, LARGE));
    int is_right = has_pattern(bytes, LARGE, 1);
    HG_Bulk_free(origin), HG_Bulk_free(local), HG_Addr_free(class, owner), free(bytes);
    return answer(handle, is_right);
}

TEST(a_serialized_handle_works_in_a_process_that_never_called_its_owner) {
    unsigned char bytes[1024];
    server_t *owner = spawn(lend), *puller = spawn(pull_serialized);
    open_class(HG_FALSE, NULL);
    hg_bulk_t bulk = borrow(owner, LARGE);
    hg_size_t size = HG_Bulk_get_serialize_size(bulk, 0);
    CHECK(size > 0 && size <= sizeof bytes);
    EXPECT(HG_OVERFLOW, HG_Bulk_serialize(bytes, size - 1, 0, bulk));
    OK(HG_Bulk_serialize(bytes, size, 0, bulk));
    CHECK(call(puller->address, RPC, MESSAGE(.text = owner->text, .blob = {size, bytes})));
    give_back(owner, bulk);
}

#ifdef HG_CALORIS
TEST(after_a_free_transfers_fail_and_the_memory_is_left_alone) {
    server_t *server = start(move);
    for (hg_size_t size = 4096; size <= LARGE; size *= 256) {
        void *bytes = pattern(size, 0);
        hg_bulk_t bulk = expose(bytes, size, HG_BULK_READWRITE);
        OK(ask(server, KEEP, 0, bulk)), OK(HG_Bulk_free(bulk));
        EXPECT(HG_FAULT, ask(server, PUSH, 9, HG_BULK_NULL)), CHECK(has_pattern(bytes, size, 0));
        EXPECT(HG_FAULT, ask(server, PULL, 0, HG_BULK_NULL));
        OK(ask(server, FORGET, 0, HG_BULK_NULL)), free(bytes);
    }
}

TEST(freeing_does_not_wait_for_a_pusher_that_has_stopped_half_way) {
    enum { SIZE = 32 * LARGE };
    outcome_t outcome = {0};
    server_t *server = start(move);
    unsigned char *bytes = calloc(1, SIZE);
    hg_bulk_t bulk = expose(bytes, SIZE, HG_BULK_WRITE_ONLY);
    hg_handle_t handle = create(server->address, RPC);
    OK(HG_Forward(handle, record, &outcome, MESSAGE(.number = PUSH, .bulk = bulk)));
    while (!*(volatile unsigned char *)bytes) HG_Progress(context, 0);
    freeze(server);
    OK(HG_Bulk_free(bulk)), memset(bytes, 0, SIZE);
    kill(server->pid, SIGCONT);
    OK(wait_for(&outcome)), CHECK(number_in_output(handle) == HG_FAULT);
    CHECK(!bytes[0] && !memcmp(bytes, bytes + 1, SIZE - 1));
    OK(HG_Destroy(handle)), free(bytes);
}

TEST(cancelling_does_not_wait_for_an_owner_that_has_stopped) {
    server_t *server = start(lend);
    unsigned char *bytes = calloc(1, LARGE);
    hg_bulk_t origin = borrow(server, LARGE), local = expose(bytes, LARGE, HG_BULK_READWRITE);
    OK(transfer(HG_BULK_PULL, server->address, origin, local, LARGE));
    freeze(server);
    for (hg_bulk_op_t op = HG_BULK_PUSH; op <= HG_BULK_PULL; op++) {
        outcome_t outcome = {0};
        hg_op_id_t id;
        OK(HG_Bulk_transfer(context, record, &outcome, op, server->address, origin, 0, local, 0, LARGE, &id));
        HG_Progress(context, 20), OK(HG_Bulk_cancel(id));
        hg_return_t code = wait_for(&outcome);
        CHECK(code == HG_CANCELED || (code == HG_SUCCESS && op == HG_BULK_PULL));
    }
    memset(bytes, 0, LARGE), kill(server->pid, SIGCONT), give_back(server, origin);
    CHECK(!bytes[0] && !memcmp(bytes, bytes + 1, LARGE - 1));
    OK(HG_Bulk_free(local)), free(bytes);
}

TEST(a_pull_after_a_push_does_not_get_the_old_copy) {
    char bytes[100] = {0};
    server_t *server = start(move);
    hg_bulk_t bulk = expose(bytes, 100, HG_BULK_READWRITE);
    OK(ask(server, KEEP, 0, bulk)), OK(ask(server, PUSH, 4, HG_BULK_NULL)), OK(ask(server, PULL, 4, HG_BULK_NULL));
    OK(ask(server, FORGET, 0, HG_BULK_NULL)), OK(HG_Bulk_free(bulk));
}

TEST(damaged_serialized_handles_give_a_code) {
    unsigned char good[1024], bytes[1024];
    hg_bulk_t copy;
    open_class(HG_FALSE, NULL);
    hg_bulk_t bulk = expose(good, 0, HG_BULK_READ_ONLY);
    hg_size_t size = HG_Bulk_get_serialize_size(bulk, 1);
    OK(HG_Bulk_serialize(good, size, 1, bulk));
    for (hg_size_t i = 0; i < size; i++) {
        EXPECT(HG_OVERFLOW, HG_Bulk_deserialize(class, &copy, good, i));
        memcpy(bytes, good, size), bytes[i] ^= 0xfe;
        hg_return_t code = HG_Bulk_deserialize(class, &copy, bytes, size);
        if (code == HG_SUCCESS) OK(HG_Bulk_free(copy));
        else CHECK(code == HG_OVERFLOW || code == HG_PROTOCOL_ERROR);
    }
    OK(HG_Bulk_free(bulk));
}
#endif
