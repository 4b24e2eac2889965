/* A stand-in for libfabric that demands what adapters which are not at hand demand, and aborts
 * the test at any breach. Its endpoints all live in one process. It delivers out of order, has
 * tiny queues, and wakes a sleeper only if fi_trywait ran before and fi_cq_read since the last time.
 * On request it fails any kind of call. It counts calls, and the hops of the longest chain of traffic. */
#define _GNU_SOURCE
#include <pthread.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/uio.h>
#include <unistd.h>

#define DEMAND(holds) ((holds) ? (void)0 : (fprintf(stderr, "strict provider: %s: %s\n", __func__, #holds), abort()))
#define NEW(type) ((type *)calloc(1, sizeof(type)))
enum { QUEUE = 4, INJECT = 32, PEERS = 64, SCRIBBLE = 0xa5, LOCAL = FI_MR_LOCAL | FI_MR_ALLOCATED, BASIC = LOCAL | FI_MR_ENDPOINT };

static const struct provider { const char *name; uint64_t caps; int mr_mode; size_t max_message; bool is_manual, is_thread_safe; } providers[] = {
    {"strict", FI_RMA | FI_READ | FI_REMOTE_READ, BASIC | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY, 40000, true},
    {"strict_offsets", FI_RMA | FI_READ | FI_REMOTE_READ, BASIC, 1 << 20, true},
    {"strict_shards", FI_RMA | FI_READ | FI_REMOTE_READ, LOCAL | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY, 40000, true},
    {"strict_threads", FI_RMA | FI_READ | FI_REMOTE_READ, LOCAL, 1 << 20, true, true},
    {"strict_messages", 0, BASIC, 900, true},
    {"strict_automatic", 0, 0, 900, false},
    {"cxi", FI_RMA | FI_READ | FI_REMOTE_READ | FI_MULTI_RECV, BASIC | FI_MR_PROV_KEY, 1 << 30, true},
};

/* What is particular to Slingshot. */
struct auth_key { uint32_t service; uint16_t vni; };
enum { SET_OPTIMIZED_MRS = -(0xccc << 16) + 5, SET_PROV_KEY_CACHE = SET_OPTIMIZED_MRS + 2, STEP_VNI = 1 };
static bool is_cxi(const struct provider *provider) { return !strcmp(provider->name, "cxi"); }

struct region { struct fid_mr mr; struct region *next; char *start; size_t len; uint64_t access, key; struct node *bound_to; bool is_enabled; };
struct operation { enum { SEND, READ } kind; char *bytes; size_t len; uint64_t peer, address, key; void *context; bool is_multi; int hops; };
struct packet { struct packet *next; size_t len; int hops; char bytes[]; };

/* A fabric with its one domain. Their fids' contexts, and those of regions, point to it. */
struct domain {
    struct fid_fabric fabric; struct fid_domain domain;
    const struct provider *provider;
    struct region *regions;
    struct node *newest;
    int open_objects, vni;
    bool has_optimized_regions, has_key_cache;
    atomic_bool is_in_call;
};

/* An endpoint with its own queue and vector; opening the vector makes it. Their fids' contexts point to it. */
struct node {
    struct fid_av av; struct fid_cq cq; struct fid_ep ep;
    struct domain *domain;
    struct node *next;
    struct packet *arrived;
    struct operation posted[QUEUE], receives[QUEUE];
    int posted_count, receive_count, bell, hops;
    size_t least_room;
    uint64_t name, peers[PEERS];
    void *failed;
    bool is_enabled, is_armed, has_rung;
};

static pthread_mutex_t world = PTHREAD_MUTEX_INITIALIZER;
static struct node *nodes;
static uint64_t serial;

static __thread struct { char call[32]; int spared, count, failed; } fault;
static __thread struct { const char *call; int count; } tally[32];

static int *tally_of(const char *call) {
    int i = 0;
    while (tally[i].call && strcmp(tally[i].call, call)) i++;
    if (!tally[i].call) tally[i].call = strdup(call);
    return &tally[i].count;
}

/* The calls of that kind on this thread so far. "reads" are those that were carried out. "hops" is
 * the most one-way trips that have followed each other, where whatever an endpoint posts follows all that it has been told. A read is two. */
int strict_count(const char *call) { return *tally_of(call); }

