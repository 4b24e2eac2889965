#include "harness.h"

static void count(void *counter) { ++*(int *)counter; }

/* Holds a request with the number 0, and answers it when the next one comes. */
static hg_return_t hold(hg_handle_t handle) {
    static hg_handle_t held;
    uint64_t number = number_in_input(handle);
    if (number == 0) return held = handle, HG_SUCCESS;
    if (held) {
        outcome_t outcome = {0};
        OK(HG_Respond(held, record, &outcome, MESSAGE(0))), OK(wait_for(&outcome));
        CHECK(outcome.info.type == HG_CB_RESPOND && outcome.info.info.respond.handle == held);
        OK(HG_Destroy(held)), held = NULL;
    }
    return answer(handle, number);
}

TEST(a_blank_handle_is_reset_for_each_call) {
    int freed = 0;
    hg_addr_t address;
    server_t *server = start(hold);
    OK(HG_Addr_lookup2(class, server->text, &address));
    hg_handle_t handle = create(HG_ADDR_NULL, 0);
    const struct hg_info *info = HG_Get_info(handle);
    CHECK(info->hg_class == class && info->context == context && !info->addr && !info->id && !HG_Get_data(handle));
    EXPECT(HG_INVALID_ARG, HG_Forward(handle, NULL, NULL, NULL));
    OK(HG_Set_data(handle, &freed, count));
    OK(HG_Reset(handle, address, ECHO)), OK(HG_Addr_free(class, address));
    OK(HG_Reset(handle, info->addr, RPC));
    CHECK(HG_Get_info(handle) == info && info->id == RPC && HG_Get_data(handle) == &freed);
#ifdef HG_CALORIS
    OK(HG_Reset(handle, HG_ADDR_NULL, 0)), CHECK(info->addr && info->id == RPC);
#endif
    OK(forward(handle, MESSAGE(.number = 8)));
    CHECK(number_in_output(handle) == 8 && !freed);
    OK(HG_Destroy(handle)), CHECK(freed == 1);
}

static hg_return_t forward_again(const struct hg_cb_info *info) {
    hg_handle_t handle = info->info.forward.handle;
    CHECK(info->type == HG_CB_FORWARD && HG_Ref_get(handle) == 2);
    OK(HG_Reset(handle, HG_Get_info(handle)->addr, ECHO));
    OK(HG_Forward(handle, record, info->arg, MESSAGE(.number = 2)));
    return HG_SUCCESS;
}

TEST(a_handle_is_busy_until_its_callback) {
    outcome_t outcome = {0};
    hg_handle_t handle = create(start(NULL)->address, ECHO);
    OK(HG_Forward(handle, forward_again, &outcome, MESSAGE(.number = 1)));
    EXPECT(HG_BUSY, HG_Forward(handle, forward_again, &outcome, MESSAGE(.number = 1)));
    EXPECT(HG_BUSY, HG_Reset(handle, HG_ADDR_NULL, RPC));
    OK(wait_for(&outcome));
    CHECK(number_in_output(handle) == 2);
    OK(HG_Destroy(handle));
}

static hg_return_t check_references(hg_handle_t handle) {
    outcome_t outcome = {0};
    int32_t base = HG_Ref_get(handle);
    message_t input = input_of(handle);
    CHECK(HG_Ref_get(handle) == base + 1 && HG_Get_info(handle)->id == RPC);
    OK(HG_Respond(handle, record, &outcome, &input)), CHECK(!outcome.count);
    int32_t responding = HG_Ref_get(handle);
    OK(wait_for(&outcome)), CHECK(HG_Ref_get(handle) == responding - 1);
    OK(HG_Free_input(handle, &input)), CHECK(HG_Ref_get(handle) == responding - 2);
    OK(HG_Destroy(handle));
    return HG_OTHER_ERROR; /* That is ignored. */
}

TEST(operations_and_decoded_values_hold_references) {
    int freed = 0;
    outcome_t outcome = {0};
    message_t first, second;
    hg_handle_t handle = create(start(check_references)->address, RPC);
    OK(HG_Set_data(handle, &freed, count)), CHECK(HG_Ref_get(handle) == 1);
    OK(HG_Ref_incr(handle)), CHECK(HG_Ref_get(handle) == 2), OK(HG_Destroy(handle));
    OK(HG_Forward(handle, record, &outcome, MESSAGE(.text = "twice"))), CHECK(HG_Ref_get(handle) == 2);
    OK(wait_for(&outcome)), CHECK(HG_Ref_get(handle) == 1);
    OK(HG_Get_output(handle, &first)), OK(HG_Get_output(handle, &second)), CHECK(HG_Ref_get(handle) == 3);
    CHECK(!strcmp(first.text, "twice") && !strcmp(second.text, "twice"));
    OK(HG_Destroy(handle)), OK(HG_Free_output(handle, &first)), CHECK(!freed);
    OK(HG_Free_output(handle, &second)), CHECK(freed == 1);
}

