//! Writing caloris's `tracing` events where Mercury's log would go.
//!
//! The shared library has a copy of `tracing` to itself, so its subscriber is no one else's.

use std::io::{self, Write};
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::fmt::{MakeWriter, layer};
use tracing_subscriber::prelude::*;

/// Margo sets a level as it starts, so the user's has to count for more.
static FROM_ENVIRONMENT: LazyLock<Option<LevelFilter>> =
    LazyLock::new(|| parse(&std::env::var("HG_LOG_LEVEL").ok()?));
static FROM_PROGRAM: Mutex<LevelFilter> = Mutex::new(LevelFilter::WARN);

pub static ERRORS: Stream = Stream(AtomicPtr::new(null_mut()));
pub static WARNINGS: Stream = Stream(AtomicPtr::new(null_mut()));
pub static DETAILS: Stream = Stream(AtomicPtr::new(null_mut()));

/// Null is stderr.
#[derive(Debug)]
pub struct Stream(AtomicPtr<libc::FILE>);

struct ByLevel;

/// It may be called again.
pub fn start() {
    let is_wanted = dynamic_filter_fn(|event, _| {
        *event.level() <= FROM_ENVIRONMENT.unwrap_or_else(|| *FROM_PROGRAM.lock())
    });
    // The hint keeps the events of each call, which are finer, from costing anything.
    let is_wanted = is_wanted.with_max_level_hint(Level::DEBUG);
    let lines = layer().without_time().with_writer(ByLevel);
    let _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(is_wanted).with(lines),
    );
}

pub fn set_level(name: &str) {
    parse(name).inspect(|level| *FROM_PROGRAM.lock() = *level);
}

fn parse(name: &str) -> Option<LevelFilter> {
    match name.trim().to_ascii_lowercase().as_str() {
        "none" => Some(LevelFilter::OFF),
        "error" => Some(LevelFilter::ERROR),
        "warning" | "warn" => Some(LevelFilter::WARN),
        "min_debug" | "debug" => Some(LevelFilter::DEBUG),
        _ => None,
    }
}

impl Stream {
    /// # Safety
    /// `file` must be null, or stay open until another takes its place.
    pub unsafe fn set(&self, file: *mut libc::FILE) {
        self.0.store(file, Release);
    }
}

impl Write for &Stream {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let file = self.0.load(Acquire);
        if file.is_null() {
            return io::stderr().write(line);
        }
        // SAFETY: `set` was promised an open file.
        unsafe {
            libc::fwrite(line.as_ptr().cast(), 1, line.len(), file);
            libc::fflush(file);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl MakeWriter<'_> for ByLevel {
    type Writer = &'static Stream;

    fn make_writer(&self) -> Self::Writer {
        &ERRORS
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Self::Writer {
        match *event.level() {
            Level::ERROR => &ERRORS,
            Level::WARN => &WARNINGS,
            _ => &DETAILS,
        }
    }
}