static void note_hops(struct node *node, int hops) {
    if (hops > node->hops) node->hops = hops;
    if (hops > *tally_of("hops")) *tally_of("hops") = hops;
}

/* After `spared` more calls of that kind on this thread, `count` of them fail. Returns how many
 * failed since the last time. A "completion" is that of any operation. */
int strict_fail(const char *call, int spared, int count) {
    int failed = fault.failed;
    snprintf(fault.call, sizeof fault.call, "%s", call);
    fault.spared = spared, fault.count = count, fault.failed = 0;
    return failed;
}

static bool fails(const char *call) {
    ++*tally_of(call);
    return !strcmp(call, fault.call) && fault.spared-- <= 0 && fault.failed < fault.count && ++fault.failed;
}

/* FI_THREAD_DOMAIN: the caller serialises its calls on all objects of a domain. */
static struct domain *enter_domain(struct domain *domain) {
    DEMAND(domain->provider->is_thread_safe || !atomic_exchange(&domain->is_in_call, true));
    pthread_mutex_lock(&world);
    return domain;
}

static ssize_t leave_domain(struct domain *domain, ssize_t result) {
    pthread_mutex_unlock(&world);
    domain->is_in_call = false;
    return result;
}

static struct node *enter(void *object) {
    struct node *node = ((struct fid *)object)->context;
    return enter_domain(node->domain), node;
}

static ssize_t leave(struct node *node, ssize_t result) { return leave_domain(node->domain, result); }

static bool serves(struct region *region, struct node *node) {
    return region->is_enabled && (!region->bound_to || region->bound_to == node);
}

static struct node *find(uint64_t name) {
    struct node *node = nodes;
    while (node && !(node->name == name && node->is_enabled)) node = node->next;
    return node;
}

static void check_local(struct node *node, const void *bytes, size_t len, void *descriptor, uint64_t access) {
    struct region *region = node->domain->regions;
    while (region && region != descriptor) region = region->next;
    DEMAND(region && serves(region, node) && (region->access & access));
    DEMAND((const char *)bytes >= region->start && (const char *)bytes + len <= region->start + region->len);
}

static void *take_context(struct node *node, void *context) {
    DEMAND(context);
    for (int i = 0; i < node->posted_count; i++) DEMAND(node->posted[i].context != context);
    for (int i = 0; i < node->receive_count; i++) DEMAND(node->receives[i].context != context);
    return memset(context, SCRIBBLE, sizeof(struct fi_context2));
}

static void *return_context(void *context) {
    for (size_t i = 0; i < sizeof(struct fi_context2); i++) DEMAND(((unsigned char *)context)[i] == SCRIBBLE);
    return context;
}

static void deliver(uint64_t to, const void *bytes, size_t len, int hops) {
    struct node *peer = find(to);
    if (!peer) return;
    struct packet *packet = calloc(1, sizeof *packet + len), **last = &peer->arrived;
    memcpy(packet->bytes, bytes, packet->len = len), packet->hops = hops + 1;
    while (*last) last = &(*last)->next;
    *last = packet;
    if (peer->is_armed) peer->is_armed = false, peer->has_rung = true, eventfd_write(peer->bell, 1);
}

static ssize_t admit(struct node *node, fi_addr_t to, size_t len) {
    DEMAND(node->is_enabled && to < PEERS && node->peers[to] && len <= node->domain->provider->max_message);
    struct node *peer = find(node->peers[to]);
    if (peer && peer->domain->vni != node->domain->vni) return -FI_EHOSTUNREACH;
    return node->posted_count < QUEUE && peer ? 0 : -FI_EAGAIN;
}

static ssize_t post(struct node *node, fi_addr_t to, void *descriptor, uint64_t access, struct operation operation) {
    check_local(node, operation.bytes, operation.len, descriptor, access);
    ssize_t refusal = admit(node, to, operation.len);
    if (refusal) return leave(node, refusal);
    operation.peer = node->peers[to], operation.hops = node->hops, take_context(node, operation.context);
    node->posted[node->posted_count++] = operation;
    return leave(node, 0);
}

static ssize_t send_(struct fid_ep *ep, const void *bytes, size_t len, void *descriptor, fi_addr_t to, void *context) {
    if (fails("fi_send")) return -FI_EIO;
    return post(enter(ep), to, descriptor, FI_SEND, (struct operation){SEND, (char *)bytes, len, .context = context});
}

