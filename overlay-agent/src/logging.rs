//! The agent's log. Its lines quote the cluster and are read on terminals, so each is escaped.

use std::fmt;
use std::io::{IsTerminal, stderr};

use anyhow::{Context, Result};
use tracing::{Event, Subscriber};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::field::RecordFields;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::model::text::{printable, printable_json};

pub fn start(level: &str, as_json: bool) -> Result<()> {
    // The libraries warn of every retry and of every attribute that a newer kernel has.
    let filter = EnvFilter::try_new(format!(
        "kube_client=off,netlink_packet_route=error,netlink_proto=error,{level}"
    ))
    .with_context(|| {
        format!("--log-level {level:?} is not a level or filter; try info or debug")
    })?;
    let logger = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(stderr);
    match as_json {
        true => (logger.json().flatten_event(true))
            .map_event_format(EscapedJson)
            .init(),
        false => (logger.with_ansi(stderr().is_terminal()))
            .fmt_fields(EscapedFields)
            .init(),
    }
    Ok(())
}

struct EscapedFields;

impl<'writer> FormatFields<'writer> for EscapedFields {
    fn format_fields<R: RecordFields>(&self, mut out: Writer<'writer>, fields: R) -> fmt::Result {
        let mut text = String::new();
        DefaultFields::new().format_fields(Writer::new(&mut text), fields)?;
        out.write_str(&printable(&text))
    }
}

struct EscapedJson<F>(F);

impl<S, N, F> FormatEvent<S, N> for EscapedJson<F>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    F: FormatEvent<S, N>,
{
    fn format_event(
        &self,
        context: &FmtContext<S, N>,
        mut out: Writer,
        event: &Event,
    ) -> fmt::Result {
        let mut json = String::new();
        (self.0).format_event(context, Writer::new(&mut json), event)?;
        out.write_str(&printable_json(&json))
    }
}
