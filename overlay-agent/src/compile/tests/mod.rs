mod allocation;
mod host_rules;
mod plans;
