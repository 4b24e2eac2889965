#include "harness.h"

MERCURY_GEN_PROC(numbers_t, ((int8_t)(a))((uint8_t)(b))((int16_t)(c))((uint16_t)(d))((int32_t)(e))((uint32_t)(f))
                            ((int64_t)(g))((hg_uint64_t)(h))((hg_size_t)(i))((hg_ptr_t)(j))((hg_bool_t)(k)))
typedef struct { hg_string_t name; numbers_t numbers; } nested_t;
MERCURY_GEN_STRUCT_PROC(nested_t, ((numbers_t)(numbers))((hg_string_t)(name)))

/* Sends back the first so many bytes of the request, whatever they mean. */
static hg_size_t mirrored_size;
static hg_return_t proc_mirrored(hg_proc_t proc, void *bytes) { return hg_proc_raw(proc, bytes, mirrored_size); }

static hg_return_t mirror(hg_handle_t handle) {
    char bytes[256];
    OK(HG_Register(class, RPC, proc_mirrored, proc_mirrored, mirror));
    OK(HG_Get_input(handle, bytes)), OK(HG_Respond(handle, NULL, NULL, bytes)), OK(HG_Free_input(handle, bytes));
    return HG_Destroy(handle);
}

static hg_handle_t handle_to_mirror(hg_size_t size, hg_proc_cb_t input, hg_proc_cb_t output) {
    mirrored_size = size;
    hg_addr_t server = start(mirror)->address;
    OK(HG_Register(class, RPC, input, output, NULL));
    return create(server, RPC);
}

static hg_return_t echo_nested(hg_handle_t handle) {
    nested_t value;
    OK(HG_Register(class, RPC, hg_proc_nested_t, hg_proc_nested_t, echo_nested));
    OK(HG_Get_input(handle, &value)), OK(HG_Respond(handle, NULL, NULL, &value)), OK(HG_Free_input(handle, &value));
    return HG_Destroy(handle);
}

TEST(generated_procs_move_every_field) {
    nested_t sent = {"name", {-1, 2, -3, 4, -5, 6, INT64_MIN, UINT64_MAX, 9, 10, HG_TRUE}}, got;
    hg_addr_t server = start(echo_nested)->address;
    OK(HG_Register(class, RPC, hg_proc_nested_t, hg_proc_nested_t, NULL));
    hg_handle_t handle = create(server, RPC);
    OK(forward(handle, &sent)), OK(HG_Get_output(handle, &got));
    numbers_t n = got.numbers;
    CHECK(n.a == -1 && n.b == 2 && n.c == -3 && n.d == 4 && n.e == -5 && n.f == 6 && n.g == INT64_MIN);
    CHECK(n.h == UINT64_MAX && n.i == 9 && n.j == 10 && n.k == HG_TRUE && !strcmp(got.name, "name"));
    OK(HG_Free_output(handle, &got)), CHECK(got.numbers.f == 6), OK(HG_Destroy(handle));
}

TEST(numbers_travel_without_padding) {
    unsigned char bytes[256];
    hg_handle_t handle = handle_to_mirror(6, hg_proc_numbers_t, proc_mirrored);
    OK(forward(handle, &(numbers_t){.a = 1, .b = 2, .c = 0x0303, .d = 0x0404})), OK(HG_Get_output(handle, bytes));
    CHECK(!memcmp(bytes, "\1\2\3\3\4\4", 6));
    OK(HG_Free_output(handle, bytes)), OK(HG_Destroy(handle));
}

TEST(strings_may_be_null_or_empty_and_come_from_malloc) {
    const char *texts[] = {NULL, "", "caf\xe9, which is not UTF-8"};
    hg_handle_t handle = create(start(NULL)->address, ECHO);
    for (int i = 0; i < 3; i++) {
        message_t output;
        OK(forward(handle, MESSAGE(.text = texts[i]))), OK(HG_Get_output(handle, &output));
        char *kept = (char *)output.text;
        CHECK(output.bulk == HG_BULK_NULL), output.text = NULL;
        OK(HG_Free_output(handle, &output));
        CHECK(texts[i] ? !strcmp(kept, texts[i]) : !kept), free(kept);
    }
    OK(HG_Destroy(handle));
}

