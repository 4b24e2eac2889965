/* Progress, triggering and threads. */
#include "harness.h"

#include <ucontext.h>

static hg_return_t never_answer(hg_handle_t handle) {
    static hg_handle_t held[8];
    static int count;
    if (number_in_input(handle) == 0) return held[count++] = handle, HG_SUCCESS;
    while (count) answer(held[--count], 0);
    return answer(handle, 0);
}

static pthread_t run_thread(void *(*body)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, body, argument) == 0);
    return thread;
}

TEST(with_nothing_to_do_both_time_out) {
    unsigned count = 0;
    open_class(HG_TRUE, NULL);
    for (unsigned ms = 0; ms <= 20; ms += 20) {
        EXPECT(HG_TIMEOUT, HG_Progress(context, ms));
        EXPECT(HG_TIMEOUT, HG_Trigger(context, ms, 1, &count)), CHECK(count == 0);
    }
}

TEST(callbacks_run_only_in_trigger_and_at_most_so_many) {
    unsigned count;
    outcome_t outcome = {0};
    hg_addr_t server = start(NULL)->address;
    for (int i = 0; i < 5; i++) {
        hg_handle_t handle = create(server, ECHO);
        OK(HG_Forward(handle, i ? record : NULL, &outcome, MESSAGE(0))), OK(HG_Destroy(handle));
    }
    for (unsigned ran = 0; ran < 5; ran += count) {
        int before = outcome.count;
        while (HG_Progress(context, 1000) != HG_SUCCESS) continue;
        hg_return_t again = HG_Progress(context, 0);
        CHECK(outcome.count == before), count = 0;
        /* Mercury's own completions also make it succeed, once. */
        if (again == HG_SUCCESS) OK(HG_Trigger(context, 0, 2, &count)), CHECK(count == 1 || count == 2);
    }
    CHECK(outcome.count == 4);
    EXPECT(HG_TIMEOUT, HG_Trigger(context, 0, 2, NULL));
}

TEST(a_context_runs_only_its_own_callbacks) {
    outcome_t outcome = {0};
    hg_addr_t server = start(NULL)->address;
    hg_context_t *other = HG_Context_create(class);
    hg_handle_t handle;
    OK(HG_Create(other, server, ECHO, &handle)), OK(HG_Forward(handle, record, &outcome, MESSAGE(0)));
    call(server, ECHO, MESSAGE(0)), CHECK(!outcome.count);
    while (!outcome.count) HG_Progress(other, 10), HG_Trigger(other, 0, 1, NULL);
    OK(outcome.info.ret);
    OK(HG_Destroy(handle)), OK(HG_Context_destroy(other));
}

static void *transfer_nothing_soon(void *outcome) {
    static char byte;
    hg_addr_t self;
    hg_bulk_t bulk = expose(&byte, 1, HG_BULK_READWRITE);
    usleep(50000), OK(HG_Addr_self(class, &self));
    OK(HG_Bulk_transfer(context, record, outcome, HG_BULK_PULL, self, bulk, 0, bulk, 0, 0, HG_OP_ID_IGNORE));
    return HG_Bulk_free(bulk), HG_Addr_free(class, self), NULL;
}

/* The limits are longer than a test may take. */
TEST(a_completion_from_another_thread_wakes_both) {
    outcome_t outcome = {0};
    open_class(HG_TRUE, NULL);
    pthread_t thread = run_thread(transfer_nothing_soon, &outcome);
    OK(HG_Progress(context, 1000000)), OK(HG_Trigger(context, 0, 1, NULL)), pthread_join(thread, NULL);
    thread = run_thread(transfer_nothing_soon, &outcome);
    OK(HG_Trigger(context, 1000000, 1, NULL)), pthread_join(thread, NULL);
    CHECK(outcome.count == 2);
}

static hg_return_t meet(const struct hg_cb_info *info) { return pthread_barrier_wait(info->arg), HG_SUCCESS; }
static void *trigger_one(void *unused) { return OK(HG_Trigger(context, 1000000, 1, NULL)), unused; }

