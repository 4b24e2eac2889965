/* Tests of Mercury's API between real processes. They build on Mercury itself too, which shows that they
 * test the truth; what holds only here is under HG_CALORIS. */
#ifndef HARNESS_H
#define HARNESS_H

#define _GNU_SOURCE
#include <mercury.h>
#include <mercury_bulk.h>
#include <mercury_macros.h>
#include <mercury_proc.h>
#include <mercury_proc_bulk.h>
#include <mercury_proc_string.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Each runs in a process of its own. Afterwards its servers have to end well, and its class to close. */
#define TEST(name) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_test(__FILE__, #name, name); } \
    static void name(void)
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition, ""))
#define EXPECT(code, call) expect(code, call, __FILE__, __LINE__, #call)
#define OK(call) EXPECT(HG_SUCCESS, call)
#define MESSAGE(...) (&(message_t){__VA_ARGS__})

void add_test(const char *file, const char *name, void (*run)(void));
void fail(const char *file, int line, const char *what, const char *detail);
void expect(hg_return_t wanted, hg_return_t got, const char *file, int line, const char *what);

/* Every server has the first two, and the test's handler under the third. */
enum { ECHO = 1, STOP, RPC };

typedef struct { uint64_t size; unsigned char *bytes; } blob_t;
hg_return_t hg_proc_blob_t(hg_proc_t proc, void *blob);
MERCURY_GEN_PROC(message_t, ((uint64_t)(number))((hg_const_string_t)(text))((hg_bulk_t)(bulk))((blob_t)(blob)))

typedef struct { pid_t pid; char text[256]; hg_addr_t address; } server_t;
/* What the callback `record` has seen. */
typedef struct { int count; struct hg_cb_info info; } outcome_t;

extern const char *transport;
extern hg_class_t *class;
extern hg_context_t *context;
/* Set it to end a server. */
extern int is_stopping;

/* Forks a server, which has to happen before this process has a class. */
server_t *spawn(hg_rpc_cb_t handler);
/* Gives this process its class, and looks the servers up. `options` may be NULL. */
void open_class(int listen, const struct hg_init_info *options);
void close_class(void);
/* Both, for one server and a client that does not listen. */
server_t *start(hg_rpc_cb_t handler);
/* Waits for a server that ends by itself, or by `signal` unless that is 0. */
void reap(server_t *server, int signal);
void freeze(server_t *server);

void drive(void);
hg_return_t record(const struct hg_cb_info *info);
hg_return_t wait_for(outcome_t *outcome);
hg_handle_t create(hg_addr_t address, hg_id_t id);
hg_return_t forward(hg_handle_t handle, void *input);
uint64_t number_in_output(hg_handle_t handle);
/* A whole call: how it ends, or the number in its reply. */
hg_return_t try_call(hg_addr_t address, hg_id_t id, message_t *input);
uint64_t call(hg_addr_t address, hg_id_t id, message_t *input);

hg_return_t echo(hg_handle_t handle);
message_t input_of(hg_handle_t handle);
uint64_t number_in_input(hg_handle_t handle);
/* Responds with a number, and destroys the handle. */
hg_return_t answer(hg_handle_t handle, uint64_t number);
const char *text_of(hg_addr_t address);

unsigned char *pattern(size_t size, uint64_t seed);
int has_pattern(const void *bytes, size_t size, uint64_t seed);
hg_bulk_t expose(void *bytes, hg_size_t size, uint8_t flags);
/* From the start of both handles. */
hg_return_t transfer(hg_bulk_op_t op, hg_addr_t owner, hg_bulk_t origin, hg_bulk_t local, hg_size_t size);

/* Everything that has been logged since the first call. */
const char *logged(void);

#endif