TEST(values_of_any_size_are_encoded_before_forward_returns) {
    hg_handle_t handle = create(start(NULL)->address, ECHO);
    uint64_t sizes[] = {1, 1100, 4096 - 18, 4096 - 17, 9000, (64 << 10) - 18, (64 << 10) - 17, 5 << 20};
    for (int i = 0; i < 8; i++) {
        outcome_t outcome = {0};
        message_t output, input = {.blob = {sizes[i], pattern(sizes[i], i)}};
        OK(HG_Forward(handle, record, &outcome, &input));
        free(memset(input.blob.bytes, 0, sizes[i]));
        OK(wait_for(&outcome)), OK(HG_Get_output(handle, &output));
        CHECK(output.blob.size == sizes[i] && has_pattern(output.blob.bytes, sizes[i], i));
        OK(HG_Free_output(handle, &output)), OK(HG_Reset(handle, HG_Get_info(handle)->addr, ECHO));
    }
    OK(HG_Destroy(handle));
}

/* A message_t with a blob, which it writes in place and leaves where it arrived. */
static hg_return_t proc_in_place(hg_proc_t proc, void *value) {
    message_t *message = value;
    if (hg_proc_get_op(proc) == HG_FREE) return HG_SUCCESS;
    OK(hg_proc_uint64_t(proc, &message->number)), OK(hg_proc_hg_const_string_t(proc, &message->text));
    OK(hg_proc_hg_bulk_t(proc, &message->bulk)), OK(hg_proc_uint64_t(proc, &message->blob.size));
    void *lent = hg_proc_save_ptr(proc, message->blob.size);
    if (hg_proc_get_op(proc) == HG_ENCODE) memcpy(lent, message->blob.bytes, message->blob.size);
    else message->blob.bytes = lent;
    return hg_proc_restore_ptr(proc, lent, message->blob.size);
}

TEST(a_proc_can_borrow_the_messages_bytes) {
    hg_addr_t server = start(NULL)->address;
    OK(HG_Register(class, ECHO, proc_in_place, proc_in_place, NULL));
    for (uint64_t size = 3; size <= 300000; size *= 10) {
        message_t output, input = {.blob = {size, pattern(size, 4)}};
        hg_handle_t handle = create(server, ECHO);
        OK(forward(handle, &input)), OK(HG_Get_output(handle, &output)), OK(HG_Destroy(handle));
        CHECK(output.blob.size == size && has_pattern(output.blob.bytes, size, 4));
        OK(HG_Free_output(handle, &output)), free(input.blob.bytes);
    }
}

static hg_return_t proc_number_last(hg_proc_t proc, void *value) {
    message_t *message = value;
    void *lent = hg_proc_save_ptr(proc, 8);
    OK(hg_proc_hg_const_string_t(proc, &message->text)), OK(hg_proc_hg_bulk_t(proc, &message->bulk));
    OK(hg_proc_blob_t(proc, &message->blob));
    return hg_proc_restore_ptr(proc, memcpy(lent, &message->number, 8), 8);
}

TEST(borrowed_bytes_can_be_filled_in_after_later_fields) {
    static unsigned char bytes[3900];
    hg_addr_t server = start(NULL)->address;
    OK(HG_Register(class, ECHO, proc_number_last, hg_proc_message_t, NULL));
    CHECK(call(server, ECHO, MESSAGE(.number = 42, .blob = {sizeof bytes, bytes})) == 42);
}