TEST(destroying_a_handle_in_flight_does_not_cancel_it) {
    int freed = 0;
    outcome_t outcome = {0};
    hg_handle_t handle = create(start(NULL)->address, ECHO);
    OK(HG_Set_data(handle, &freed, count));
    OK(HG_Forward(handle, record, &outcome, MESSAGE(0))), OK(HG_Destroy(handle)), CHECK(!freed);
    OK(wait_for(&outcome)), CHECK(freed == 1);
}

TEST(a_cancelled_call_has_one_callback_and_its_late_reply_answers_nothing) {
    outcome_t outcome = {0};
    hg_addr_t server = start(hold)->address;
    hg_handle_t handle = create(server, RPC);
    OK(HG_Cancel(handle));
    OK(HG_Forward(handle, record, &outcome, MESSAGE(.number = 0)));
    call(server, ECHO, MESSAGE(0));
    OK(HG_Cancel(handle)), OK(HG_Cancel(handle)), CHECK(!outcome.count);
    EXPECT(HG_CANCELED, wait_for(&outcome));
    OK(forward(handle, MESSAGE(.number = 5)));
    CHECK(number_in_output(handle) == 5 && outcome.count == 1 && HG_Ref_get(handle) == 1);
    OK(HG_Destroy(handle));
}

TEST(cancelling_races_with_the_reply) {
    hg_handle_t handle = create(start(NULL)->address, ECHO);
    OK(forward(handle, MESSAGE(0)));
    for (uint64_t i = 0; i < 200; i++) {
        outcome_t outcome = {0};
        OK(HG_Forward(handle, record, &outcome, MESSAGE(.number = i)));
        for (uint64_t turn = 0; turn < i % 20; turn++) HG_Progress(context, turn == 15);
        OK(HG_Cancel(handle));
        hg_return_t code = wait_for(&outcome);
        CHECK(code == HG_CANCELED || (code == HG_SUCCESS && number_in_output(handle) == i));
    }
    OK(HG_Destroy(handle));
}

static hg_return_t note_or_tell(hg_handle_t handle) {
    static uint64_t noted;
    uint64_t number = number_in_input(handle);
    if (number == 0) return answer(handle, noted);
    EXPECT(HG_OPNOTSUPPORTED, HG_Respond(handle, NULL, NULL, MESSAGE(0)));
    return noted += number, HG_Destroy(handle);
}

TEST(the_callers_flag_makes_a_call_one_way) {
    server_t *server = start(note_or_tell);
    call(server->address, ECHO, MESSAGE(0));
    OK(HG_Registered_disable_response(class, RPC, HG_TRUE));
    freeze(server);
    OK(try_call(server->address, RPC, MESSAGE(.number = 6)));
    kill(server->pid, SIGCONT);
    OK(HG_Registered_disable_response(class, RPC, HG_FALSE));
    CHECK(call(server->address, RPC, MESSAGE(0)) == 6);
}

TEST(a_class_calls_itself) {
    hg_addr_t self;
    open_class(HG_TRUE, NULL), OK(HG_Addr_self(class, &self));
    CHECK(call(self, ECHO, MESSAGE(.number = 3)) == 3);
    OK(HG_Addr_free(class, self));
}

#ifdef HG_CALORIS
static hg_return_t leave_unanswered(hg_handle_t handle) { return HG_Destroy(handle); }

TEST(a_request_that_is_destroyed_unanswered_fails) {
    hg_addr_t server = start(leave_unanswered)->address;
    logged();
    EXPECT(HG_OTHER_ERROR, try_call(server, RPC, MESSAGE(0)));
    CHECK(strstr(logged(), "without responding"));
}

TEST(a_dead_server_is_unreachable) {
    outcome_t outcome = {0};
    server_t *server = start(hold);
    hg_handle_t handle = create(server->address, RPC);
    OK(HG_Forward(handle, record, &outcome, MESSAGE(.number = 0)));
    call(server->address, ECHO, MESSAGE(0));
    reap(server, SIGKILL);
    EXPECT(HG_HOSTUNREACH, wait_for(&outcome));
    EXPECT(HG_HOSTUNREACH, forward(handle, MESSAGE(0)));
    OK(HG_Destroy(handle));
}

static hg_return_t respond_and_cancel(hg_handle_t handle) {
    outcome_t outcome = {0};
    blob_t blob = {1 << 20, pattern(1 << 20, 2)};
    OK(HG_Respond(handle, record, &outcome, MESSAGE(.blob = blob))), free(blob.bytes);
    EXPECT(HG_BUSY, HG_Respond(handle, NULL, NULL, MESSAGE(0)));
    OK(HG_Cancel(handle));
    EXPECT(HG_CANCELED, wait_for(&outcome));
    EXPECT(HG_INVALID_ARG, HG_Respond(handle, NULL, NULL, MESSAGE(0)));
    return HG_Destroy(handle);
}

TEST(the_wait_for_a_long_reply_to_be_pulled_can_be_cancelled) {
    OK(try_call(start(respond_and_cancel)->address, RPC, MESSAGE(0)));
}
#endif
