//! NetworkPolicy, judged by real packets. `install` has the situations of upstream's suites.

mod comparison;
mod explain;
mod faults;
mod flows;
mod modes;
mod oracle;
mod paths;
mod pods;
mod site;
mod views;
