//! Results as a table for people, or as one JSON object a line.

use std::io::Write;

use anyhow::Result;
use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use serde_json::{Map, Value, json};

use crate::measure::Samples;

/// One result.
pub struct Row {
    workload: &'static str,
    size: usize,
    fields: Map<String, Value>,
}

impl Row {
    pub fn new(workload: &'static str, size: usize) -> Self {
        Self { workload, size, fields: Map::new() }
    }

    pub fn figure(self, unit: &str, value: f64) -> Self {
        self.with(unit, (value * 1e3).round() / 1e3)
    }

    pub fn times(self, samples: &Samples) -> Self {
        self.figure("p50_us", samples.p50_us()).figure("p99_us", samples.p99_us())
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.fields.insert(key.into(), value.into());
        self
    }
}

/// Prints each row as it comes, above a progress bar if there is a terminal.
pub struct Report {
    transport: String,
    as_json: bool,
    progress: ProgressBar,
}

impl Report {
    pub fn new(transport: &str, as_json: bool, rows: usize) -> Self {
        let style =
            ProgressStyle::with_template("{bar:40} {pos}/{len}").expect("the template is valid");
        let progress = ProgressBar::new(rows as u64).with_style(style);
        Self { transport: transport.into(), as_json, progress }
    }

    /// A line for people. It goes to stderr if stdout is for programs.
    pub fn say(&self, line: &str) -> Result<()> {
        match self.as_json {
            true => Ok(self.progress.suspend(|| writeln!(std::io::stderr(), "{line}"))?),
            false => self.print(line),
        }
    }

    pub fn heading(&self, line: &str) -> Result<()> {
        if self.as_json { Ok(()) } else { self.say(line) }
    }

    /// Counts a row, and prints it only for programs. The caller makes its own table for people.
    pub fn add_quietly(&self, row: Row) -> Result<()> {
        if self.as_json {
            return self.add(row);
        }
        self.progress.inc(1);
        Ok(())
    }

    pub fn add(&self, Row { workload, size, fields }: Row) -> Result<()> {
        self.progress.inc(1);
        if self.as_json {
            let mut row = json!({ "system": "caloris", "transport": self.transport, "workload": workload, "size": size });
            fields.into_iter().for_each(|(key, value)| row[key] = value);
            return self.print(&row.to_string());
        }
        let cells: Vec<_> =
            fields.iter().map(|(key, value)| format!("{:<20}  ", cell(key, value))).collect();
        let size = if size == 0 { String::new() } else { size_text(size) };
        self.print(format!("{workload:<16}{size:>8}   {}", cells.concat()).trim_end())
    }

    fn print(&self, line: &str) -> Result<()> {
        Ok(self.progress.suspend(|| writeln!(std::io::stdout(), "{line}"))?)
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        self.progress.finish_and_clear();
    }
}

fn cell(key: &str, value: &Value) -> String {
    match (key, value.as_f64(), value.as_str()) {
        ("values_per_s", Some(rate), _) => format!("{} values/s", HumanCount(rate as u64)),
        ("calls_per_s", Some(rate), _) => format!("{} calls/s", HumanCount(rate as u64)),
        ("gb_per_s", Some(rate), _) => format!("{rate:.2} GB/s"),
        (_, Some(time), _) if key.ends_with("_us") => {
            format!("{} {time:.2} µs", key.trim_end_matches("_us"))
        }
        (_, _, Some(text)) => text.into(),
        _ => format!("{key} {value}"),
    }
}

pub fn size_text(size: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let (shift, unit) = units
        .into_iter()
        .find(|(shift, _)| size > 0 && size.trailing_zeros() >= *shift)
        .unwrap_or((0, "B"));
    format!("{} {unit}", size >> shift)
}