static ssize_t read_(struct fid_ep *ep, void *bytes, size_t len, void *descriptor, fi_addr_t from, uint64_t address, uint64_t key, void *context) {
    if (fails("fi_read")) return -FI_EIO;
    struct node *node = enter(ep);
    DEMAND(node->domain->provider->caps & FI_RMA);
    return post(node, from, descriptor, FI_READ, (struct operation){READ, bytes, len, 0, address, key, context});
}

static ssize_t inject(struct fid_ep *ep, const void *bytes, size_t len, fi_addr_t to) {
    if (fails("fi_inject")) return -FI_EIO;
    struct node *node = enter(ep);
    DEMAND(len <= INJECT);
    ssize_t refusal = admit(node, to, len);
    if (!refusal) deliver(node->peers[to], bytes, len, node->hops);
    return leave(node, refusal);
}

static ssize_t post_receive(struct fid_ep *ep, void *descriptor, fi_addr_t from, struct operation receive) {
    if (fails("fi_recv")) return -FI_EIO;
    struct node *node = enter(ep);
    DEMAND(node->is_enabled && from == FI_ADDR_UNSPEC && node->receive_count < QUEUE);
    DEMAND(!receive.is_multi || (node->least_room && receive.len >= node->least_room));
    check_local(node, receive.bytes, receive.len, descriptor, FI_RECV), take_context(node, receive.context);
    node->receives[node->receive_count++] = receive;
    return leave(node, 0);
}

static ssize_t recv_(struct fid_ep *ep, void *bytes, size_t len, void *descriptor, fi_addr_t from, void *context) {
    return post_receive(ep, descriptor, from, (struct operation){.bytes = bytes, .len = len, .context = context});
}

static ssize_t recvmsg_(struct fid_ep *ep, const struct fi_msg *message, uint64_t flags) {
    DEMAND(flags == FI_MULTI_RECV && message->iov_count == 1);
    struct operation receive = {.bytes = message->msg_iov->iov_base, .len = message->msg_iov->iov_len, .context = message->context, .is_multi = true};
    return post_receive(ep, *message->desc, message->addr, receive);
}

static int setopt(fid_t ep, int level, int name, const void *value, size_t len) {
    struct node *node = enter(ep);
    DEMAND((node->domain->provider->caps & FI_MULTI_RECV) && !node->is_enabled);
    DEMAND(level == FI_OPT_ENDPOINT && name == FI_OPT_MIN_MULTI_RECV && len == sizeof node->least_room);
    return memcpy(&node->least_room, value, len), leave(node, 0);
}

/* A bad key breaks the whole connection on real providers, so using one is a breach. */
static bool copy_remote(struct operation *read) {
    struct node *owner = find(read->peer);
    if (!owner || !owner->domain->regions) return false;
    struct region *region = owner->domain->regions;
    while (region && !(serves(region, owner) && region->key == read->key)) region = region->next;
    DEMAND(region && (region->access & FI_REMOTE_READ));
    uint64_t offset = read->address - (owner->domain->provider->mr_mode & FI_MR_VIRT_ADDR ? (uint64_t)region->start : 0);
    DEMAND(offset <= region->len && read->len <= region->len - offset);
    /* An adapter raises no SIGBUS. */
    struct iovec from = {region->start + offset, read->len}, to = {read->bytes, read->len};
    if (is_cxi(owner->domain->provider)) return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == (ssize_t)read->len;
    return memcpy(read->bytes, region->start + offset, read->len);
}

