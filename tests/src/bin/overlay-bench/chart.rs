//! The README's chart: a panel of bars for each workload.

use std::fmt::Write;

use crate::report::Report;
use crate::row::{Route, Row};
use crate::workload::Workload;

const ROWS: [Row; 4] = [Row::Policy, Row::Tc, Row::Calico, Row::Flannel];
const LABELS_WIDTH: usize = 180;
const PANEL_WIDTH: usize = 140;
/// The rest of a panel is for the bar's number.
const LONGEST_BAR: f64 = 96.0;
const TOP: usize = 70;
const PITCH: usize = 26;

/// `None` if nothing was measured that it shows.
pub fn draw(report: &Report) -> Option<String> {
    let has = |route: &Route| report.results.iter().any(|series| series.route == *route);
    let route = [Route::Service, Route::PodToPod].into_iter().find(has)?;
    let ratio = |row, workload| {
        let mut results = report.results.iter();
        let found = results.find(|s| (s.route, s.row, s.workload) == (route, row, workload));
        found.map(|series| series.ratio.median)
    };
    let mut workloads = Workload::CLASSIC.to_vec();
    workloads.retain(|&workload| ratio(Row::BASELINE, workload).is_some());
    let first = *workloads.first()?;
    let mut rows = ROWS.to_vec();
    rows.retain(|&row| ratio(row, first).is_some());
    let all = (rows.iter()).flat_map(|&row| workloads.iter().filter_map(move |&w| ratio(row, w)));
    let scale = LONGEST_BAR / all.fold(1.0, f64::max);

    let width = LABELS_WIDTH + PANEL_WIDTH * Workload::CLASSIC.len();
    let height = TOP + PITCH * rows.len() + 34;
    let way = route.title();
    let title =
        &format!("{way}, across nodes: work per CPU-second, as a multiple of the flannel shape");
    let mut body = text(14, 26, r#"font-size="15" font-weight="600""#, title);
    for (line, &row) in rows.iter().enumerate() {
        let top = TOP + PITCH * line;
        let (colour, weight) = match row {
            Row::Policy | Row::Tc => ("#0b6bcb", r#"font-weight="600""#),
            _ => ("#aab3bd", ""),
        };
        body += &text(14, top + 13, weight, row.title());
        for (panel, &workload) in workloads.iter().enumerate() {
            let (left, value) = (LABELS_WIDTH + PANEL_WIDTH * panel, ratio(row, workload)?);
            let length = (value * scale).round() as usize;
            if line == 0 {
                body += &text(left, TOP - 10, "", workload.title());
            }
            writeln!(
                body,
                r#"<rect x="{left}" y="{top}" width="{length}" height="18" fill="{colour}"/>"#
            )
            .ok()?;
            body += &text(left + length + 5, top + 13, weight, &format!("{value:.2}"));
        }
    }
    let source = format!(
        "CPU cost over a veth, not NIC throughput. Shapes are stand-ins, not those products. {}, Linux {}.",
        report.cpu, report.kernel
    );
    body += &text(
        14,
        height - 12,
        r##"font-size="11" fill="#59636e""##,
        &source,
    );
    Some(format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" role="img" font-family="sans-serif" font-size="12" fill="#1f2328">
<title>{title}</title>
<rect width="{width}" height="{height}" rx="6" fill="#fff"/>
{body}</svg>
"##
    ))
}

fn text(x: usize, y: usize, style: &str, content: &str) -> String {
    let content = content.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x=\"{x}\" y=\"{y}\" {style}>{content}</text>\n")
}
