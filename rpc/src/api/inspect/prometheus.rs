//! Statistics in Prometheus's text format.

use std::fmt::Display;

use super::{BufferPoolSummary, CallStatistics, Histogram, Percentiles, RpcStatistics, Statistics};
use crate::{BufferPoolStatistics, Provider, ThreadPoolStatistics};

/// Things to measure, each with its labels.
type Labelled<'a, T> = [(String, &'a T)];

fn quoted(label: &str) -> String {
    format!("\"{}\"", label.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

fn of_rpc(name: &str, provider: Provider) -> String {
    format!("rpc={},provider=\"{provider}\"", quoted(name))
}

#[derive(Default)]
struct Text(String);

impl Text {
    fn heading(&mut self, name: &str, kind: &str, help: &str) {
        self.0 += &format!("# HELP caloris_{name} {help}\n# TYPE caloris_{name} {kind}\n");
    }

    fn sample(&mut self, name: impl Display, labels: &str, value: impl Display) {
        let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
        self.0 += &format!("caloris_{name}{labels} {value}\n");
    }

    /// A counter or a gauge.
    fn plain<T>(&mut self, name: &str, help: &str, all: &Labelled<T>, value: impl Fn(&T) -> u64) {
        self.heading(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
        all.iter().for_each(|(labels, one)| self.sample(name, labels, value(one)));
    }

    fn totals(&mut self, name: &str, labels: &str, times: &Histogram) {
        self.sample(format_args!("{name}_sum"), labels, times.sum_us / 1e6);
        self.sample(format_args!("{name}_count"), labels, times.count);
    }

    fn summary<T>(
        &mut self,
        name: &str,
        help: &str,
        all: &Labelled<T>,
        times: fn(&T) -> (Percentiles, &Histogram),
    ) {
        self.heading(name, "summary", help);
        for (labels, one) in all {
            let (Percentiles { p50_us, p99_us, max_us }, histogram) = times(one);
            for (part, time) in [(0.5, p50_us), (0.99, p99_us), (1.0, max_us)] {
                self.sample(name, &format!("{labels},quantile=\"{part}\""), time / 1e6);
            }
            self.totals(name, labels, histogram);
        }
    }

    fn histogram<T>(
        &mut self,
        name: &str,
        help: &str,
        all: &Labelled<T>,
        times: fn(&T) -> &Histogram,
    ) {
        self.heading(name, "histogram", help);
        for (labels, one) in all {
            let (times, bucket) = (times(one), format!("{name}_bucket"));
            for (bound, count) in &times.buckets {
                self.sample(&bucket, &format!("{labels},le=\"{}\"", bound / 1e6), count);
            }
            self.sample(&bucket, &format!("{labels},le=\"+Inf\""), times.count);
            self.totals(name, labels, times);
        }
    }

    fn requests(&mut self, all: &Labelled<RpcStatistics>) {
        self.plain("requests_total", "Requests that were answered.", all, |it| it.count);
        self.plain("request_errors_total", "Requests that failed.", all, |it| it.errors);
        self.plain("request_bytes_total", "Bytes of their arguments.", all, |it| it.bytes_in);
        self.plain("reply_bytes_total", "Bytes of their replies.", all, |it| it.bytes_out);
        let help = "Time from a request's arrival to the start of its handler.";
        self.summary("request_queue_seconds", help, all, |it| (it.queue_time, &it.queue_histogram));
        self.histogram("request_queue_duration_seconds", help, all, |it| &it.queue_histogram);
        let help = "Time from the start of a handler to its reply.";
        self.summary("request_run_seconds", help, all, |it| (it.run_time, &it.run_histogram));
        self.histogram("request_run_duration_seconds", help, all, |it| &it.run_histogram);
    }

    fn calls(&mut self, all: &Labelled<CallStatistics>) {
        self.plain("calls_total", "Outgoing calls that have ended.", all, |it| it.count);
        self.plain("call_errors_total", "Outgoing calls that failed.", all, |it| it.errors);
        self.plain("call_sent_bytes_total", "Bytes of their arguments.", all, |it| it.bytes_out);
        self.plain("call_received_bytes_total", "Bytes of their replies.", all, |it| it.bytes_in);
        let help = "Time that an outgoing call took, with all its attempts.";
        self.histogram("call_duration_seconds", help, all, |it| &it.histogram);
    }

    fn thread_pools(&mut self, all: &Labelled<ThreadPoolStatistics>) {
        self.plain("thread_pool_threads", "Threads of a pool.", all, |it| it.threads as u64);
        self.plain("thread_pool_busy_threads", "Threads that run a job.", all, |it| it.busy as u64);
        self.plain("thread_pool_queued_jobs", "Jobs that wait.", all, |it| it.queued as u64);
        self.plain("thread_pool_jobs_total", "Jobs that have ended.", all, |it| it.done);
        self.plain("thread_pool_refused_jobs_total", "Jobs turned away.", all, |it| it.refused);
    }

    fn buffer_pools(&mut self, all: &Labelled<BufferPoolStatistics>) {
        self.plain("buffer_pool_buffers", "Buffers of one size.", all, |it| it.count as u64);
        self.plain("buffer_pool_free_buffers", "Buffers not in use.", all, |it| it.free as u64);
        self.plain("buffer_pool_waiters", "Waits for a buffer.", all, |it| it.waiting as u64);
    }

    fn engine(&mut self, Statistics { cache, traffic, usage, .. }: &Statistics) {
        let mut add =
            |name, value, help| self.plain(name, help, &[(String::new(), &value)], |it| *it);
        add("cache_hits_total", cache.hits, "Registrations found in the cache.");
        add("cache_misses_total", cache.misses, "Registrations not found in the cache.");
        add("cache_evictions_total", cache.evictions, "Registrations dropped to make room.");
        add("cache_entries", cache.entries as u64, "Registrations in the cache.");
        add("cache_bytes", cache.bytes as u64, "Bytes that those cover.");
        add("pinned_bytes", cache.pinned_bytes as u64, "Bytes that are locked in memory.");
        add("device_registrations_total", cache.device_registrations, "Registrations with a card.");
        add("transfer_read_bytes_total", traffic.read_bytes, "Bytes read from peers' memory.");
        add("transfer_received_bytes_total", traffic.received_bytes, "Bytes that peers sent.");
        add("transfer_sent_bytes_total", traffic.sent_bytes, "Bytes sent to peers.");
        add("connections", usage.connections as u64, "Connections, open or being opened.");
        add("operations", usage.operations as u64, "Own calls, transfers and timers.");
        add("open_requests", usage.requests as u64, "Requests that are not finished.");
        add("exposures", usage.exposures as u64, "Pieces of memory that are exposed.");
        add("credit_bytes", usage.credit_bytes as u64, "What calls take of peers' windows.");
        add("queued_bytes", usage.queued_bytes as u64, "What counts against max_queued_bytes.");
        add(
            "buffered_bytes",
            usage.buffered_bytes as u64,
            "What counts against max_buffered_bytes.",
        );
    }
}

impl Statistics {
    /// The same figures, for a `/metrics` page or a textfile collector.
    pub fn to_prometheus(&self) -> String {
        let mut text = Text::default();
        text.requests(&Vec::from_iter(
            self.rpcs.iter().map(|it| (of_rpc(&it.name, it.provider), it)),
        ));
        text.calls(&Vec::from_iter(
            self.calls.iter().map(|it| (of_rpc(&it.name, it.provider), it)),
        ));
        let pools = self.thread_pools.iter().map(|it| (format!("pool={}", quoted(&it.name)), it));
        text.thread_pools(&Vec::from_iter(pools));
        let sizes = self.buffer_pools.iter().flat_map(|BufferPoolSummary { id, sizes }| {
            sizes.iter().map(move |it| (format!("pool=\"{id}\",size=\"{}\"", it.size), it))
        });
        text.buffer_pools(&Vec::from_iter(sizes));
        text.engine(self);
        text.0
    }
}
