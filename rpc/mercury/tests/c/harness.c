#include "harness.h"

#include <mercury_log.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { SECONDS_FOR_A_TEST = 300 };

const char *transport;
hg_class_t *class;
hg_context_t *context;
int is_stopping;

static struct { const char *file, *name; void (*run)(void); } tests[128];
static server_t servers[4];
static int test_count, server_count;

void add_test(const char *file, const char *name, void (*run)(void)) {
    CHECK(test_count < 128);
    tests[test_count].file = file, tests[test_count].name = name, tests[test_count++].run = run;
}

void fail(const char *file, int line, const char *what, const char *detail) {
    fprintf(stderr, "%s:%d: %s %s\n", file, line, what, detail);
    _exit(1);
}

void expect(hg_return_t wanted, hg_return_t got, const char *file, int line, const char *what) {
    if (got != wanted) fail(file, line, what, HG_Error_to_string(got));
}

hg_return_t hg_proc_blob_t(hg_proc_t proc, void *value) {
    blob_t *blob = value;
    if (hg_proc_get_op(proc) == HG_FREE) return free(blob->bytes), HG_SUCCESS;
    hg_return_t code = hg_proc_uint64_t(proc, &blob->size);
    if (code != HG_SUCCESS) return code;
    if (hg_proc_get_op(proc) == HG_DECODE) blob->bytes = blob->size ? malloc(blob->size) : NULL;
    return blob->size ? hg_proc_memcpy(proc, blob->bytes, blob->size) : HG_SUCCESS;
}

/* ---- Processes ---- */

static pid_t fork_child(void) {
    fflush(NULL);
    pid_t pid = fork();
    CHECK(pid >= 0);
    if (pid == 0) prctl(PR_SET_PDEATHSIG, SIGKILL), alarm(SECONDS_FOR_A_TEST);
    return pid;
}

static hg_return_t note_stop(const struct hg_cb_info *info) { return is_stopping = 1, info->ret; }

static hg_return_t stop(hg_handle_t handle) {
    OK(HG_Respond(handle, note_stop, NULL, MESSAGE(0)));
    return HG_Destroy(handle);
}

void open_class(int listen, const struct hg_init_info *options) {
    CHECK(class = options ? HG_Init_opt(transport, listen, options) : HG_Init(transport, listen));
    CHECK(context = HG_Context_create(class));
    OK(HG_Register(class, ECHO, hg_proc_message_t, hg_proc_message_t, echo));
    OK(HG_Register(class, STOP, hg_proc_message_t, hg_proc_message_t, stop));
    OK(HG_Register(class, RPC, hg_proc_message_t, hg_proc_message_t, NULL));
    for (int i = 0; i < server_count; i++) OK(HG_Addr_lookup2(class, servers[i].text, &servers[i].address));
}

void close_class(void) {
    for (int i = 0; i < server_count; i++) {
        if (servers[i].pid) call(servers[i].address, STOP, MESSAGE(0)), reap(&servers[i], 0);
        OK(HG_Addr_free(class, servers[i].address));
    }
    OK(HG_Context_destroy(context));
    OK(HG_Finalize(class));
    class = NULL, context = NULL, server_count = 0;
}

server_t *spawn(hg_rpc_cb_t handler) {
    int ends[2];
    server_t *server = &servers[server_count++];
    CHECK(!class && pipe(ends) == 0);
    if ((server->pid = fork_child()) == 0) {
        hg_addr_t self;
        server_count = 0;
        open_class(HG_TRUE, NULL);
        OK(HG_Register(class, RPC, hg_proc_message_t, hg_proc_message_t, handler));
        OK(HG_Addr_self(class, &self));
        CHECK(dprintf(ends[1], "%s", text_of(self)) > 0);
        OK(HG_Addr_free(class, self));
        while (!is_stopping) drive();
        close_class();
        exit(0);
    }
    close(ends[1]);
    CHECK(read(ends[0], server->text, sizeof server->text - 1) > 0);
    close(ends[0]);
    return server;
}

server_t *start(hg_rpc_cb_t handler) {
    server_t *server = spawn(handler);
    return open_class(HG_FALSE, NULL), server;
}

void reap(server_t *server, int signal) {
    int status;
    CHECK(!signal || kill(server->pid, signal) == 0);
    CHECK(waitpid(server->pid, &status, 0) == server->pid && status == signal);
    server->pid = 0;
}

void freeze(server_t *server) {
    CHECK(kill(server->pid, SIGSTOP) == 0 && waitpid(server->pid, NULL, WUNTRACED) == server->pid);
}

/* ---- Calls ---- */

void drive(void) {
    if (HG_Trigger(context, 0, 1, NULL) == HG_SUCCESS) return;
    hg_return_t code = HG_Progress(context, 10);
    CHECK(code == HG_SUCCESS || code == HG_TIMEOUT);
}

hg_return_t record(const struct hg_cb_info *info) {
    outcome_t *outcome = info->arg;
    outcome->info = *info;
    __atomic_add_fetch(&outcome->count, 1, __ATOMIC_RELEASE);
    return HG_SUCCESS;
}

