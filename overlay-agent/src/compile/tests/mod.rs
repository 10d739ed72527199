mod allocation;
mod encryption;
mod host_rules;
mod marks;
mod plans;
mod services;
