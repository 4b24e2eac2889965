// A C++11 program that includes each header that services do, in an order of its own.
#include <mercury_proc_string.h>
#include <mercury_macros.h>
#include <mercury_atomic.h>
#include <mercury_bulk.h>
#include <mercury_config.h>
#include <mercury_log.h>
#include <mercury_proc.h>
#include <mercury_proc_bulk.h>
#include <mercury_types.h>
#include <mercury.h>
#include <na_config.h>

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

#if !defined(HG_Addr_lookup) || !defined(NA_HAS_SM) || !defined(NA_HAS_OFI) || HG_VERSION_MINOR < 4
#error "Margo and UnifyFS test for these"
#endif

#define CHECK(condition) ((condition) ? (void)0 : (void)(fprintf(stderr, "%s\n", #condition), _exit(1)))
#define GREETING greeting
MERCURY_GEN_PROC(greeting_t, ((hg_const_string_t)(name))((uint32_t)(times)))

static bool is_done;
static hg_return_t finish(const hg_cb_info *info) { return is_done = true, info->ret; }

static hg_return_t greet(hg_handle_t handle) {
    BOOST_PP_CAT(GREETING, _t) input;
    CHECK(HG_Get_input(handle, &input) == HG_SUCCESS);
    std::string text = input.name + std::string(input.times, '!');
    hg_const_string_t output = text.c_str();
    CHECK(HG_Respond(handle, finish, nullptr, &output) == HG_SUCCESS);
    return HG_Free_input(handle, &input), HG_Destroy(handle);
}

int main(int argc, char **argv) {
    int ends[2];
    char text[128] = {};
    CHECK(argc == 2 && pipe(ends) == 0);
    const bool is_server = fork() == 0;
    alarm(60);
    hg_init_info options = HG_INIT_INFO_INITIALIZER;
    struct hg_class *hg = HG_Init_opt(argv[1], is_server, &options);
    struct hg_context *context = HG_Context_create(hg);
    hg_id_t id = MERCURY_REGISTER(hg, "greet", greeting_t, hg_const_string_t, greet);
    struct hg_addr *address = HG_ADDR_NULL;
    struct hg_handle *handle = HG_HANDLE_NULL;
    if (is_server) {
        hg_size_t size = sizeof text;
        CHECK(!HG_Addr_self(hg, &address) && !HG_Addr_to_string(hg, text, &size, address));
        CHECK(write(ends[1], text, sizeof text) == sizeof text);
    } else {
        greeting_t input = {"hello", 3};
        CHECK(read(ends[0], text, sizeof text) == sizeof text && !HG_Addr_lookup2(hg, text, &address));
        CHECK(!HG_Create(context, address, id, &handle) && !HG_Forward(handle, finish, nullptr, &input));
    }
    while (!is_done) HG_Progress(context, 100), HG_Trigger(context, 0, 1, nullptr);
    if (!is_server) {
        int status;
        hg_const_string_t output;
        CHECK(!HG_Get_output(handle, &output) && std::string(output) == "hello!!!");
        CHECK(!HG_Free_output(handle, &output) && wait(&status) > 0 && status == 0);
    }
    CHECK(!HG_Destroy(handle) && !HG_Addr_free(hg, address) && !HG_Context_destroy(context) && !HG_Finalize(hg));
}
