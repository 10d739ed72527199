mod allocation;
mod host_rules;
mod marks;
mod plans;
mod services;