static ssize_t cq_read(struct fid_cq *cq, void *entries, size_t room) {
    if (fails("fi_cq_read")) return -FI_EIO;
    struct node *node = enter(cq);
    struct fi_cq_data_entry *entry = entries;
    size_t count = 0;
    if (node->has_rung) node->has_rung = false, eventfd_read(node->bell, &(eventfd_t){0});
    while (count < room && node->posted_count && !node->failed) {
        struct operation *chosen = &node->posted[rand() % node->posted_count], operation = *chosen;
        *chosen = node->posted[--node->posted_count];
        bool is_lost = fails("completion");
        if (operation.kind == SEND && !is_lost) deliver(operation.peer, operation.bytes, operation.len, operation.hops);
        if (operation.kind == READ) note_hops(node, operation.hops + 2), ++*tally_of("reads");
        if (is_lost || (operation.kind == READ && !copy_remote(&operation))) node->failed = operation.context;
        else entry[count++] = (struct fi_cq_data_entry){return_context(operation.context)};
    }
    for (struct packet *packet; count < room && node->receive_count && (packet = node->arrived); free(packet)) {
        struct operation *receive = &node->receives[node->receive_count - 1];
        struct fi_cq_data_entry done = {return_context(receive->context), FI_RECV, packet->len, receive->is_multi ? receive->bytes : NULL};
        DEMAND(packet->len <= receive->len);
        memcpy(receive->bytes, packet->bytes, packet->len), note_hops(node, packet->hops);
        receive->bytes += packet->len, receive->len -= packet->len;
        if (receive->is_multi && receive->len < node->least_room) done.flags |= FI_MULTI_RECV;
        if (!receive->is_multi || (done.flags & FI_MULTI_RECV)) node->receive_count--;
        if (!node->failed && fails("completion")) node->failed = done.op_context;
        else entry[count++] = done;
        node->arrived = packet->next;
    }
    return leave(node, count ? (ssize_t)count : node->failed ? -FI_EAVAIL : -FI_EAGAIN);
}

static ssize_t cq_readerr(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags) {
    struct node *node = enter(cq);
    DEMAND(node->failed && !entry->err_data && !entry->err_data_size);
    entry->op_context = return_context(node->failed), entry->err = FI_ECANCELED, node->failed = NULL;
    return leave(node, 1);
}

static int trywait(struct fid_fabric *fabric, struct fid **queues, int count) {
    if (fails("fi_trywait")) return -FI_EIO;
    struct node *node = enter(queues[0]);
    DEMAND(fabric == &node->domain->fabric && count == 1 && queues[0] == &node->cq.fid && node->receive_count);
    node->is_armed = !node->posted_count && !node->arrived && !node->failed && !node->has_rung;
    return leave(node, node->is_armed ? 0 : -FI_EAGAIN);
}

static int insert(struct fid_av *av, const void *name, size_t count, fi_addr_t *index, uint64_t flags, void *context) {
    if (fails("fi_av_insert")) return -FI_EIO;
    struct node *node = enter(av);
    for (*index = 0; node->peers[*index]; ++*index) DEMAND(*index + 1 < PEERS);
    memcpy(&node->peers[*index], name, sizeof node->name);
    return leave(node, 1);
}

static int remove_(struct fid_av *av, fi_addr_t *index, size_t count, uint64_t flags) {
    struct node *node = enter(av);
    for (int i = 0; i < node->posted_count; i++) DEMAND(node->posted[i].peer != node->peers[*index]);
    node->peers[*index] = 0;
    return leave(node, 0);
}

static int getname(fid_t ep, void *name, size_t *len) {
    if (fails("fi_getname")) return -FI_EIO;
    struct node *node = enter(ep);
    memcpy(name, &node->name, *len = sizeof node->name);
    return leave(node, 0);
}

static int close_(struct fid *fid) {
    struct node *node = enter(fid);
    if (fid == &node->ep.fid) {
        for (struct region *region = node->domain->regions; region; region = region->next) DEMAND(region->bound_to != node);
        node->is_enabled = false;
    }
    DEMAND(!node->is_enabled);
    if (fid == &node->cq.fid) close(node->bell);
    node->domain->open_objects--;
    return leave(node, 0);
}

static int bind_(struct fid *fid, struct fid *to, uint64_t flags) {
    if (fails("fi_bind")) return -FI_EIO;
    struct node *node = enter(fid);
    DEMAND(to->context == node);
    return leave(node, 0);
}

static int control(struct fid *fid, int command, void *argument) {
    if (fails("fi_control")) return -FI_EIO;
    struct node *node = enter(fid);
    DEMAND(fid == (command == FI_GETWAIT ? &node->cq.fid : &node->ep.fid) && (command == FI_GETWAIT || command == FI_ENABLE));
    if (command == FI_GETWAIT) *(int *)argument = node->bell;
    else node->is_enabled = true;
    return leave(node, 0);
}

static int close_region(struct fid *fid) {
    struct domain *domain = enter_domain(fid->context);
    struct region **link = &domain->regions;
    while (*link != (struct region *)fid) link = &(*link)->next;
    *link = (*link)->next, free(fid);
    return leave_domain(domain, 0);
}

