//! The CNI plugin. It needs neither the agent nor the API: it reads what the agent saved, and does
//! the rest itself.

mod add;
mod check;
mod policy;
mod remove;
mod request;
mod streams;

use std::process::ExitCode;

use rscni_plugin::cni::{Cni, Plugin};
use rscni_plugin::error::Error;
use rscni_plugin::types::{Args, CNIResult};
use rscni_plugin::version::SpecVersion;

use self::request::Request;
use crate::ipam::store::Busy;
use crate::kernel::runtime::block_on;

const NEWEST: SpecVersion = SpecVersion::new(1, 1, 0);
const VERSIONS: [SpecVersion; 5] = [
    SpecVersion::new(0, 3, 0),
    SpecVersion::new(0, 3, 1),
    SpecVersion::new(0, 4, 0),
    SpecVersion::new(1, 0, 0),
    NEWEST,
];

/// Error codes from 100 up are the plugin's own. docs/configuration.md lists them.
#[derive(Clone, Copy)]
enum Fault {
    SubnetFull = 100,
    InterfaceExists = 101,
    CheckFailed = 102,
}

impl Fault {
    fn error(self, message: String, fix: impl Into<String>) -> Error {
        Error::Custom(self as u32, message, fix.into())
    }
}

pub fn main() -> ExitCode {
    let about = concat!("overlay-cni ", env!("CARGO_PKG_VERSION"));
    let plugin = Plugin::new(NEWEST, VERSIONS.into()).msg(about);
    match streams::run(|| plugin.run(&Overlay)) {
        true => ExitCode::SUCCESS,
        false => ExitCode::FAILURE,
    }
}

struct Overlay;

impl Cni for Overlay {
    fn add(&self, args: Args) -> Result<CNIResult, Error> {
        serve(args, add::add)
    }

    fn del(&self, args: Args) -> Result<(), Error> {
        serve(args, remove::del)
    }

    fn check(&self, args: Args) -> Result<(), Error> {
        serve(args, check::check)
    }

    fn status(&self, args: Args) -> Result<(), Error> {
        serve(args, check::status)
    }

    fn gc(&self, args: Args) -> Result<(), Error> {
        serve(args, remove::gc)
    }
}

/// A verb fails with a CNI error where one fits. A timeout is code 11, and anything else an I/O
/// failure: code 5.
fn serve<T>(args: Args, verb: impl AsyncFnOnce(&Request) -> anyhow::Result<T>) -> Result<T, Error> {
    let result = block_on(async { verb(&Request::new(args)?).await });
    result.flatten().map_err(|error| {
        (error.downcast()).unwrap_or_else(|other| match is_timeout(&other) {
            true => Error::TryAgainLater(format!("{other:#}")),
            false => Error::IOFailure(format!("{other:#}")),
        })
    })
}

/// Of a lock, or of an IPAM plugin.
fn is_timeout(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(std::io::Error::kind);
    error.is::<Busy>() || kind == Some(std::io::ErrorKind::TimedOut)
}
