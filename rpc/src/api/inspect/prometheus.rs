//! Statistics in Prometheus's text format.

use super::{BufferPoolStatistics, Percentiles, RpcStatistics, Statistics, ThreadPoolStatistics};

fn quoted(label: &str) -> String {
    format!("\"{}\"", label.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

#[derive(Default)]
struct Text(String);

impl Text {
    /// One metric, with a sample for each set of labels.
    fn family(&mut self, name: &str, samples: impl IntoIterator<Item = (String, f64)>) {
        let kind = match name.rsplit('_').next() {
            Some("total") => "counter",
            Some("seconds") => "summary",
            _ => "gauge",
        };
        self.0 += &format!("# TYPE caloris_{name} {kind}\n");
        for (labels, value) in samples {
            let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
            self.0 += &format!("caloris_{name}{labels} {value}\n");
        }
    }
}

impl Statistics {
    /// The same figures, for a `/metrics` page or a textfile collector.
    pub fn to_prometheus(&self) -> String {
        let mut text = Text::default();
        let of_rpc = |rpc: &RpcStatistics| {
            format!("rpc={},provider=\"{}\"", quoted(&rpc.name), rpc.provider)
        };
        let mut per_rpc = |name, figure: fn(&RpcStatistics) -> u64| {
            text.family(name, self.rpcs.iter().map(|rpc| (of_rpc(rpc), figure(rpc) as f64)));
        };
        per_rpc("requests_total", |rpc| rpc.count);
        per_rpc("request_errors_total", |rpc| rpc.errors);
        per_rpc("request_bytes_total", |rpc| rpc.bytes_in);
        per_rpc("reply_bytes_total", |rpc| rpc.bytes_out);
        let mut times = |name, figure: fn(&RpcStatistics) -> Percentiles| {
            let samples = self.rpcs.iter().flat_map(|rpc| {
                let Percentiles { p50_us, p99_us, max_us } = figure(rpc);
                [(0.5, p50_us), (0.99, p99_us), (1.0, max_us)]
                    .map(|(at, time)| (format!("{},quantile=\"{at}\"", of_rpc(rpc)), time / 1e6))
            });
            text.family(name, samples);
        };
        times("request_queue_seconds", |rpc| rpc.queue_time);
        times("request_run_seconds", |rpc| rpc.run_time);
        let mut per_pool = |name, figure: fn(&ThreadPoolStatistics) -> u64| {
            text.family(
                name,
                self.thread_pools
                    .iter()
                    .map(|pool| (format!("pool={}", quoted(&pool.name)), figure(pool) as f64)),
            );
        };
        per_pool("thread_pool_threads", |pool| pool.threads as u64);
        per_pool("thread_pool_busy_threads", |pool| pool.busy as u64);
        per_pool("thread_pool_queued_jobs", |pool| pool.queued as u64);
        per_pool("thread_pool_jobs_total", |pool| pool.done);
        per_pool("thread_pool_refused_jobs_total", |pool| pool.refused);
        let mut per_size = |name, figure: fn(&BufferPoolStatistics) -> usize| {
            let samples = self.buffer_pools.iter().enumerate().flat_map(|(pool, sizes)| {
                sizes.iter().map(move |it| {
                    (format!("pool=\"{pool}\",size=\"{}\"", it.size), figure(it) as f64)
                })
            });
            text.family(name, samples);
        };
        per_size("buffer_pool_buffers", |class| class.count);
        per_size("buffer_pool_free_buffers", |class| class.free);
        per_size("buffer_pool_waiters", |class| class.waiting);
        for (name, figure) in [
            ("cache_hits_total", self.cache.hits),
            ("cache_misses_total", self.cache.misses),
            ("cache_evictions_total", self.cache.evictions),
            ("cache_entries", self.cache.entries as u64),
            ("cache_bytes", self.cache.bytes as u64),
            ("pinned_bytes", self.cache.pinned_bytes as u64),
            ("device_registrations_total", self.cache.device_registrations),
            ("transfer_read_bytes_total", self.traffic.read_bytes),
            ("transfer_received_bytes_total", self.traffic.received_bytes),
            ("transfer_sent_bytes_total", self.traffic.sent_bytes),
            ("connections", self.usage.connections as u64),
            ("operations", self.usage.operations as u64),
            ("open_requests", self.usage.requests as u64),
            ("exposures", self.usage.exposures as u64),
            ("credit_bytes", self.usage.credit_bytes as u64),
            ("queued_bytes", self.usage.queued_bytes as u64),
            ("buffered_bytes", self.usage.buffered_bytes as u64),
        ] {
            text.family(name, [(String::new(), figure as f64)]);
        }
        text.0
    }
}