TEST(decoding_may_stop_early_and_start_again) {
    uint64_t first;
    hg_handle_t handle = create(start(NULL)->address, ECHO);
    OK(forward(handle, MESSAGE(.number = 12, .text = "more")));
    OK(HG_Register(class, ECHO, NULL, hg_proc_uint64_t, NULL));
    OK(HG_Get_output(handle, &first)), CHECK(first == 12), OK(HG_Free_output(handle, &first));
    OK(HG_Register(class, ECHO, NULL, hg_proc_message_t, NULL));
    CHECK(number_in_output(handle) == 12), OK(HG_Destroy(handle));
}

static hg_return_t respond_with_nothing(hg_handle_t handle) {
    return OK(HG_Respond(handle, NULL, NULL, NULL)), HG_Destroy(handle);
}

TEST(a_null_proc_or_value_encodes_nothing) {
    hg_addr_t server = start(respond_with_nothing)->address;
    OK(try_call(server, RPC, NULL));
    OK(HG_Register(class, RPC, hg_proc_void, hg_proc_void, NULL));
    OK(try_call(server, RPC, MESSAGE(0)));
}

static hg_return_t failure;
static hg_return_t hg_proc_byte_or_failure(hg_proc_t proc, void *value) {
    return failure ? failure : hg_proc_uint8_t(proc, value);
}
typedef uint8_t byte_or_failure;
MERCURY_GEN_PROC(fallible_t, ((byte_or_failure)(first))((uint8_t)(second)))

TEST(a_procs_error_is_returned_and_the_handle_stays_usable) {
    outcome_t outcome = {0};
    fallible_t output = {0, 0};
    hg_handle_t handle = handle_to_mirror(2, hg_proc_fallible_t, hg_proc_fallible_t);
    failure = HG_NODEV;
    EXPECT(HG_NODEV, HG_Forward(handle, record, &outcome, &(fallible_t){1, 2})), CHECK(HG_Ref_get(handle) == 1);
    failure = HG_SUCCESS;
    OK(forward(handle, &(fallible_t){3, 4}));
    failure = HG_EXIST;
    EXPECT(HG_EXIST, HG_Get_output(handle, &output)), CHECK(!output.second && HG_Ref_get(handle) == 1);
    failure = HG_SUCCESS;
    OK(HG_Get_output(handle, &output)), CHECK(output.second == 4 && !outcome.count);
    OK(HG_Free_output(handle, &output)), OK(HG_Destroy(handle));
}

#ifdef HG_CALORIS
static hg_return_t proc_careless(hg_proc_t proc, void *unused) {
    return CHECK(unused && !hg_proc_save_ptr(proc, UINT64_MAX)), HG_SUCCESS;
}

TEST(bytes_that_do_not_suit_a_proc_give_a_code) {
    unsigned char bytes[256];
    uint64_t value[8];
    hg_handle_t handle = handle_to_mirror(12, proc_mirrored, NULL);
    struct { unsigned char fill; hg_proc_cb_t proc; hg_return_t code; } cases[] = {
        {1, hg_proc_numbers_t, HG_OVERFLOW}, {1, hg_proc_hg_string_t, HG_OVERFLOW},
        {1, hg_proc_hg_bulk_t, HG_OVERFLOW}, {1, proc_careless, HG_OVERFLOW},
        {7, hg_proc_hg_string_t, HG_PROTOCOL_ERROR}, {7, hg_proc_hg_bulk_t, HG_PROTOCOL_ERROR}, {0, NULL, HG_FAULT},
    };
    for (int i = 0; i < 7; i++) {
        OK(HG_Register(class, RPC, proc_mirrored, cases[i].proc, NULL));
        OK(forward(handle, memset(bytes, cases[i].fill, sizeof bytes)));
        EXPECT(cases[i].code, HG_Get_output(handle, value));
    }
    OK(HG_Register(class, RPC, proc_careless, NULL, NULL));
    EXPECT(HG_NOMEM, HG_Forward(handle, NULL, NULL, bytes));
    OK(HG_Destroy(handle));
}
#endif
