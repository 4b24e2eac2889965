/* Starting and ending, the registry, and the log. */
#include "harness.h"

TEST(constants_have_mercurys_values_and_names) {
    unsigned major, minor, patch;
    OK(HG_Version_get(&major, &minor, &patch));
    CHECK(major == HG_VERSION_MAJOR && minor == HG_VERSION_MINOR && patch == HG_VERSION_PATCH && major == 2);
    CHECK(HG_INVALID_PARAM == 11 && HG_SIZE_ERROR == 14 && HG_TIMEOUT == 20 && HG_RETURN_MAX == 27);
    CHECK(HG_NOMEM_ERROR == 5 && HG_NO_MATCH == 2 && HG_CB_BULK == 3 && HG_FREE == 2 && HG_BULK_PULL == 1);
#define NAMED(code) CHECK(!strcmp(HG_Error_to_string(code), #code))
    NAMED(HG_SUCCESS), NAMED(HG_NOENTRY), NAMED(HG_HOSTUNREACH), NAMED(HG_CANCELED), NAMED(HG_OTHER_ERROR);
    struct hg_init_info options = HG_INIT_INFO_INITIALIZER;
    CHECK(options.na_init_info.max_contexts == 1 && !options.na_class && !options.release_input_early);
}

TEST(a_class_tells_how_it_was_made) {
    for (int listen = 0; listen < 2; listen++) {
        open_class(listen, NULL);
        CHECK(HG_Class_is_listening(class) == listen && HG_Context_get_class(context) == class);
        CHECK(HG_Class_get_input_eager_size(class) > 1024 && HG_Class_get_output_eager_size(class) > 1024);
        close_class();
    }
    CHECK(!HG_Init("pigeon://loft", HG_TRUE) && !HG_Init(NULL, HG_FALSE));
}

static void count(void *counter) { ++*(int *)counter; }

TEST(an_id_keeps_its_data_and_flag_until_it_is_deregistered) {
    const hg_id_t id = 0xfedcba9876543210;
    int freed = 0, freed_at_the_end = 0;
    uint8_t flag;
    open_class(HG_FALSE, NULL);
    OK(HG_Registered(class, id, &flag)), CHECK(!flag);
    OK(HG_Register(class, id, NULL, NULL, NULL));
    OK(HG_Registered_disabled_response(class, id, &flag)), CHECK(!flag && !HG_Registered_data(class, id));
    OK(HG_Register_data(class, id, &freed, count));
    OK(HG_Registered_disable_response(class, id, HG_TRUE));
    OK(HG_Register(class, id, hg_proc_uint64_t, hg_proc_uint64_t, echo));
    OK(HG_Registered_disabled_response(class, id, &flag)), CHECK(flag && HG_Registered_data(class, id) == &freed);
    OK(HG_Registered(class, id, &flag)), CHECK(flag && !freed);
    OK(HG_Deregister(class, id)), CHECK(freed == 1);
    OK(HG_Register_data(class, ECHO, &freed_at_the_end, count));
    close_class();
    CHECK(freed == 1 && freed_at_the_end == 1);
}

TEST(an_unknown_id_is_no_entry_here_and_from_a_server) {
    hg_handle_t handle;
    uint8_t flag;
    server_t *server = start(NULL);
    EXPECT(HG_NOENTRY, HG_Create(context, server->address, 77, &handle));
    EXPECT(HG_NOENTRY, HG_Deregister(class, 77));
    EXPECT(HG_NOENTRY, HG_Register_data(class, 77, NULL, NULL));
    EXPECT(HG_NOENTRY, HG_Registered_disable_response(class, 77, HG_TRUE));
    EXPECT(HG_NOENTRY, HG_Registered_disabled_response(class, 77, &flag));
    CHECK(!HG_Registered_data(class, 77));
    /* Each differs from one that the server has in only one part. */
    hg_id_t ids[] = {77, ECHO | 1 << 16, ECHO | 1ull << 32, ECHO | 1ull << 63};
    for (int i = 0; i < 4; i++) {
        OK(HG_Register(class, ids[i], hg_proc_message_t, hg_proc_message_t, NULL));
        EXPECT(HG_NOENTRY, try_call(server->address, ids[i], MESSAGE(0)));
    }
    EXPECT(HG_INVALID_ARG, try_call(server->address, RPC, MESSAGE(0)));
}

TEST(a_name_gives_its_hash) {
    open_class(HG_FALSE, NULL);
    CHECK(HG_Register_name(class, "ab", NULL, NULL, NULL) == (5381 * 33 + 'a') * 33 + 'b');
    CHECK(MERCURY_REGISTER(class, "count_ones_in_this_file", message_t, void, NULL) >> 32 == 0);
}

static hg_return_t answer_seven(hg_handle_t handle) { return answer(handle, 7); }

static hg_return_t change_echo(hg_handle_t handle) {
    hg_rpc_cb_t handler = number_in_input(handle) == 1 ? echo : answer_seven;
    if (number_in_input(handle) == 0) OK(HG_Deregister(class, ECHO));
    else OK(HG_Register(class, ECHO, hg_proc_message_t, hg_proc_message_t, handler));
    return answer(handle, 0);
}