static int bind_region(struct fid *fid, struct fid *to, uint64_t flags) {
    if (fails("fi_bind")) return -FI_EIO;
    struct node *node = enter(to);
    DEMAND(to == &node->ep.fid && fid->context == node->domain && (node->domain->provider->mr_mode & FI_MR_ENDPOINT));
    ((struct region *)fid)->bound_to = node;
    return leave(node, 0);
}

static int enable_region(struct fid *fid, int command, void *argument) {
    if (fails("fi_control")) return -FI_EIO;
    struct domain *domain = enter_domain(fid->context);
    struct region *region = (struct region *)fid;
    DEMAND(command == FI_ENABLE && region->bound_to);
    region->is_enabled = true, region->mr.key = region->key;
    return leave_domain(domain, 0);
}

static int register_(struct fid *fid, const void *start, size_t len, uint64_t access, uint64_t offset, uint64_t key, uint64_t flags, struct fid_mr **out, void *context) {
    static struct fi_ops ops = {sizeof ops, close_region, bind_region, enable_region};
    if (fails("fi_mr_reg")) return -FI_EIO;
    if (fails("entries")) return -FI_ENOSPC;
    struct domain *domain = enter_domain(fid->context);
    /* With either, a key still works after its region is closed. */
    DEMAND(!domain->has_optimized_regions && !domain->has_key_cache);
    struct region *region = NEW(struct region);
    DEMAND(len && !(access & (FI_WRITE | FI_REMOTE_WRITE)));
    if (domain->provider->mr_mode & FI_MR_PROV_KEY) key = ++serial << 20;
    for (struct region *other = domain->regions; other; other = other->next) DEMAND(other->key != key);
    *region = (struct region){{{FI_CLASS_MR, domain, &ops}, region, FI_KEY_NOTAVAIL}, domain->regions, (char *)start, len, access, key};
    if (!(domain->provider->mr_mode & FI_MR_ENDPOINT)) region->is_enabled = true, region->mr.key = key;
    domain->regions = region, *out = &region->mr;
    return leave_domain(domain, 0);
}

static struct node *opened(struct fid_domain *parent) {
    struct domain *domain = enter_domain(parent->fid.context);
    domain->open_objects++;
    return leave_domain(domain, 0), domain->newest;
}

static int open_av(struct fid_domain *parent, struct fi_av_attr *attr, struct fid_av **out, void *context) {
    static struct fi_ops ops = {sizeof ops, close_, bind_, control};
    static struct fi_ops_av av = {.insert = insert, .remove = remove_};
    static struct fi_ops_cq cq = {.read = cq_read, .readerr = cq_readerr};
    static struct fi_ops_ep ep = {.setopt = setopt};
    static struct fi_ops_cm cm = {.getname = getname};
    static struct fi_ops_msg msg = {.recv = recv_, .recvmsg = recvmsg_, .send = send_, .inject = inject};
    static struct fi_ops_rma rma = {.read = read_};
    if (fails("open")) return -FI_EIO;
    struct domain *domain = enter_domain(parent->fid.context);
    struct node *node = NEW(struct node);
    struct fid fid = {FI_CLASS_UNSPEC, node, &ops};
    *node = (struct node){{fid, &av}, {fid, &cq}, {fid, &ep, &cm, &msg, &rma}, domain, nodes, .name = ++serial};
    nodes = domain->newest = node;
    leave_domain(domain, 0);
    return *out = &opened(parent)->av, 0;
}

static int open_cq(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **out, void *context) {
    DEMAND(attr->format == FI_CQ_FORMAT_DATA);
    if (fails("open")) return -FI_EIO;
    struct node *node = opened(domain);
    node->bell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    return *out = &node->cq, 0;
}

static int open_ep(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out, void *context) {
    return fails("open") ? -FI_EIO : (*out = &opened(domain)->ep, 0);
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **out, void *context) {
    struct domain *domain = fabric->fid.context;
    struct auth_key *key = (struct auth_key *)info->domain_attr->auth_key;
    if (fails("open")) return -FI_EIO;
    DEMAND(!key || (is_cxi(domain->provider) && info->domain_attr->auth_key_size == sizeof *key && key->service && key->vni));
    if (is_cxi(domain->provider)) {
        if (!key && fails("vni")) return -FI_ENOSYS;
        domain->vni = key ? key->vni : STEP_VNI, domain->has_optimized_regions = domain->has_key_cache = true;
    }
    return *out = &domain->domain, 0;
}