TEST(callbacks_run_at_the_same_time_in_several_threads) {
    pthread_barrier_t barrier;
    pthread_t threads[3];
    hg_addr_t server = start(never_answer)->address;
    hg_handle_t handles[3];
    call(server, ECHO, MESSAGE(0));
    pthread_barrier_init(&barrier, NULL, 3);
    for (int i = 0; i < 3; i++) {
        threads[i] = run_thread(trigger_one, NULL), handles[i] = create(server, RPC);
        OK(HG_Forward(handles[i], meet, &barrier, MESSAGE(0))), OK(HG_Cancel(handles[i]));
    }
    for (int i = 0; i < 3; i++)
        while (pthread_tryjoin_np(threads[i], NULL)) HG_Progress(context, 10);
    for (int i = 0; i < 3; i++) OK(HG_Destroy(handles[i]));
    call(server, RPC, MESSAGE(.number = 1));
}

static void *call_often(void *server) {
    for (uint64_t i = 0; i < 100; i++) {
        outcome_t outcome = {0};
        hg_handle_t handle = create(server, ECHO);
        OK(HG_Forward(handle, record, &outcome, MESSAGE(.number = (uintptr_t)&i + i)));
        while (!__atomic_load_n(&outcome.count, __ATOMIC_ACQUIRE))
            if (HG_Trigger(context, 0, 1, NULL) != HG_SUCCESS) HG_Progress(context, 1);
        OK(outcome.info.ret), CHECK(number_in_output(handle) == (uintptr_t)&i + i), OK(HG_Destroy(handle));
    }
    return NULL;
}

TEST(many_threads_call_and_drive_at_once) {
    pthread_t threads[6];
    hg_addr_t server = start(NULL)->address;
    for (int i = 0; i < 6; i++) threads[i] = run_thread(call_often, server);
    for (int i = 0; i < 6; i++) pthread_join(threads[i], NULL);
}

static hg_addr_t callee;
static void (*pause_here)(void);

static hg_return_t pausing_proc(hg_proc_t proc, void *value) {
    pause_here();
    hg_return_t code = hg_proc_message_t(proc, value);
    return pause_here(), code;
}

static hg_return_t pausing_callback(const struct hg_cb_info *info) { return pause_here(), record(info); }

static void call_with_pauses(void) {
    OK(HG_Register(class, RPC, pausing_proc, pausing_proc, NULL));
    outcome_t outcomes[3] = {{0}};
    hg_handle_t handles[3];
    for (int i = 0; i < 3; i++) {
        handles[i] = create(callee, RPC);
        OK(HG_Forward(handles[i], pausing_callback, &outcomes[i], MESSAGE(.number = i, .text = "text")));
    }
    for (int i = 0; i < 3; i++) {
        while (!outcomes[i].count) HG_Progress(context, 10), HG_Trigger(context, 0, 3, NULL);
        OK(outcomes[i].info.ret), CHECK(number_in_output(handles[i]) == (uint64_t)i), OK(HG_Destroy(handles[i]));
    }
}

static void make_another_call(void) { CHECK(call(callee, ECHO, MESSAGE(.number = 99)) == 99); }

TEST(callbacks_and_procs_can_wait_for_other_calls) {
    callee = start(echo)->address, pause_here = make_another_call;
    call_with_pauses();
}

/* A user-level thread, which goes on in a new thread of the system after each pause. */
static ucontext_t user_thread, scheduler;
static int has_ended;

static void yield(void) { swapcontext(&user_thread, &scheduler); }
static void user_thread_body(void) { call_with_pauses(), has_ended = 1; }
static void *resume(void *unused) { return swapcontext(&scheduler, &user_thread), unused; }

TEST(callbacks_and_procs_can_go_on_in_another_thread) {
    static char stack[1 << 20];
    static int resumed;
    callee = start(echo)->address, pause_here = yield;
    getcontext(&user_thread);
    user_thread.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack}, user_thread.uc_link = &scheduler;
    makecontext(&user_thread, user_thread_body, 0);
    for (; !has_ended; resumed++) pthread_join(run_thread(resume, NULL), NULL);
    CHECK(resumed > 20);
}
