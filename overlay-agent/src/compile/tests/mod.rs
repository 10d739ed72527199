mod allocation;
mod plans;