static int control_domain(struct fid *fid, int command, void *argument) {
    struct domain *domain = enter_domain(fid->context);
    DEMAND(is_cxi(domain->provider) && !domain->open_objects && (command == SET_OPTIMIZED_MRS || command == SET_PROV_KEY_CACHE));
    *(command == SET_OPTIMIZED_MRS ? &domain->has_optimized_regions : &domain->has_key_cache) = *(bool *)argument;
    return leave_domain(domain, 0);
}

static int close_domain(struct fid *fid) {
    struct domain *domain = enter_domain(fid->context);
    DEMAND(!domain->open_objects && !domain->regions);
    return leave_domain(domain, 0);
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context) {
    static struct fi_ops ops = {sizeof ops, close_domain, NULL, control_domain};
    static struct fi_ops_fabric fabric_ops = {.domain = open_domain, .trywait = trywait};
    static struct fi_ops_domain domain_ops = {.av_open = open_av, .cq_open = open_cq, .endpoint = open_ep};
    static struct fi_ops_mr mr = {.reg = register_};
    if (fails("open")) return -FI_EIO;
    struct domain *domain = NEW(struct domain);
    struct fid fid = {FI_CLASS_UNSPEC, domain, &ops};
    *domain = (struct domain){{fid, &fabric_ops}, {fid, &domain_ops, &mr}, providers};
    while (strcmp(domain->provider->name, attr->prov_name)) domain->provider++;
    return *out = &domain->fabric, 0;
}

struct fi_info *fi_dupinfo(const struct fi_info *original) {
    struct fi_info *info = NEW(struct fi_info);
    DEMAND(!original);
    info->tx_attr = NEW(struct fi_tx_attr), info->rx_attr = NEW(struct fi_rx_attr), info->ep_attr = NEW(struct fi_ep_attr);
    info->domain_attr = NEW(struct fi_domain_attr), info->fabric_attr = NEW(struct fi_fabric_attr);
    return info;
}

void fi_freeinfo(struct fi_info *info) {
    if (!info) return;
    fi_freeinfo(info->next);
    void *parts[] = {info->fabric_attr->prov_name, info->domain_attr->name, info->domain_attr->auth_key, info->fabric_attr, info->domain_attr, info->ep_attr, info->rx_attr, info->tx_attr, info};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) free(parts[i]);
}

static bool accepts(const struct provider *provider, const struct fi_info *hints) {
    const struct fi_domain_attr *domain = hints->domain_attr;
    return !strcmp(provider->name, hints->fabric_attr->prov_name) && !(hints->caps & ~(provider->caps | FI_MSG | FI_SEND | FI_RECV))
        && (hints->mode & FI_CONTEXT2) && !(provider->mr_mode & ~domain->mr_mode) && (provider->is_thread_safe || domain->threading != FI_THREAD_SAFE)
        && domain->data_progress != (provider->is_manual ? FI_PROGRESS_AUTO : FI_PROGRESS_MANUAL) && hints->tx_attr->inject_size <= INJECT;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints, struct fi_info **out) {
    *out = NULL;
    for (const struct provider *provider = providers; provider < providers + sizeof providers / sizeof *providers; provider++) {
        if (hints && !accepts(provider, hints)) continue;
        for (int adapter = is_cxi(provider); adapter >= 0; adapter--) {
            char name[32];
            snprintf(name, sizeof name, "%s%d", provider->name, adapter);
            if (hints && hints->domain_attr->name && strcmp(name, hints->domain_attr->name)) continue;
            struct fi_info *info = fi_dupinfo(NULL);
            info->next = *out, *out = info, info->mode = FI_CONTEXT2, info->domain_attr->name = strdup(name);
            info->tx_attr->inject_size = INJECT, info->rx_attr->size = QUEUE, info->ep_attr->max_msg_size = provider->max_message;
            info->domain_attr->mr_mode = provider->mr_mode, info->fabric_attr->prov_name = strdup(provider->name);
        }
    }
    return *out ? 0 : -FI_ENODATA;
}

uint32_t fi_version(void) { return FI_VERSION(1, 17); }
const char *fi_strerror(int code) { return strerror(code); }