TEST(ids_come_and_go_while_a_server_runs) {
    hg_addr_t server = start(change_echo)->address;
    call(server, RPC, MESSAGE(.number = 0));
    EXPECT(HG_NOENTRY, try_call(server, ECHO, MESSAGE(0)));
    call(server, RPC, MESSAGE(.number = 1));
    CHECK(call(server, ECHO, MESSAGE(.number = 4)) == 4);
    call(server, RPC, MESSAGE(.number = 2));
    CHECK(call(server, ECHO, MESSAGE(.number = 4)) == 7);
}

static hg_return_t end_server(const struct hg_cb_info *info) {
    OK(info->ret);
    is_stopping = 1;
    return HG_SUCCESS;
}

static hg_return_t reply_and_end(hg_handle_t handle) {
    blob_t blob = {number_in_input(handle), pattern(number_in_input(handle), 1)};
    OK(HG_Respond(handle, end_server, NULL, MESSAGE(.blob = blob)));
    return free(blob.bytes), HG_Destroy(handle);
}

TEST(a_reply_arrives_although_its_server_ends_in_the_callback) {
    server_t *servers[] = {spawn(reply_and_end), spawn(reply_and_end)};
    open_class(HG_FALSE, NULL);
    for (int i = 0; i < 2; i++) {
        message_t output;
        uint64_t size = i ? 4 << 20 : 100;
        hg_handle_t handle = create(servers[i]->address, RPC);
        OK(forward(handle, MESSAGE(.number = size)));
        OK(HG_Get_output(handle, &output));
        CHECK(output.blob.size == size && has_pattern(output.blob.bytes, size, 1));
        OK(HG_Free_output(handle, &output)), OK(HG_Destroy(handle));
        reap(servers[i], 0);
    }
}

TEST(destroying_a_context_runs_the_callbacks_that_are_due) {
    outcome_t outcome = {0};
    server_t *server = start(NULL);
    hg_context_t *other = HG_Context_create(class);
    hg_handle_t handle;
    OK(HG_Create(other, server->address, ECHO, &handle));
    OK(HG_Forward(handle, record, &outcome, MESSAGE(0))), OK(HG_Destroy(handle));
    OK(HG_Context_destroy(other));
    CHECK(outcome.count == 1), OK(outcome.info.ret);
}

/* They stay reachable, so that valgrind minds only the library's own leaks. */
hg_handle_t leaked_handle;
hg_addr_t leaked_address;
hg_bulk_t leaked_bulk;

TEST(leaks_do_not_stop_a_class_from_ending) {
    static char memory[8];
    open_class(HG_TRUE, NULL);
    OK(HG_Addr_self(class, &leaked_address));
    leaked_handle = create(leaked_address, ECHO), leaked_bulk = expose(memory, 8, HG_BULK_READWRITE);
    hg_return_t codes[] = {HG_Context_destroy(context), HG_Finalize(class)};
    for (int i = 0; i < 2; i++) CHECK(codes[i] == HG_SUCCESS || codes[i] == HG_BUSY);
    class = NULL;
}

#ifdef HG_CALORIS
TEST(a_class_that_never_sleeps_can_call_one_that_does) {
    server_t *server = spawn(NULL);
    struct hg_init_info options = HG_INIT_INFO_INITIALIZER;
    options.na_init_info.progress_mode = NA_NO_BLOCK;
    open_class(HG_FALSE, &options);
    CHECK(call(server->address, ECHO, MESSAGE(.number = 5)) == 5);
}

TEST(a_handle_keeps_its_procs_after_its_id_has_gone) {
    hg_handle_t handle = create(start(NULL)->address, ECHO);
    OK(forward(handle, MESSAGE(.number = 3)));
    OK(HG_Deregister(class, ECHO));
    CHECK(number_in_output(handle) == 3);
    EXPECT(HG_NOENTRY, HG_Reset(handle, HG_ADDR_NULL, ECHO));
    OK(HG_Destroy(handle));
}

TEST(a_request_that_waits_while_its_id_goes_is_no_entry) {
    outcome_t outcome = {0};
    hg_addr_t self;
    open_class(HG_TRUE, NULL), OK(HG_Addr_self(class, &self));
    hg_handle_t handle = create(self, ECHO);
    OK(HG_Forward(handle, record, &outcome, MESSAGE(0)));
    OK(HG_Progress(context, 60000)), OK(HG_Deregister(class, ECHO));
    EXPECT(HG_NOENTRY, wait_for(&outcome));
    OK(HG_Destroy(handle)), OK(HG_Addr_free(class, self));
}

