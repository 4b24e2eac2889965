//! Drawing saved results: one chart for each workload and unit.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use plotters::prelude::*;
use serde_json::{Map, Value};

use crate::report::size_text;

/// The first of these that a row has is what its figures are drawn against.
const AXES: [&str; 5] = ["peers", "calls", "threads", "shards", "size"];
const UNITS: [&str; 6] =
    ["p50_us", "p99_us", "per_call_us", "calls_per_s", "gb_per_s", "bytes_per_peer"];
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(90, 90, 90),
];
const FONT: (&str, u32) = ("sans-serif", 16);

#[derive(clap::Args)]
pub struct Options {
    /// Files with one JSON object a line. Of rows that repeat, the median is drawn
    #[arg(required = true)]
    results: Vec<PathBuf>,
    /// The folder for the charts, each named WORKLOAD-UNIT.svg
    #[arg(long, value_name = "FOLDER", default_value = ".")]
    out: PathBuf,
}

/// The figures by who made them and where they lie on the axis.
#[derive(Default)]
struct Chart {
    axis: &'static str,
    series: BTreeMap<String, BTreeMap<u64, Vec<f64>>>,
}

pub fn run(options: &Options) -> Result<()> {
    let mut charts = BTreeMap::<(String, &str), Chart>::new();
    for path in &options.results {
        let text = std::fs::read_to_string(path).with_context(|| path.display().to_string())?;
        for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
            let added = serde_json::from_str(line).ok().and_then(|row| add(&mut charts, &row));
            added
                .with_context(|| format!("line {number} of {} is not a result", path.display()))?;
        }
    }
    std::fs::create_dir_all(&options.out)?;
    for ((workload, unit), chart) in &charts {
        let path = options.out.join(format!("{workload}-{unit}.svg"));
        chart.draw(&path, &format!("{workload}, {unit}"))?;
        println!("{}", path.display());
    }
    Ok(())
}

fn add(charts: &mut BTreeMap<(String, &str), Chart>, row: &Map<String, Value>) -> Option<()> {
    let text = |key| row.get(key).and_then(Value::as_str);
    let workload = text("workload")?.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    let (axis, at) =
        AXES.into_iter().find_map(|axis| Some((axis, row.get(axis)?.as_u64()?.max(1))))?;
    let transport = text("transport").and_then(|address| address.split("://").next());
    let name = [text("system"), transport, text("waiting"), text("type")]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(" ");
    for (unit, figure) in
        UNITS.into_iter().filter_map(|unit| Some((unit, row.get(unit)?.as_f64()?)))
    {
        let chart = charts.entry((workload.clone(), unit)).or_default();
        chart.axis = axis;
        chart.series.entry(name.clone()).or_default().entry(at).or_default().push(figure);
    }
    Some(())
}

fn median(figures: &[f64]) -> f64 {
    let mut sorted = figures.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[sorted.len() / 2] + sorted[(sorted.len() - 1) / 2]) / 2.0
}

fn short(figure: f64) -> String {
    match figure {
        1e6.. => format!("{:.2}M", figure / 1e6),
        1e3.. => format!("{:.0}k", figure / 1e3),
        10.0.. => format!("{figure:.0}"),
        _ => format!("{figure:.2}"),
    }
}

impl Chart {
    fn points(&self) -> impl Iterator<Item = (u64, f64)> {
        self.series.values().flatten().map(|(at, figures)| (*at, median(figures)))
    }

    fn draw(&self, path: &Path, title: &str) -> Result<()> {
        let has_lines = self.series.values().any(|points| points.len() > 1);
        let height = if has_lines { 360 } else { 60 + 30 * self.series.len() as u32 };
        let page = SVGBackend::new(path, (640, height)).into_drawing_area();
        page.fill(&WHITE)?;
        let area = page.titled(title, ("sans-serif", 20))?.margin(8, 8, 8, 24);
        if has_lines { self.draw_lines(&area) } else { self.draw_bars(&area) }?;
        Ok(page.present()?)
    }

    fn draw_bars(&self, area: &DrawingArea<SVGBackend<'_>, plotters::coord::Shift>) -> Result<()> {
        let longest = self.points().map(|(_, figure)| figure).fold(f64::MIN_POSITIVE, f64::max);
        for (row, (name, (_, figure))) in self.series.keys().zip(self.points()).enumerate() {
            let (top, end) = (30 * row as i32, 172 + (figure / longest * 380.0) as i32);
            area.draw(&Text::new(name.as_str(), (0, top + 4), FONT))?;
            area.draw(&Rectangle::new(
                [(170, top), (end, top + 20)],
                COLOURS[row % COLOURS.len()].filled(),
            ))?;
            area.draw(&Text::new(short(figure), (end + 6, top + 4), FONT))?;
        }
        Ok(())
    }

    /// Both axes are logarithmic.
    fn draw_lines(&self, area: &DrawingArea<SVGBackend<'_>, plotters::coord::Shift>) -> Result<()> {
        let span = |values: Vec<f64>| {
            let positive = values.into_iter().filter(|value| *value > 0.0);
            positive.fold(f64::MAX..0.0, |span, value| span.start.min(value)..span.end.max(value))
        };
        let (across, up) = self.points().map(|(at, figure)| (at as f64, figure)).unzip();
        let (across, up, base) = (
            span(across),
            span(up),
            if matches!(self.axis, "size" | "shards") { 2.0 } else { 10.0 },
        );
        let mut chart =
            ChartBuilder::on(area).x_label_area_size(44).y_label_area_size(56).build_cartesian_2d(
                across.log_scale().base(base),
                (up.start / 1.5..up.end * 1.5).log_scale(),
            )?;
        let label = |at: &f64| {
            if self.axis == "size" { size_text(at.round() as usize) } else { format!("{at:.0}") }
        };
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(self.axis)
            .x_labels(7)
            .x_label_formatter(&label)
            .y_label_formatter(&|figure| short(*figure));
        mesh.label_style(FONT).max_light_lines(0).light_line_style(TRANSPARENT).draw()?;
        for ((name, points), colour) in self.series.iter().zip(COLOURS.into_iter().cycle()) {
            let (points, style) =
                (points.iter().map(|(at, all)| (*at as f64, median(all))), colour.stroke_width(2));
            let line = chart
                .draw_series(LineSeries::new(points.filter(|(_, figure)| *figure > 0.0), style))?;
            line.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::LowerRight)
            .label_font(FONT)
            .background_style(WHITE.mix(0.8));
        Ok(legend.draw()?)
    }
}