hg_return_t wait_for(outcome_t *outcome) {
    while (!__atomic_load_n(&outcome->count, __ATOMIC_ACQUIRE)) drive();
    CHECK(outcome->count == 1);
    return outcome->info.ret;
}

hg_handle_t create(hg_addr_t address, hg_id_t id) {
    hg_handle_t handle;
    OK(HG_Create(context, address, id, &handle));
    return handle;
}

hg_return_t forward(hg_handle_t handle, void *input) {
    outcome_t outcome = {0};
    OK(HG_Forward(handle, record, &outcome, input));
    return wait_for(&outcome);
}

uint64_t number_in_output(hg_handle_t handle) {
    message_t output;
    OK(HG_Get_output(handle, &output));
    uint64_t number = output.number;
    OK(HG_Free_output(handle, &output));
    return number;
}

hg_return_t try_call(hg_addr_t address, hg_id_t id, message_t *input) {
    hg_handle_t handle = create(address, id);
    hg_return_t code = forward(handle, input);
    OK(HG_Destroy(handle));
    return code;
}

uint64_t call(hg_addr_t address, hg_id_t id, message_t *input) {
    hg_handle_t handle = create(address, id);
    OK(forward(handle, input));
    uint64_t number = number_in_output(handle);
    OK(HG_Destroy(handle));
    return number;
}

hg_return_t echo(hg_handle_t handle) {
    message_t input = input_of(handle);
    OK(HG_Respond(handle, NULL, NULL, &input));
    OK(HG_Free_input(handle, &input));
    return HG_Destroy(handle);
}

message_t input_of(hg_handle_t handle) {
    message_t input;
    OK(HG_Get_input(handle, &input));
    return input;
}

uint64_t number_in_input(hg_handle_t handle) {
    message_t input = input_of(handle);
    uint64_t number = input.number;
    OK(HG_Free_input(handle, &input));
    return number;
}

hg_return_t answer(hg_handle_t handle, uint64_t number) {
    OK(HG_Respond(handle, NULL, NULL, MESSAGE(.number = number)));
    return HG_Destroy(handle);
}

const char *text_of(hg_addr_t address) {
    static char text[128];
    OK(HG_Addr_to_string(class, text, &(hg_size_t){sizeof text}, address));
    return text;
}

/* ---- Memory ---- */

static unsigned char byte_at(size_t index, uint64_t seed) { return (index + seed) % 251 + 1; }

unsigned char *pattern(size_t size, uint64_t seed) {
    unsigned char *bytes = malloc(size);
    for (size_t i = 0; i < size; i++) bytes[i] = byte_at(i, seed);
    return bytes;
}

int has_pattern(const void *bytes, size_t size, uint64_t seed) {
    for (size_t i = 0; i < size; i++)
        if (((const unsigned char *)bytes)[i] != byte_at(i, seed)) return 0;
    return 1;
}

hg_bulk_t expose(void *bytes, hg_size_t size, uint8_t flags) {
    hg_bulk_t bulk;
    OK(HG_Bulk_create(class, 1, &bytes, &size, flags, &bulk));
    return bulk;
}

hg_return_t transfer(hg_bulk_op_t op, hg_addr_t owner, hg_bulk_t origin, hg_bulk_t local, hg_size_t size) {
    outcome_t outcome = {0};
    OK(HG_Bulk_transfer(context, record, &outcome, op, owner, origin, 0, local, 0, size, HG_OP_ID_IGNORE));
    return wait_for(&outcome);
}

const char *logged(void) {
    static char text[1 << 16];
    static FILE *stream;
    if (!stream) {
        CHECK(stream = fmemopen(text, sizeof text - 1, "w"));
        hg_log_set_stream_error(stream), hg_log_set_stream_warning(stream), hg_log_set_stream_debug(stream);
    }
    return text;
}

/* valgrind then translates the usual code once, and not again in each forked process. */
static void warm_up(void) {
    blob_t blob = {100000, pattern(100000, 0)};
    hg_addr_t self;
    open_class(HG_TRUE, NULL), OK(HG_Addr_self(class, &self));
    call(self, ECHO, MESSAGE(0)), call(self, ECHO, MESSAGE(.blob = blob)), free(blob.bytes);
    OK(HG_Addr_free(class, self)), close_class();
}

/* tests ADDRESS [WORD] runs the tests that have WORD in their name or their file's. */
int main(int argc, char **argv) {
    int ran = 0, failed = 0;
    CHECK(argc >= 2);
    transport = argv[1];
    unsetenv("HG_LOG_LEVEL"), unsetenv("CALORIS_MERCURY_CONFIG"); /* Some tests read the log. */
    if (getenv("WARM_UP")) warm_up();
    for (int i = 0; i < test_count; i++) {
        if (argc > 2 && !strstr(tests[i].name, argv[2]) && !strstr(tests[i].file, argv[2])) continue;
        int status;
        pid_t pid = fork_child();
        if (pid == 0) {
            tests[i].run();
            if (class) close_class();
            exit(0);
        }
        CHECK(waitpid(pid, &status, 0) == pid);
        printf("%s %s\n", status ? "FAILED" : "ok    ", tests[i].name);
        ran++, failed += status != 0;
    }
    printf("%d of %d passed\n", ran - failed, ran);
    return failed || !ran;
}