TEST(what_is_not_supported_is_refused_with_a_message) {
    hg_bulk_t bulk;
    struct hg_init_info options = HG_INIT_INFO_INITIALIZER;
    options.na_init_info.request_mem_device = true;
    logged();
    CHECK(!HG_Init_opt(transport, HG_FALSE, &options) && strstr(logged(), "request_mem_device"));
    CHECK(!HG_Init("ucx+all", HG_FALSE) && strstr(logged(), "\"ucx+all\" is not a transport"));
    open_class(HG_FALSE, NULL);
    struct hg_bulk_attr on_gpu = {HG_MEM_TYPE_CUDA, 0};
    EXPECT(HG_OPNOTSUPPORTED, HG_Bulk_create_attr(class, 1, NULL, &(hg_size_t){8}, 3, &on_gpu, &bulk));
    CHECK(strstr(logged(), "copy it to the host"));
}

TEST(the_log_has_the_cause_unless_its_level_is_none) {
    server_t *server = start(NULL);
    logged(), HG_Set_log_level("none"), HG_Set_log_subsys("hg");
    EXPECT(HG_INVALID_ARG, try_call(server->address, RPC, MESSAGE(0)));
    CHECK(!*logged());
    HG_Set_log_level("error");
    EXPECT(HG_INVALID_ARG, try_call(server->address, RPC, MESSAGE(0)));
    CHECK(strstr(logged(), "HG_INVALID_ARG") && strstr(logged(), "without a handler"));
}

TEST(the_environment_sets_the_level_whatever_the_program_says) {
    setenv("HG_LOG_LEVEL", "error", 1), logged(), HG_Set_log_level("none");
    CHECK(!HG_Init("pigeon", HG_FALSE) && strstr(logged(), "pigeon"));
}

TEST(null_arguments_give_a_code) {
    uint8_t flag;
    hg_handle_t handle;
    hg_bulk_t bulk;
    hg_size_t size = 8;
    open_class(HG_FALSE, NULL);
    hg_return_t codes[] = {
        HG_Progress(NULL, 0), HG_Trigger(NULL, 0, 1, NULL), HG_Register(NULL, 5, NULL, NULL, NULL),
        HG_Register(class, 0, NULL, NULL, NULL), HG_Deregister(NULL, 5), HG_Registered(NULL, 5, &flag),
        HG_Registered(class, 5, NULL), HG_Register_data(NULL, 5, NULL, NULL),
        HG_Registered_disable_response(NULL, 5, 1), HG_Registered_disabled_response(class, ECHO, NULL),
        HG_Addr_set_remove(class, NULL), HG_Create(NULL, NULL, 0, &handle), HG_Create(context, NULL, 0, NULL),
        HG_Reset(NULL, NULL, 0), HG_Ref_incr(NULL), HG_Set_data(NULL, NULL, NULL),
        HG_Forward(NULL, NULL, NULL, NULL), HG_Respond(NULL, NULL, NULL, NULL), HG_Cancel(NULL),
        HG_Get_input(NULL, &flag), HG_Free_input(NULL, &flag), HG_Get_output(NULL, &flag),
        HG_Free_output(NULL, &flag), HG_Bulk_create(NULL, 1, NULL, &size, 3, &bulk),
        HG_Bulk_create(class, 1, NULL, NULL, 3, &bulk), HG_Bulk_create(class, 1, NULL, &size, 3, NULL),
        HG_Bulk_create(class, 1, &(void *){NULL}, &size, 3, &bulk),
        HG_Bulk_create(class, 2, NULL, (hg_size_t[]){-1, -1}, 3, &bulk),
        HG_Bulk_create_attr(class, 1, NULL, &size, 3, NULL, &bulk), HG_Bulk_ref_incr(NULL),
        HG_Bulk_access(NULL, 0, 1, 3, 1, NULL, NULL, NULL), HG_Bulk_serialize(&flag, 1, 0, NULL),
        HG_Bulk_deserialize(class, &bulk, NULL, 8), HG_Bulk_deserialize(class, NULL, &flag, 1),
        HG_Bulk_transfer(context, NULL, NULL, HG_BULK_PULL, NULL, NULL, 0, NULL, 0, 0, NULL), HG_Bulk_cancel(NULL),
        hg_proc_uint8_t(NULL, &flag), hg_proc_hg_string_t(NULL, &bulk), hg_proc_hg_bulk_t(NULL, &bulk),
    };
    for (size_t i = 0; i < sizeof codes / sizeof *codes; i++) EXPECT(HG_INVALID_ARG, codes[i]);
    CHECK(!HG_Context_create(NULL) && !HG_Context_get_class(NULL) && !HG_Class_is_listening(NULL));
    CHECK(!HG_Get_info(NULL) && !HG_Get_data(NULL) && HG_Ref_get(NULL) == -1 && !HG_Registered_data(NULL, 1));
    CHECK(!HG_Bulk_get_size(NULL) && !HG_Bulk_get_segment_count(NULL) && !HG_Bulk_get_serialize_size(NULL, 0));
    CHECK(!HG_Register_name(class, NULL, NULL, NULL, NULL) && !hg_proc_save_ptr(NULL, 1));
    CHECK(HG_Error_to_string((hg_return_t)-1) && HG_Error_to_string((hg_return_t)1000));
    OK(HG_Context_destroy(NULL)), OK(HG_Finalize(NULL));
}
#endif
